"""What preferences and rewards share: how a prompt is put to the model, and how a run stores it."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from tfm.model.data.conversations import template_for
from tfm.model.inference.chat import ChatTemplate, with_default_system
from tfm.model.inference.openings import learned_a_list, opening_ids
from tfm.model.storage import layout
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.files import read_json, write_file
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.readers.conversations import Message

T = TypeVar("T")


class Prompter:
    """Asks a chat model through its template. Any other model just continues the prompt."""

    def __init__(
        self, model: Model, are_chats: bool, notify: Notify, system: str | None = None
    ) -> None:
        """`are_chats` says that the records hold messages, which need a template in any case."""
        self.model, self.source, self.template = model, None, None
        if model.chat_template or are_chats:
            self.source = template_for(model, model.tokenizer, notify)
            if system is not None:
                self.source = with_default_system(self.source, system)
            self.template = ChatTemplate(self.source, model.tokenizer, model.name)
        elif system is not None:
            raise UsageError(f"{model.name} does not chat, so it has no use for --system.")

    def encode(self, messages: list[Message], tools: list[Any] | None = None) -> list[int]:
        """The ids that the model's answer follows."""
        if self.template:
            return self.template.prompt(messages, tools)
        return self.encode_text(text_of(messages))

    def encode_text(self, text: str) -> list[int]:
        """As `tfm generate` does, but whole even if it is longer than the context."""
        tokenizer = self.model.tokenizer
        ids = tokenizer.encode(text)
        if learned_a_list(self.model) or not ids:
            return [*opening_ids(self.model), *ids]
        framed = tokenizer.frame([-1])  # a frame may close the text, and this one is to go on
        return [*framed[: framed.index(-1)], *ids]


def text_of(messages: Iterable[Message]) -> str:
    return "\n".join(message["content"] for message in messages)


def is_chat(messages: list[Message]) -> bool:
    """Whether there is more to a prompt than one text."""
    return any(message["role"] != "user" for message in messages)


def write_stored(folder: Path, name: str, content: Any) -> None:
    """A JSON file under a run's data/, where all of the user's text belongs."""
    stored = {"version": layout.VERSION, "content": content}
    write_file(folder / layout.DATA / name, json.dumps(stored))


def read_stored(folder: Path, name: str, build: Callable[[Any], T]) -> T:
    """What `build` makes of the content that `write_stored` was given."""
    path = layout.member(folder, f"{layout.DATA}/{name}")
    if not path.is_file():
        raise TfmError(f"{path} is missing, so the run cannot go on. Restore it from a copy.")
    stored = read_json(path, sys.maxsize)
    layout.check_version(stored.get("version"), path)
    try:
        return build(stored["content"])
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise TfmError(f"{path} is damaged ({error!r:.80}). Restore it from a copy.") from error
