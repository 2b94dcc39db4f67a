"""The line on which a person types to `tfm generate --chat`, with editing and history."""

import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from tfm.cli.console import note
from tfm.cli.views import theme


def typed_messages() -> Iterator[str]:
    """Each message, until Ctrl-D. Lines that are pasted together are one message."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # As in a shell, Ctrl-C first discards what was typed. On an empty line it quits.
    has_text = Condition(lambda: bool(get_app().current_buffer.text))
    keys.add("c-c", filter=has_text)(lambda event: event.current_buffer.reset())
    session: PromptSession[str] = PromptSession(
        [(f"bold {theme.ACCENT}", "> ")], key_bindings=keys, output=create_output(sys.stderr)
    )
    note("Enter sends, Alt-Enter breaks the line, Up recalls a message, Ctrl-D ends.")
    while True:
        note("")
        try:
            yield session.prompt()
        except EOFError:
            return
