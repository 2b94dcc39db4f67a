"""From a prompt to the ids that a decoder starts from.

In training text a space belongs to the word after it, and a common word is one token. A prompt
that ends in " " or "Fran" therefore ends in tokens that the model has hardly seen, and it answers
with nonsense. The cure, known as token healing, is to back up: take that ending off, and allow only
first tokens that begin with it, such as " France".
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tfm.model.hooks import Hooks
from tfm.model.inference.completion import Draft
from tfm.model.inference.decoding import Decoding, end_ids, pad
from tfm.model.inference.openings import learned_a_list, learned_documents, opening_ids
from tfm.model.inference.settings import DEFAULT_MAX_TOKENS, Sampling
from tfm.model.storage.run import Model
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.tokenizer import Tokenizer

# Spelling cannot tell whether "the" is a word or the start of "theatre", so the model is asked.
# Only a longer token this many times likelier overrules the prompt; whole words stay as typed.
OVERRULING_ODDS = 30
MAX_TOKENS_BACKED_UP = 4


@dataclass(frozen=True)
class Prompt:
    """What one generated text starts from."""

    ids: list[int]  # for the decoder
    source: list[int] | None = None  # for the encoder, in a translation
    has_blanks: bool = False  # the source holds T5's <extra_id_0>
    sample: int = 0  # which of the texts that are drawn for this prompt
    prefix: str = ""  # the ending that was taken off, which the first token must begin with
    may_back_up: bool = False  # it ends in a letter or digit, perhaps inside a word
    may_be_empty: bool = True  # whether the end token may come first
    before_backing_up: list[int] | None = None  # the ids, if some were taken off

    @property
    def used_ids(self) -> set[int]:
        """What the repetition penalty starts with. Copying a name from a source is no repeat."""
        return set() if self.source else set(self.before_backing_up or self.ids)

    def constrain(self, logits: Tensor, tokenizer: Tokenizer) -> Tensor:
        """The first token's logits, without the tokens that may not come first."""
        if self.prefix:
            allowed = torch.tensor(_starting_with(tokenizer, self.prefix), device=logits.device)
            return torch.full_like(logits, -math.inf).index_put((allowed,), logits[allowed])
        if self.may_be_empty:
            return logits
        ends = torch.tensor(list(end_ids(tokenizer)), dtype=torch.long, device=logits.device)
        return logits.index_fill(0, ends, -math.inf)

    def draft(self, model: Model, sampling: Sampling) -> Draft:
        """An empty text, to which the tokens that follow this prompt can be added."""
        limit, continues = token_limit(model, sampling), self.source is None
        return Draft(model.tokenizer, limit, sampling.stop, prefix=self.prefix, continues=continues)


def token_limit(model: Model, sampling: Sampling) -> int:
    """A decoder's window slides, so it has no limit. A translation ends with the context."""
    if model.config.architecture == "decoder":
        return sampling.max_tokens or DEFAULT_MAX_TOKENS
    return min(sampling.max_tokens or model.config.context, model.config.context)


def text_or_ids(model: Model, prompt: object) -> str | list[int]:
    """Check a prompt that a program gave."""
    if isinstance(prompt, str):
        return prompt
    size = model.config.vocab_size
    if isinstance(prompt, list | tuple) and all(
        isinstance(id, numbers.Integral) and 0 <= int(id) < size for id in prompt
    ):
        return [int(id) for id in prompt]
    raise UsageError(
        f"A prompt is a text, a list of ids below {size:,}, or with chat=True a list of "
        f"messages, each with a role and a content. This is not: {repr(prompt)[:80]}. "
        "For several prompts, call generate_many."
    )


