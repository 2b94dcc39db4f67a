"""Commands that can be pasted into the user's shell: a POSIX shell, cmd.exe or PowerShell.

All three understand double quotes, so ordinary text is quoted alike everywhere. Control
characters are always spelled out, which makes a quoted argument safe to print.
"""

import functools
import re
import shlex
import sys
from collections.abc import Iterable
from typing import Literal, get_args

Shell = Literal["posix", "cmd", "powershell", "pwsh"]  # PowerShell 5, and PowerShell 7


def command_line(*arguments: object) -> str:
    """A tfm command."""
    return join(["tfm", *arguments])


def join(arguments: Iterable[object]) -> str:
    return " ".join(quote(str(argument)) for argument in arguments)


def quote(argument: str, shell: Shell | None = None) -> str:
    """One argument, as this shell or the user's own must be given it.

    >>> print(*(quote("$5 or 5%", shell) for shell in ("posix", "cmd", "pwsh")))
    '$5 or 5%' "$5 or 5%" "`$5 or 5%"
    """
    shell = shell or current_shell()
    if shell == "posix":
        return _for_posix(argument)
    if re.fullmatch(r"(--?)?[\w./\\][\w./\\:@+-]*|--?", argument):
        return argument
    return _for_cmd(argument) if shell == "cmd" else _for_powershell(argument, shell)


@functools.cache
def current_shell() -> Shell:
    """On Windows, the nearest shell among the processes that started this one."""
    if sys.platform != "win32":
        return "posix"
    import shellingham  # type: ignore[import-untyped,unused-ignore]

    try:
        name = shellingham.detect_shell()[0]
    except OSError:  # no shell started this process
        return "cmd"
    return name if name in get_args(Shell) else "posix"  # such as Git Bash


def _for_posix(argument: str) -> str:
    if not argument.isprintable():
        escaped = re.sub(r"[\\']", r"\\\g<0>", argument)
        return "$'" + "".join(c if c.isprintable() else _as_bytes(c) for c in escaped) + "'"
    quoted = shlex.quote(argument)
    return quoted if quoted == argument or re.search(r'["$`\\!]', argument) else f'"{argument}"'


def _as_bytes(char: str) -> str:
    r"""`\n`, `\x1b` or `\xe2\x80\xae`, which Python and the shell spell alike."""
    return repr(char.encode(errors="surrogateescape"))[2:-1]


def _for_cmd(argument: str) -> str:
    """cmd.exe cannot pass a line break or spell a control character, so each becomes a space."""
    argument = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]", " ", argument)
    # cmd.exe replaces %NAME% even inside quotes. Written as %"N"AME%, it names no variable.
    return '"' + re.sub(r"%(\w)", r'%"\1"', _for_c_runtime(argument)) + '"'


def _for_powershell(argument: str, shell: Shell) -> str:
    if shell == "powershell" and re.search(r"\s", argument):
        argument = _for_c_runtime(argument)  # version 5 adds quotes, and escapes nothing in them
    elif shell == "powershell":
        argument = re.sub(r'(\\*)"', r'\1\1\\"', argument) or '""'
    escaped = re.sub(r'[`$"“”„]', r"`\g<0>", argument)  # curly quotes end a string too
    return '"' + "".join(c if c.isprintable() else _as_code(c) for c in escaped) + '"'


def _as_code(char: str) -> str:
    return "`n" if char == "\n" else f"$([char]::ConvertFromUtf32({ord(char)}))"


def _for_c_runtime(text: str) -> str:
    """Between quotes, a Windows program wants each quote doubled, and the backslashes before one.

    `subprocess.list2cmdline` escapes with a backslash, which cmd.exe takes for a closing quote.
    """
    return re.sub(r'(\\+)(?="|\Z)', r"\1\1", text).replace('"', '""')
