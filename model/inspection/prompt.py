"""A text as the model reads it, and the place in it where the model predicts."""

import dataclasses
from dataclasses import dataclass

import torch

from tfm.model.cache import KVCache
from tfm.model.inference.chat import ChatTemplate
from tfm.model.inference.decoding import end_ids
from tfm.model.inference.encoder_input import encode_blanks, frame_pair, suggest_pair
from tfm.model.inference.generate import translate
from tfm.model.inference.openings import learned_a_list
from tfm.model.inference.prompts import suggest_line_break
from tfm.model.inspection.heads import Kind
from tfm.model.inspection.settings import MAX_TOKENS, TextOrChat, TextSettings, check_text
from tfm.model.inspection.tokens import Tokens, special_ids_around
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, ignore

PLAIN_TEXT = TextSettings()


@dataclass(frozen=True)
class Prompt:
    text: Tokens  # for a translator, the source
    # Only for a translator. Its decoder reads the translation one step behind writing it.
    target: Tokens | None = None  # the start token, then the translation
    written: Tokens | None = None  # the translation, then the end token
    blank: int | None = None  # where an encoder predicts: its [MASK], or a classifier's [CLS]
    segments: list[int] | None = None  # in a pair of texts, 0 or 1 for each token
    generated: int = 0  # how many of the text's last tokens the model wrote itself

    @property
    def tokens(self) -> Tokens:
        """What enters the stack that predicts."""
        return self.text if self.target is None else self.target

    @property
    def place(self) -> int:
        """The position in `tokens` whose output is the prediction."""
        return len(self.tokens) - 1 if self.blank is None else self.blank

    def entering(self, kind: Kind) -> Tokens:
        """The tokens that enter the stack in which this kind of attention runs."""
        return self.text if kind == "encoder" else self.tokens

    def sides(self, kind: Kind) -> tuple[Tokens, Tokens]:
        """Queries and keys. A cross-attention query is named after the token that it writes."""
        if kind == "cross":
            return self.written or self.tokens, self.text
        return self.entering(kind), self.entering(kind)


def read_prompt(
    model: Model,
    text: TextOrChat,
    settings: TextSettings = PLAIN_TEXT,
    notify: Notify = ignore,
    *,
    unfinished: bool = False,
) -> Prompt:
    """Tokenize a text, or a conversation given as a list of messages.

    The model is to predict what follows an `unfinished` text. Such a text gets no closing token
    and no translation by the model, and if it is too long its end is kept.
    """
    if not isinstance(text, str):
        settings = dataclasses.replace(settings, chat=True)
    _check_settings(model, settings)
    if model.config.architecture == "decoder":
        return _for_decoder(model, text, settings, notify, unfinished)
    assert isinstance(text, str)
    if model.config.architecture == "encoder":
        return _for_encoder(model, text, settings.pair, notify)
    return _for_translator(model, text, settings.target, notify, unfinished)


def most_tokens(model: Model) -> int:
    return min(model.config.context, MAX_TOKENS)


def _check_settings(model: Model, settings: TextSettings) -> None:
    architecture = model.config.architecture
    if settings.target is not None and architecture != "encoder-decoder" and not settings.chat:
        raise UsageError("Only a translation or a --chat reply has a target. Leave out --target.")
    if settings.pair is not None and architecture != "encoder":
        raise UsageError("Only an encoder reads a pair. Leave out --pair, or try --compare.")
    if settings.system is not None and not settings.chat:
        raise UsageError("--system opens a conversation. Add --chat, or leave it out.")
    for name in ("chat", "start_token", "generate"):
        if getattr(settings, name) and architecture != "decoder":
            flag = "--" + name.replace("_", "-")
            raise UsageError(
                f"{flag} is for decoders, and this is an {architecture}. Leave it out."
            )


def _for_decoder(
    model: Model, text: TextOrChat, settings: TextSettings, notify: Notify, unfinished: bool
) -> Prompt:
    tokenizer, preamble = model.tokenizer, 0
    opening, closing = list[int](), list[int]()
    if isinstance(text, str):
        suggest_line_break(text, notify)
    if isinstance(text, str) and not settings.chat:
        ids, (opening, closing) = _encode(model, text), special_ids_around(tokenizer)
        closing = [] if unfinished or learned_a_list(model) else closing
        ends_in_a_space = tokenizer.decode(ids[-1:], continues=True) == " "
        if unfinished and ends_in_a_space and len(tokenizer.encode(" the")) == 1:
            notify(
                "The text ends in a space, but this model's tokens start with theirs, so the "
                "prediction may be odd. Leave the space out, unless you mean it."
            )
    else:  # the chat template has its own opening and closing
        ids, preamble = _conversation(model, text, settings.system)
        ids += tokenizer.encode(settings.target or "")
    if settings.start_token or learned_a_list(model):  # each item was learned after that token
        if (start := tokenizer.specials.bos) is None:
            raise UsageError(f"{model.name} has no begin-of-text token. Leave out --start-token.")
        opening = opening if (opening + ids)[0] == start else [start, *opening]
    room = max(1, most_tokens(model) - len(opening) - len(closing))
    if settings.generate >= room:
        raise UsageError(f"This model is explained {room:,} tokens at a time. Lower --generate.")
    kept = _cut(ids, room - settings.generate, notify, keep_end=unfinished)
    preamble = len(opening) + preamble if 0 < preamble < len(kept) else 0
    ids = opening + kept + closing
    new = _greedy_continuation(model, ids, settings.generate)
    return Prompt(Tokens.of(tokenizer, ids + new, preamble), generated=len(new))


