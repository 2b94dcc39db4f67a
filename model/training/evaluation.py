"""How good a model is: bits per byte on text, BLEU and chrF on pairs."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tfm.model.storage.run import Model
from tfm.model.training.data.batches import IGNORED, MaskedText, Text
from tfm.model.training.data.prepare import write_text
from tfm.model.training.data.tokens import read_tokens
from tfm.model.training.events import TranslationScores
from tfm.model.training.loss import hidden_states, token_losses
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.tokenizer import Tokenizer

SCORED_MASK_SHARE = 0.15
_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class TextScores:
    """For an encoder, `loss` is that of the hidden tokens, and stands for all the tokens."""

    loss: float  # nats a token
    tokens: int
    bytes: int

    @property
    def bits_per_byte(self) -> float:
        return self.loss / math.log(2) * self.tokens / self.bytes

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))


def text_dataset(
    tokens: np.ndarray, context: int, tokenizer: Tokenizer, mask_share: float | None = None
) -> Text:
    if mask_share is None or tokenizer.specials.mask is None:
        return Text(tokens, context)
    frame = tokenizer.frame([IGNORED])
    return MaskedText(tokens, max(context, len(frame)), tokenizer.specials.mask, frame, mask_share)


def score_text(
    model: Model,
    corpus: Corpus,
    *,
    context: int | None = None,
    watch: Callable[[list[int], list[float], int], None] | None = None,
) -> TextScores:
    """Every token once, in windows that do not overlap.

    `watch` is given each batch's target ids, their losses, and the number of tokens in all.
    """
    if (context or 0) > model.config.context:
        raise UsageError(f"{model.name} has a context of {model.config.context:,}. Ask for less.")
    share = SCORED_MASK_SHARE if model.config.architecture == "encoder" else None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        size = write_text(Path(scratch), "valid", model.tokenizer, corpus.chunks())
        tokens = read_tokens(Path(scratch), "valid")
        if len(tokens) < 2:
            raise UsageError("The text has no tokens to score. Give a file with words in it.")
        data = text_dataset(tokens, context or model.config.context, model.tokenizer, share)
        total, count = 0.0, 0
        for ids, losses in _losses(model, data):
            total, count = total + math.fsum(losses), count + len(ids)
            if watch:
                watch(ids, losses, len(tokens) - 1)
        return TextScores(total / count, len(tokens) - 1, size)


@torch.inference_mode()
def _losses(model: Model, data: Text) -> Iterator[tuple[list[int], list[float]]]:
    network = model.network
    for batch in data.in_order(_BATCH_TOKENS):
        batch = batch.to(network.device)
        scored = batch.targets.flatten() != IGNORED
        targets = batch.targets.flatten()[scored]
        losses = token_losses(network, hidden_states(network, batch)[scored], targets)
        yield targets.tolist(), losses.tolist()


def score_translations(outputs: Sequence[str], references: Sequence[str]) -> TranslationScores:
    """sacreBLEU's default settings: cased, on raw text."""
    from sacrebleu.metrics import BLEU, CHRF

    bleu, chrf = BLEU(force=True), CHRF()  # `force` only silences a hint about tokenised text
    return TranslationScores(
        bleu=bleu.corpus_score(outputs, [references]).score,
        chrf=chrf.corpus_score(outputs, [references]).score,
        exact=sum(a == b for a, b in zip(outputs, references, strict=True)) / len(outputs),
        signature=str(bleu.get_signature()),
        chrf_signature=str(chrf.get_signature()),
        sentences=len(outputs),
    )
