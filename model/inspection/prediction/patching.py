"""Activation patching: run the comparison, but copy in one activation from the text.

If that brings the text's answer back, the activation carries what the two texts differ in. Each
result is a share of the difference: 0 leaves the comparison's score, and 1 gives the text's.

Many patches run side by side, one in each row of a batch, and a pass starts at the patched layer,
since nothing before it changes.
"""

from collections.abc import Callable, Sequence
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

Progress = Callable[[str, int, int], None]  # what is being done, steps done, steps in all

SMALLEST_DIFFERENCE = 1e-3  # in logits; shares of less would be mostly float32 rounding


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
        everyone = range(self.config.heads)
        for done, sublayer in enumerate(attentions := sublayers(self.config)):
            progress("Patching heads", done, len(attentions))
            restored = self._restored(sublayer.point("mixed"), sublayer.layer, everyone)
            shares |= {str(NamedHead(sublayer, head)): restored[head] for head in everyone}
        return shares

    def residual(self, progress: Progress = unwatched) -> np.ndarray:
        skipped, length = self.compare.skipped, len(self.case.prompt.text)
        shares = np.zeros((len(self.streams), length), dtype=np.float32)
        for layer, point in enumerate(self.streams):
            progress("Patching the residual stream", layer, len(self.streams))
            differs = (self.from_text[point] != self.from_compare[point]).any(dim=-1)[0]
            columns = differs.nonzero().flatten().tolist()  # elsewhere a patch changes nothing
            shares[layer, [skipped + i for i in columns]] = self._restored(point, layer, columns)
        return shares

    @torch.no_grad()
    def _restored(self, point: str, layer: int, slots: Sequence[int]) -> list[float]:
        """The share restored by each slot of the value at `point`: a head, or a position."""
        shares: list[float] = []
        size = rows_at_once(self.config, self.compare.tokens_run)
        for chunk in (list(slots[i : i + size]) for i in range(0, len(slots), size)):
            start = None
            if self.config.architecture != "encoder-decoder":
                start = layer, self.from_compare[self.streams[layer]].expand(len(chunk), -1, -1)
            hooks = {point: partial(_patch, source=self.from_text[point], slots=chunk)}
            patched = scores(self.compare.repeated(len(chunk)).logits(hooks, start), [self.case])
            difference = self.text_score - self.compare_score
            shares += ((patched - self.compare_score) / difference).tolist()
        return shares


def activation_patching(model: Model, case: Case, progress: Progress = unwatched) -> Patching:
    patcher = Patcher(model, case)
    return Patching(patcher.heads(progress), patcher.residual(progress), patcher.compare_score)


def _patch(value: Tensor, source: Tensor, slots: list[int]) -> Tensor:
    """Row i takes `slots[i]`, along the second axis, from `source`."""
    value = value.clone()
    value[range(len(slots)), slots] = source[0, slots]
    return value
