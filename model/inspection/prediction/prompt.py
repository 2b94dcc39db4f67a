"""A text as the model reads it, and the place in it where the model predicts."""

from dataclasses import dataclass

from tfm.model.inference.chat import Conversation
from tfm.model.inference.encoder_input import BLANK, encode_blanks, suggest_pair
from tfm.model.inference.openings import learned_a_list
from tfm.model.inference.prompts import suggest_line_break
from tfm.model.inspection.limits import MAX_TOKENS, check_text
from tfm.model.inspection.passage import read_passage
from tfm.model.inspection.prediction.settings import Reading
from tfm.model.inspection.tokens import Tokens
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, ignore

SHOWN_TOKENS = 40  # in a message


@dataclass(frozen=True)
class Prompt:
    text: Tokens  # for a translator, the source
    place: int  # the position in `tokens` whose output is the prediction
    target: Tokens | None = None  # a translator's start token, then its translation so far
    segments: list[int] | None = None  # in a pair of texts, 0 or 1 for each token

    @property
    def tokens(self) -> Tokens:
        """What enters the stack that predicts."""
        return self.text if self.target is None else self.target


def read_prompt(model: Model, text: str, reading: Reading, notify: Notify = ignore) -> Prompt:
    """A decoder predicts after its last token, an encoder at the blank, a classifier at [CLS]."""
    architecture = model.config.architecture
    if reading.target is not None and architecture != "encoder-decoder" and not reading.chat:
        raise UsageError("--target is the start of a translation or a --chat reply. Leave it out.")
    if (reading.chat or reading.start_token) and architecture != "decoder":
        flag = "--chat" if reading.chat else "--start-token"
        raise UsageError(f"{flag} is for decoders, and this is an {architecture}. Leave it out.")
    check_text(text)
    if model.config.output_head == "classifier" or reading.pair is not None:
        return _as_passage(model, text, reading.pair, notify)
    model.require_language_head("predict a token to explain")
    if architecture == "decoder":
        return _next_token(model, text, reading, notify)
    if architecture == "encoder":
        return _blank(model, text, notify)
    return _next_word(model, text, reading.target or "", notify)


def check_comparable(first: Prompt, second: Prompt) -> None:
    """Patching copies position by position, so the two texts must line up and must differ."""
    if len(first.text) != len(second.text):
        start = max(0, first_difference(first, second) - SHOWN_TOKENS // 2)
        raise UsageError(
            f"The text has {len(first.text):,} tokens and the comparison {len(second.text):,}, "
            "but patching needs the same number in both. Change a word so that they line up.\n"
            f"  text:    {spelled_out(first.text.labels, start)}\n"
            f"  compare: {spelled_out(second.text.labels, start)}"
        )
    if first.text.ids == second.text.ids:
        raise UsageError(
            "The text and the comparison have the same tokens. Change the word that matters."
        )
    if first.place != second.place:
        raise UsageError(
            f"The blank is token {first.place} of the text and token {second.place} of the "
            "comparison. Put it in the same place in both."
        )


def first_difference(first: Prompt, second: Prompt) -> int:
    pairs = list(zip(first.text.ids, second.text.ids, strict=False))
    return next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))


def spelled_out(labels: list[str], start: int = 0) -> str:
    """
    >>> spelled_out(["When", " John"])
    '|When| John|'
    """
    end = start + SHOWN_TOKENS
    shown = "|".join(label.replace("\n", "\\n") for label in labels[start:end])
    return f"{'…' * (start > 0)}|{shown}|{'…' * (len(labels) > end)}"


def missing_start(model: Model, ids: list[int]) -> list[int]:
    """The begin-of-text token, unless `ids` starts with it already."""
    if (start := model.tokenizer.specials.bos) is None:
        raise UsageError(f"{model.name} has no begin-of-text token. Leave out --start-token.")
    return [] if ids[0] == start else [start]