def read_prompt(model: Model, given: object, back_up: bool, notify: Notify) -> Prompt:
    """Encode a prompt, unless it is ids already, and fit it to the context."""
    tokenizer, prefix, may_back_up = model.tokenizer, "", False
    if not (prompt := text_or_ids(model, given)):
        return Prompt(opening_ids(model), may_be_empty=not learned_documents(model))
    if isinstance(prompt, str):
        if back_up and len(prompt) > 1 and prompt[-1] == " " and _starting_with(tokenizer, " "):
            prompt, prefix = prompt[:-1], " "
        may_back_up = back_up and not prefix and prompt[-1:].isalnum()
        ids = tokenizer.frame(tokenizer.encode(prompt))
        if ids and ids[-1] in tokenizer.special_ids and ids[-1] != tokenizer.specials.bos:
            ids.pop()  # a frame may close the text, and this one is to go on
        if learned_a_list(model):  # the prompt is how an item begins
            ids = [*opening_ids(model), *tokenizer.encode(prompt)]
    else:
        ids = prompt
    context = model.config.context
    if len(ids) > context:
        notify(
            f"The prompt has {len(ids):,} tokens and the model sees {context:,} at once, "
            "so its beginning was cut."
        )
    return Prompt(ids[-context:] or opening_ids(model), prefix=prefix, may_back_up=may_back_up)


def suggest_line_break(prompt: str, notify: Notify) -> None:
    """A shell passes \\n on as two characters, which is seldom what was meant."""
    if "\\n" in prompt and "\n" not in prompt:
        notify(
            "\\n in the prompt is read as two characters. For a line break, press Enter inside the "
            "quotes, write $'one\\ntwo' in bash or zsh and \"one`ntwo\" in PowerShell, or pipe the "
            "prompt in and give - in its place."
        )


def prefill(
    model: Model, prompts: Sequence[Prompt], hooks: Hooks | None = None
) -> tuple[Decoding, list[Prompt]]:
    """Run the prompts through the network, and again if some turn out to end inside a word."""
    network, tokenizer = model.network, model.tokenizer
    sources = [prompt.source for prompt in prompts if prompt.source]
    memory = network.encode(*pad(sources, network.device), hooks=hooks) if sources else None
    last = 1 + MAX_TOKENS_BACKED_UP * any(prompt.may_back_up for prompt in prompts)
    decoding = Decoding(network, [prompt.ids for prompt in prompts], memory, hooks, last)
    healed = [
        _back_up(prompt, tokenizer, network, hidden) if prompt.may_back_up else prompt
        for prompt, hidden in zip(prompts, decoding.hidden, strict=True)
    ]
    if healed != list(prompts):
        decoding = Decoding(network, [prompt.ids for prompt in healed], hooks=hooks)
    return decoding, healed


def _back_up(prompt: Prompt, tokenizer: Tokenizer, network: Transformer, hidden: Tensor) -> Prompt:
    """Take off the last word's ending if one longer token is far likelier than those typed."""
    ids = prompt.ids
    last_word = tokenizer.words(ids[-MAX_TOKENS_BACKED_UP:])[-1]
    most = min(len(last_word), len(ids) - 1)
    if most < 1:
        return prompt
    log_probs = network.logits(hidden[-most - 1 : -1]).float().log_softmax(dim=-1).cpu()
    best, to_beat = prompt, math.log(OVERRULING_ODDS)
    for count in range(1, most + 1):
        to_beat += log_probs[-count, ids[-count]].item()
        ending = tokenizer.decode(ids[-count:], continues=True)
        rival = _likeliest_extension(tokenizer, ending, log_probs[-count], to_beat)
        if rival is not None:
            best = dataclasses.replace(
                prompt, ids=ids[:-count], prefix=ending, before_backing_up=ids
            )
            to_beat = rival
    return best


def _likeliest_extension(
    tokenizer: Tokenizer, ending: str, log_probs: Tensor, floor: float
) -> float | None:
    """The log-probability of the best token that begins with `ending`, if it is above `floor`."""
    start = ending.encode()
    likely = (log_probs > floor).nonzero().flatten().tolist()
    rivals = [id for id in likely if tokenizer.token_bytes(id).startswith(start)]
    return log_probs[rivals].max().item() if rivals else None


@functools.lru_cache(maxsize=64)
def _starting_with(tokenizer: Tokenizer, text: str) -> list[int]:
    start = text.encode()
    return [id for id in range(tokenizer.vocab_size) if tokenizer.token_bytes(id).startswith(start)]