def _for_encoder(model: Model, text: str, pair: str | None, notify: Notify) -> Prompt:
    tokenizer, ids, segments = model.tokenizer, _encode(model, text), None
    if pair is not None:
        ids, segments = frame_pair(model, ids, _encode(model, pair), most_tokens(model), notify)
    else:
        suggest_pair(model, text, notify)
        room, mask = most_tokens(model) - len(tokenizer.frame([])), tokenizer.specials.mask
        if len(ids) > room and mask is not None and mask in ids:
            notify(f"The text has {len(ids):,} tokens, so the {room:,} around the blank are read.")
            start = max(0, min(ids.index(mask) - room // 2, len(ids) - room))
            ids = ids[start : start + room]
        ids = tokenizer.frame(_cut(ids, room, notify))
    tokens = Tokens.of(tokenizer, ids)
    blank = len(tokens) - 1 if model.config.pooling == "last" else 0  # what a classifier reads
    if tokens.blanks and not model.config.labels:
        blank = tokens.blanks[0]
    return Prompt(tokens, blank=blank, segments=segments)


def _for_translator(
    model: Model, text: str, target: str | None, notify: Notify, unfinished: bool
) -> Prompt:
    tokenizer, room = model.tokenizer, most_tokens(model) - 1
    start, end = tokenizer.specials.bos, tokenizer.specials.eos
    if start is None or end is None:
        raise UsageError("This model's tokenizer has no start and end tokens. Use another model.")
    source = _cut(_encode(model, text.strip()), room, notify)
    if unfinished:
        written = tokenizer.encode((target or "").strip())
        if len(written) > room:
            raise UsageError(f"--target has {len(written):,} tokens and {room:,} fit. Shorten it.")
    elif target is None:
        written = list(translate(model, [tokenizer.decode(source)])[0].ids)[:room]
    else:
        written = _cut(tokenizer.encode(check_text(target)), room, notify)
    return Prompt(
        text=Tokens.of(tokenizer, [*source, end]),
        target=Tokens.of(tokenizer, [start, *written]),
        written=Tokens.of(tokenizer, [*written, end]),
    )


def _conversation(model: Model, text: TextOrChat, system: str | None) -> tuple[list[int], int]:
    """The templated messages, and how many of their tokens precede the user's last message.

    Unless the last message is an answer, the tokens end by calling for one.
    """
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else list(text)
    if not messages or not all(map(_is_message, messages)):
        raise UsageError(
            'Give a text, or a list of messages like {"role": "user", "content": "Hi"}.'
        )
    check_text("".join(message["content"] for message in messages))
    if system is not None:
        others = messages[1:] if messages[0]["role"] == "system" else messages
        messages = [{"role": "system", "content": system}, *others]
    template = ChatTemplate.of(model)
    answered = messages[-1]["role"] == "assistant"
    ids = template.encode(messages).ids if answered else template.prompt(messages)
    asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        return ids, 0
    # With another message in its place, the tokens are the same up to where it begins.
    other = template.prompt([*messages[: asked[-1]], {"role": "user", "content": "§"}])
    return ids, next((at for at, (a, b) in enumerate(zip(ids, other, strict=False)) if a != b), 0)


def _is_message(message: object) -> bool:
    keys = ("role", "content")
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in keys)


def _encode(model: Model, text: str) -> list[int]:
    check_text(text)
    has_blanks = model.config.architecture == "encoder"
    ids = encode_blanks(model.tokenizer, text) if has_blanks else model.tokenizer.encode(text)
    if not ids:
        raise UsageError("This model's tokenizer finds no tokens in the text. Give a sentence.")
    return ids


def _cut(ids: list[int], room: int, notify: Notify, keep_end: bool = False) -> list[int]:
    if len(ids) > room:
        dropped = "its start" if keep_end else "the rest"
        notify(f"The text has {len(ids):,} tokens and {room:,} fit, so {dropped} is left out.")
    return ids[-room:] if keep_end else ids[:room]


@torch.inference_mode()
def _greedy_continuation(model: Model, ids: list[int], count: int) -> list[int]:
    """The likeliest token each time, so that the same command always explains the same text."""
    network, new = model.network, list[int]()
    cache = KVCache(model.config.layers)
    while len(new) < count and end_ids(model.tokenizer).isdisjoint(new):
        fresh = torch.tensor([new[-1:] or ids], device=network.device)
        logits = network.logits(network.hidden(fresh, cache=cache)[0, -1])
        new.append(int(logits[: model.tokenizer.vocab_size].argmax()))
    return new