def _as_passage(model: Model, text: str, pair: str | None, notify: Notify) -> Prompt:
    passage = read_passage(model, text, pair=pair, notify=notify)
    if model.config.output_head != "classifier":
        model.require_language_head("predict a token to explain")
        if not passage.text.blanks:
            raise _no_blank(model)
        return Prompt(passage.text, passage.text.blanks[0], segments=passage.segments)
    if model.config.label_kind == "regression":
        raise UsageError(
            f"{model.name} predicts a number, so it has no label to explain. It can show its "
            "attention (tfm explain-attention)."
        )
    return Prompt(passage.text, 0, segments=passage.segments)


def _no_blank(model: Model) -> UsageError:
    return UsageError(
        f"{model.name} fills in blanks, and this text has none. Write {BLANK} for the missing "
        f'word, as in "The capital of France is {BLANK}."'
    )


def _next_token(model: Model, text: str, reading: Reading, notify: Notify) -> Prompt:
    tokenizer = model.tokenizer
    suggest_line_break(text, notify)
    if reading.chat:
        opening, ids = [], Conversation(model, reading.system).ask(text)
        ids += tokenizer.encode(reading.target or "")
    else:
        framed = tokenizer.frame([-1])
        opening, ids = framed[: framed.index(-1)], _nonempty(tokenizer.encode(text))
        if tokenizer.decode(ids[-1:], continues=True) == " " and len(tokenizer.encode(" the")) == 1:
            notify(
                "The text ends in a space, but this model's tokens start with theirs, so the "
                "prediction may be odd. Leave the space out, unless you mean it."
            )
    if reading.start_token or learned_a_list(model):  # each item was learned after that token
        opening = missing_start(model, opening + ids) + opening
    room = max(1, _room(model) - len(opening))
    if len(ids) > room:
        notify(f"The text has {len(ids):,} tokens and {room:,} fit, so its start is left out.")
    ids = opening + ids[-room:]
    return Prompt(Tokens.of(tokenizer, ids), len(ids) - 1)


def _blank(model: Model, text: str, notify: Notify) -> Prompt:
    tokenizer = model.tokenizer
    suggest_pair(model, text, notify)
    ids = encode_blanks(tokenizer, text)
    blanks = [i for i, id in enumerate(ids) if id == tokenizer.specials.mask]
    if not blanks:
        raise _no_blank(model)
    if len(blanks) > 1:
        notify(f"The text has {len(blanks):,} blanks. The first is explained.")
    room = _room(model) - len(tokenizer.frame([]))
    if len(ids) > room:
        notify(f"The text has {len(ids):,} tokens, so only the {room:,} around the blank are read.")
    start = max(0, min(blanks[0] - room // 2, len(ids) - room))
    tokens = Tokens.of(tokenizer, tokenizer.frame(ids[start : start + room]))
    return Prompt(tokens, tokens.blanks[0])


def _next_word(model: Model, text: str, target: str, notify: Notify) -> Prompt:
    tokenizer, room = model.tokenizer, _room(model) - 1
    start, end = tokenizer.specials.bos, tokenizer.specials.eos
    if start is None or end is None:
        raise UsageError("This model's tokenizer has no start and end tokens. Use another model.")
    source, written = _nonempty(tokenizer.encode(text.strip())), tokenizer.encode(target.strip())
    if len(written) > room:
        raise UsageError(f"The target has {len(written):,} tokens and {room:,} fit. Shorten it.")
    if len(source) > room:
        notify(f"The text has {len(source):,} tokens and {room:,} fit, so the rest is left out.")
    return Prompt(
        text=Tokens.of(tokenizer, [*source[:room], end]),
        place=len(written),
        target=Tokens.of(tokenizer, [start, *written]),
    )


def _room(model: Model) -> int:
    return min(model.config.context, MAX_TOKENS)


def _nonempty(ids: list[int]) -> list[int]:
    if not ids:
        raise UsageError("This model's tokenizer finds no tokens in the text. Give a sentence.")
    return ids
