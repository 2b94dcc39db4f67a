"""How good a model is: its loss on text, and BLEU and chrF on pairs. `tfm evaluate` runs this."""

import dataclasses
import json
import math
import sys
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tokenizers
import torch

from tfm.model.inference.chat import ChatTemplate, simple_template
from tfm.model.inference.generate import Generator, Progress
from tfm.model.inference.settings import Framing, Search
from tfm.model.inference.tasks import require_task
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import read_tokens
from tfm.model.threads import adapt_threads
from tfm.model.training.data.batches import IGNORED, Batch
from tfm.model.training.data.conversations import conversation_rows
from tfm.model.training.data.examples import Examples, Row
from tfm.model.training.data.items import item_rows
from tfm.model.training.data.text import SCORED_MASK_SHARE, text_dataset, write_text
from tfm.model.training.events import TranslationScores
from tfm.model.training.loss import hidden_states, token_losses
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.pairs import Pair
from tfm.tokenizer.tokenizer import Tokenizer

MOST_SURPRISES = 20_000  # tokens; more than anyone reads
NOTABLE_UNKNOWN_SHARE = 0.001  # less moves bits per byte only in its third digit
_BATCH_TOKENS = 2048  # larger batches are no faster on a CPU

Scored = Literal["tokens", "hidden tokens", "answers", "items"]
_SCORED_IN: dict[str, Scored] = {"text": "tokens", "lines": "items", "conversations": "answers"}


@dataclass
class Surprise:
    """The first scored tokens, and how many bits each took to guess."""

    ids: list[int] = field(default_factory=list)
    bits: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class TextScores:
    """For an encoder, `loss` is that of the hidden tokens, and stands for all the tokens.

    Of conversations only the answers count, and each answer or list item has its end token.
    """

    loss: float  # nats a token
    tokens: int
    bytes: int
    scored: Scored = "tokens"
    unknown_share: float = 0.0  # of the characters: those that the tokenizer cannot spell
    surprise: Surprise | None = None

    @property
    def bits_per_byte(self) -> float:
        return self.loss / math.log(2) * self.tokens / self.bytes

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))  # any more overflows

    def to_json(self) -> dict[str, Any]:
        values = {
            key: value for key, value in dataclasses.asdict(self).items() if value is not None
        }
        return {"bits_per_byte": self.bits_per_byte, "perplexity": self.perplexity} | values


def score_text(
    model: Model,
    corpus: Corpus,
    *,
    context: int | None = None,
    surprise: bool = False,
    progress: Callable[[int, int | None], None] = lambda done, total: None,
    notify: Notify = ignore,
) -> TextScores:
    """Score running text in windows that do not overlap, and each conversation or item alone."""
    model.require_language_head("be scored on text")
    masked, tokenizer = model.config.architecture == "encoder", model.tokenizer
    if (context or 0) > model.config.context:
        raise UsageError(f"{model.name} has a context of {model.config.context:,}. Ask for less.")
    if surprise and masked:
        raise UsageError(
            f"--surprise needs a decoder, and {model.name} is an encoder. Leave it out."
        )
    context = context or model.config.context
    unknown = _report_unknown(model, (chunk.text for chunk in corpus.chunks()), "text", notify)
    scored: Scored = "hidden tokens" if masked else _SCORED_IN[corpus.kind]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if scored in ("answers", "items"):
            examples = _examples(model, corpus, context, notify)
            count, size = examples.targets, examples.scored_bytes(tokenizer)
            batches = _one_by_one(examples) if surprise else examples.in_order(_BATCH_TOKENS)
        else:
            size = write_text(Path(scratch), "valid", tokenizer, corpus.chunks())
            tokens = read_tokens(Path(scratch), "valid")
            if (count := len(tokens) - 1) < 1:
                raise UsageError("The text has no tokens to score. Give a file with words in it.")
            data = text_dataset(tokens, context, tokenizer, SCORED_MASK_SHARE if masked else None)
            batches = data.in_order(_BATCH_TOKENS)
        total = None if masked else count
        loss, first = _mean_loss(model, batches, lambda done: progress(done, total), notify)
    if surprise and count > MOST_SURPRISES:
        notify(f"Only the first {MOST_SURPRISES:,} of {count:,} tokens are shown; all are scored.")
    return TextScores(loss, count, size, scored, unknown, first if surprise else None)


def _examples(model: Model, corpus: Corpus, context: int, notify: Notify) -> Examples:
    """Rows with the loss mask that training gives them."""
    if corpus.kind == "lines":
        marker = model.training.get("data", {}).get("answer_after")
        rows = item_rows(corpus.documents(), model.tokenizer, sys.maxsize, notify, marker)
        return Examples.of(window for row in rows for window in _windows(row, context))
    if not model.chat_template:
        notify(f"{model.name} has no chat template, so the simple one of tfm train is used.")
    source = model.chat_template or simple_template(model.tokenizer)
    template = ChatTemplate(source, model.tokenizer, model.name)
    return Examples.of(conversation_rows(corpus.conversations(), template, context, notify))


def _windows(row: Row, context: int) -> Iterator[Row]:
    """Training skips an item that is too long. Skipping it here would flatter the score."""
    ids, mask = row
    for start in range(0, len(ids) - 1, context):
        window = slice(start, start + context + 1)  # the last token is only a target
        if any(mask[window][1:]):
            yield ids[window], mask[window]


