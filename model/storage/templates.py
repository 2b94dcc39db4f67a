"""A model's chat template as a stored program: how it is run safely, and which token ends a turn.

`inference/chat.py` explains what a template is, and lays out conversations with it.
"""

import dataclasses
import datetime
import functools
import json
import re
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tfm.tokenizer.tokenizer import Tokenizer

_MAX_REPEATS = 10_000  # of a text in a template: real ones repeat a few spaces at most
_ANSWER = "\ue000"  # a private-use character, which no template holds


def add_end_of_turn(tokenizer: Tokenizer, template: str | None) -> None:
    """Make the token that the template puts after an answer one of those that end generation.

    A base model often has a template that ends each turn with <|im_end|>, while its config names
    only <|endoftext|>. Tuned with that template, it would write <|im_end|> and never stop.
    """
    specials = tokenizer.specials
    end = _token_after_answer(tokenizer, template) if template else None
    if end is not None and end != specials.eos:
        others = (id for id in specials.extra_eos if id != end)
        tokenizer.specials = dataclasses.replace(specials, extra_eos=(end, *others))


def _token_after_answer(tokenizer: Tokenizer, template: str) -> int | None:
    """None if plain text follows an answer, or if the template cannot be run."""
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _ANSWER}]
    try:
        text = compile_template(template).render(
            messages=messages, add_generation_prompt=False, **token_variables(tokenizer)
        )
    except Exception:  # a model opens whatever its template does; a chat reports the fault
        return None
    _, found, after = text.partition(_ANSWER)
    added = tokenizer.backend.get_added_tokens_decoder()
    markers = {token.content: id for id, token in added.items() if token.content.strip()}
    matches = [marker for marker in markers if found and after.lstrip().startswith(marker)]
    return markers[max(matches, key=len)] if matches else None


def token_variables(tokenizer: Tokenizer) -> dict[str, str | None]:
    """`bos_token`, `eos_token` and `pad_token`, as a template knows them."""
    ids = {role: getattr(tokenizer.specials, role) for role in ("bos", "eos", "pad")}
    spell = tokenizer.backend.id_to_token
    return {f"{role}_token": spell(id) for role, id in ids.items() if id is not None}


@functools.lru_cache(maxsize=4)
def compile_template(source: str) -> jinja2.Template:
    """With the options and helpers that transformers gives a template."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = lambda value, **how: json.dumps(
        value, **{"ensure_ascii": False, **how}
    )
    sandbox.globals |= {
        "tools": None,
        "raise_exception": _refuse,
        "strftime_now": lambda format: datetime.datetime.now().strftime(format),
    }
    # Some templates mark the answers for training with a tag that is not jinja's own.
    source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)
    return sandbox.from_string(re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source))


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template comes with a download, so it may neither reach Python nor fill the memory."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(x) if isinstance(x, int | float) else len(x) for x in (left, right)]
        if operator == "**" or sizes[0] * sizes[1] > _MAX_REPEATS:
            raise jinja2.TemplateError(f"it uses {operator} on too large a scale")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
