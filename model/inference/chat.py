"""An instruct model expects a conversation in one exact layout, which its template describes."""

import datetime
import json
import re
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.tokenizer import Tokenizer

Message = dict[str, str]  # "role" and "content"
MAX_REPEATS = 10_000


@dataclass
class Conversation:
    model: Model
    system: str | None = None
    turns: list[Message] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.model.chat_template:
            raise TfmError(
                f"{self.model.name} has no chat template, so it was not trained to converse. Leave "
                "out --chat, or use an instruct model such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )

    def ask(self, question: str, notify: Notify = ignore) -> list[int]:
        """The ids that prompt the answer. Old exchanges are forgotten if the context is full."""
        self.turns.append({"role": "user", "content": question})
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        while True:
            ids = chat_ids(self.model, opening + self.turns)
            if len(self.turns) < 3 or len(ids) <= self.model.config.context * 3 // 4:
                return ids
            notify("The conversation fills the context, so its oldest exchange was forgotten.")
            del self.turns[:2]

    def answered(self, answer: str) -> None:
        self.turns.append({"role": "assistant", "content": answer})


def chat_ids(model: Model, messages: list[Message]) -> list[int]:
    """The template's special tokens are special. A message that spells one stays text."""
    tokenizer = model.tokenizer
    spellings = {str(tokenizer.backend.id_to_token(id)): id for id in tokenizer.special_ids}
    special = re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))))
    if not spellings or not any(special.search(message["content"]) for message in messages):
        return tokenizer.encode(_render(model, messages), allow_special=True)

    # A lone surrogate cannot be part of a text, so one breaks each spelling until it is encoded.
    def disguise(content: str) -> str:
        return special.sub(lambda found: "\ud800".join(found[0]), content)

    text = _render(model, [{**m, "content": disguise(m["content"])} for m in messages])
    ids: list[int] = []
    for index, part in enumerate(re.split(f"({special.pattern})", text)):
        ids += [spellings[part]] if index % 2 else tokenizer.encode(part.replace("\ud800", ""))
    return ids


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template comes with a download, so it may neither reach Python nor fill the memory."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(x) if isinstance(x, int | float) else len(x) for x in (left, right)]
        if operator == "**" or sizes[0] * sizes[1] > MAX_REPEATS:
            raise jinja2.TemplateError(f"it uses {operator} on too large a scale")
        return super().call_binop(context, operator, left, right)


def _render(model: Model, messages: list[Message]) -> str:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = lambda value, **how: json.dumps(
        value, **{"ensure_ascii": False, **how}
    )
    # Some templates mark the answers for training with a tag that is not jinja's own.
    source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", model.chat_template or "")
    source = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source)
    try:
        return sandbox.from_string(source).render(
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            raise_exception=_refuse,
            strftime_now=datetime.datetime.now().strftime,
            **_named_tokens(model.tokenizer),
        )
    except Exception as error:  # a template can raise anything that Python can
        raise TfmError(
            f"The chat template of {model.name} failed: {str(error)[:300]}. "
            "Leave out --system if it refuses one, or leave out --chat."
        ) from error


def _named_tokens(tokenizer: Tokenizer) -> dict[str, str | None]:
    ids = {role: getattr(tokenizer.specials, role) for role in ("bos", "eos", "pad")}
    return {
        f"{role}_token": tokenizer.backend.id_to_token(id)
        for role, id in ids.items()
        if id is not None
    }


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
