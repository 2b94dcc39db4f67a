"""Activation patching: run the comparison, but copy in one activation from the text.

If that brings the text's answer back, the activation carries what the two texts differ in. Each
result is a share of the difference: 0 leaves the comparison's score, and 1 gives the text's.

Many patches run side by side, one in each row of a batch, and a pass starts at the patched layer,
since nothing before it changes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tfm.model.inspection.prediction.batch import paired, rows_at_once
from tfm.model.inspection.prediction.case import Case, scores
from tfm.model.inspection.prediction.heads import NamedHead, reading_stack, sublayers
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify

Progress = Callable[[str, int, int], None]  # what is being done, steps done, steps in all

SMALLEST_DIFFERENCE = 1e-3  # in logits; shares of less would be mostly float32 rounding
MANY_TOKENS = 100  # from here GPT-2 needs over a thousand passes


def unwatched(doing: str, done: int, total: int) -> None:
    pass


@dataclass(frozen=True, eq=False)
class Patching:
    heads: dict[str, float]  # a head's output is patched at every position
    residual: np.ndarray  # (layers, positions of the text): the stream as it enters each block
    compare_score: float


def check_difference(text_score: float, compare_score: float) -> None:
    if abs(text_score - compare_score) < SMALLEST_DIFFERENCE:
        raise UsageError(
            "The answer scores the same on the text and on the comparison, so there is no "
            "difference to explain. Compare with a text that changes the answer."
        )


class Patcher:
    """The activations of both texts, recorded once, and the patches that mix them."""

    def __init__(self, model: Model, case: Case) -> None:
        assert case.compare is not None
        config = model.config
        self.config, self.case = config, case
        layers = range(config.encoder_layers or config.layers)
        self.streams = [f"{reading_stack(config)}.{layer}.resid_pre" for layer in layers]
        text, self.compare = paired(model, [case.prompt], [case.compare])
        outputs = [sublayer.point("mixed") for sublayer in sublayers(config)]
        logits, self.from_text = text.record(self.streams + outputs)
        self.text_score = float(scores(logits, [case]))
        logits, self.from_compare = self.compare.record(self.streams)
        self.compare_score = float(scores(logits, [case]))
        check_difference(self.text_score, self.compare_score)

    def heads(self, progress: Progress = unwatched) -> dict[str, float]:
        shares: dict[str, float] = {}
        attentions, everyone = sublayers(self.config), range(self.config.heads)
        for sublayer in attentions:
            for head, share in self._restored(sublayer.point("mixed"), sublayer.layer, everyone):
                shares[str(NamedHead(sublayer, head))] = share
                progress("Patching heads", len(shares), len(attentions) * len(everyone))
        return shares

    def residual(self, progress: Progress = unwatched) -> np.ndarray:
        skipped, length = self.compare.skipped, len(self.case.prompt.text)
        shares = np.zeros((len(self.streams), length), dtype=np.float32)
        # Where both texts have the same value, a patch changes nothing.
        differs = [(self.from_text[x] != self.from_compare[x]).any(dim=-1)[0] for x in self.streams]
        done, total = 0, sum(int(x.sum()) for x in differs)
        for layer, point in enumerate(self.streams):
            columns = differs[layer].nonzero().flatten().tolist()
            for column, share in self._restored(point, layer, columns):
                shares[layer, skipped + column], done = share, done + 1
                progress("Patching the residual stream", done, total)
        return shares

    @torch.no_grad()
    def _restored(
        self, point: str, layer: int, slots: Sequence[int]
    ) -> Iterator[tuple[int, float]]:
        """Each slot of the value at `point`, a head or a position, and the share it restores."""
        size = rows_at_once(self.config, self.compare.tokens_run)
        for chunk in (list(slots[i : i + size]) for i in range(0, len(slots), size)):
            start = None
            if self.config.architecture != "encoder-decoder":
                start = layer, self.from_compare[self.streams[layer]].expand(len(chunk), -1, -1)
            hooks = {point: partial(_patch, source=self.from_text[point], slots=chunk)}
            patched = scores(self.compare.repeated(len(chunk)).logits(hooks, start), [self.case])
            difference = self.text_score - self.compare_score
            shares = (patched - self.compare_score) / difference
            yield from zip(chunk, shares.tolist(), strict=True)


def activation_patching(model: Model, case: Case, notify: Notify, progress: Progress) -> Patching:
    patcher = Patcher(model, case)
    if (tokens := patcher.compare.tokens_run) > MANY_TOKENS:
        notify(
            f"Each of up to {tokens:,} tokens is patched in every layer, a pass at a time, so this "
            "may take long. Half the text takes a quarter of the time."
        )
    return Patching(patcher.heads(progress), patcher.residual(progress), patcher.compare_score)


def _patch(value: Tensor, source: Tensor, slots: list[int]) -> Tensor:
    """Row i takes `slots[i]`, along the second axis, from `source`."""
    value = value.clone()
    value[range(len(slots)), slots] = source[0, slots]
    return value
