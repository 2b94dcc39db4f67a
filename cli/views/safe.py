"""The one way to make text from a user, a file or a model safe to show."""

import unicodedata

_BIDI_CONTROLS = frozenset(
    "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
)
_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}


def visible(text: str, keep: str = "") -> str:
    r"""Spell out the characters that a terminal would obey, except those in `keep`.

    Wrap the result in `rich.text.Text`, so that `[red]` is not read as markup either.

    >>> print(visible("a\x1b[2Jb\n"))
    a\x1b[2Jb\n
    """
    if text.isprintable():
        return text
    return "".join(char if char in keep else _spell(char) for char in text)


def _spell(char: str) -> str:
    if char not in _BIDI_CONTROLS and unicodedata.category(char) not in ("Cc", "Cs", "Zl", "Zp"):
        return char
    code = ord(char)
    return _ESCAPES.get(char) or (f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}")
