"""The line that `tfm generate --chat` reads from a terminal."""

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from tfm.cli.views import chat_line

UP, LEFT, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x1b\r", "\x03", "\x04"


@pytest.mark.parametrize(
    ("keys", "messages"),
    [
        ([f"ac{LEFT}b\r"], ["abc"]),
        ([f"one{ALT_ENTER}two\r"], ["one\ntwo"]),
        (["\x1b[200~pasted\r\nlines\x1b[201~\r"], ["pasted\nlines"]),
        (["again\r", f"{UP}!\r"], ["again", "again!"]),
        ([f"oops{CTRL_C}right\r"], ["right"]),
    ],
    ids=["editing", "line break", "paste", "history", "discarding"],
)
def test_what_is_typed(keys, messages, monkeypatch):
    monkeypatch.setattr(chat_line, "create_output", lambda stream: DummyOutput())
    with create_pipe_input() as keyboard, create_app_session(keyboard):
        typed = chat_line.typed_messages()
        for line, message in zip(keys, messages, strict=True):
            keyboard.send_text(line)
            assert next(typed) == message
        keyboard.send_text(CTRL_D)
        assert list(typed) == []