def _one_by_one(examples: Examples) -> Iterator[Batch]:
    """In the order of the file, where `in_order` would sort them by length."""
    for number in range(len(examples)):
        yield from Examples.of([examples.row(number)]).in_order(_BATCH_TOKENS)


@torch.inference_mode()
def _mean_loss(
    model: Model, batches: Iterable[Batch], progress: Callable[[int], None], notify: Notify
) -> tuple[float, Surprise]:
    network = with_kernels(model.network, notify)
    total, count, first = 0.0, 0, Surprise()
    for batch in batches:
        adapt_threads()
        batch = batch.to(network.device)
        scored = batch.targets.flatten() != IGNORED
        targets = batch.targets.flatten()[scored]
        losses = token_losses(network, hidden_states(network, batch)[scored], targets).tolist()
        room = MOST_SURPRISES - len(first.ids)
        first.ids += targets[:room].tolist()
        first.bits += [loss / math.log(2) for loss in losses[:room]]
        total, count = total + math.fsum(losses), count + len(losses)
        progress(count)
    return total / count, first


def score_pairs(
    model: Model,
    pairs: Sequence[Pair],
    search: Search,
    *,
    prefix: str | None = None,
    bleu_tokenizer: str | None = None,
    progress: Progress = lambda count: None,
    notify: Notify = ignore,
) -> TranslationScores:
    """Translate each source, and compare the result with its target."""
    require_task(model, "translate")
    sources, references = zip(*pairs, strict=True)
    _report_unknown(model, sources, "sources", notify)
    _report_unknown(model, references, "targets", notify)
    if bleu_tokenizer is None and (chosen := bleu_tokenizer_for(references)) != "13a":
        notify(
            "The targets' script has no spaces between words, so BLEU counts characters "
            f"(tok:{chosen}). To count otherwise, give --bleu-tokenizer."
        )
    if model.family == "t5" and not (model.training or prefix or all(":" in s for s in sources)):
        notify('T5 must be told its task. Give it as --prefix "translate English to German:".')
    generator = Generator(model, search=search, framing=Framing(prefix=prefix), notify=notify)
    outputs = generator.run(sources, progress=progress)
    return score_translations([output.text for output in outputs], references, bleu_tokenizer)


def score_translations(
    outputs: Sequence[str], references: Sequence[str], bleu_tokenizer: str | None = None
) -> TranslationScores:
    """sacreBLEU's default settings, cased and on raw text, with a tokenizer for the script."""
    from sacrebleu.metrics import BLEU, CHRF

    # `force` only silences a hint about tokenised text.
    bleu = BLEU(force=True, tokenize=bleu_tokenizer or bleu_tokenizer_for(references))
    chrf = CHRF()
    return TranslationScores(
        bleu=bleu.corpus_score(outputs, [references]).score,
        chrf=chrf.corpus_score(outputs, [references]).score,
        exact=sum(a == b for a, b in zip(outputs, references, strict=True)) / len(outputs),
        signature=str(bleu.get_signature()),
        chrf_signature=str(chrf.get_signature()),
        sentences=len(outputs),
    )


def bleu_tokenizer_for(references: Iterable[str]) -> str:
    """BLEU counts runs of words, and would take a sentence without spaces for a single word.

    >>> [bleu_tokenizer_for([text]) for text in ("A dog.", "我用 Python。", "犬がいる。", "สุนัข")]
    ['13a', 'zh', 'char', 'char']
    """
    scripts: Counter[str] = Counter()
    for char, count in Counter("".join(references)).items():
        if char.isalpha():
            scripts[unicodedata.name(char, "?").split()[0]] += count
    # The first word of a letter's Unicode name is its script.
    others = ("HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "YI")
    han, other = scripts["CJK"], sum(scripts[script] for script in others)
    # A word has about four times the letters in a spaced script, so a fifth is half of the words.
    if 5 * (han + other) <= scripts.total():
        return "13a"
    return "zh" if han > 10 * other else "char"  # Japanese has more kana than one in ten


def unknown_share(tokenizer: Tokenizer, texts: Iterable[str]) -> float:
    """The share of the characters, spaces aside, that the tokenizer drops or turns into [UNK]."""
    backend = tokenizer.backend
    if isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
        return 0.0  # it spells anything in bytes
    stored = json.loads(backend.to_str())["model"]
    unk = stored.get("unk_id", backend.token_to_id(stored.get("unk_token") or ""))
    lost = total = 0
    for text in texts:
        visible = np.fromiter((not char.isspace() for char in text), bool, len(text))
        total += int(visible.sum())
        encoding = tokenizer.locate(text)
        for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if id != unk:
                visible[start:end] = False
        lost += int(visible.sum())
    return lost / max(total, 1)


def _report_unknown(model: Model, texts: Iterable[str], what: str, notify: Notify) -> float:
    if (share := unknown_share(model.tokenizer, texts)) >= NOTABLE_UNKNOWN_SHARE:
        effect = "the score is too good" if what == "text" else "the score says little about them"
        notify(
            f"{share:.1%} of the characters in the {what} are unknown to the tokenizer of "
            f"{model.name}, which drops them or reads them all as [UNK]. So {effect}. "
            "Use a model that knows this script."
        )
    return share
