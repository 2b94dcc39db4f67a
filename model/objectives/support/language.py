"""What the objectives that predict tokens have in common: they are measured in bits per byte."""

import math
from collections.abc import Sequence

import numpy as np

from tfm.model.data.batches import IGNORED, Dataset
from tfm.model.evaluation.scores import Sample
from tfm.model.objectives.objective import Command, Objective
from tfm.model.storage.record import BITS_PER_BYTE, Metric, Values
from tfm.model.storage.tokens import Split

_COUNTED_TOKENS = 50_000  # enough to tell how common each token is


class LanguageObjective(Objective):
    metrics: tuple[Metric, ...] = (BITS_PER_BYTE,)
    unseen = "text that it has never seen"  # for `meaning`
    usual_prompt = "The"

    def derive(self, split: Split, means: Values) -> Values:
        """Unlike the loss of a token, bits per byte is fair between tokenizers."""
        if split == "train":
            tokens_per_byte = self.train.targets / self.data.train_bytes
        else:
            tokens_per_byte = self.valid.targets / self.data.valid_bytes
        return {"bits_per_byte": means["loss"] * (tokens_per_byte / math.log(2))}

    def guessing(self) -> tuple[float, float]:
        size = self.tokenizer.vocab_size
        # A token that the sample lacks still has a small chance.
        counts = np.bincount(_some_targets(self.train), minlength=size) + 0.1
        by_frequency = -np.log(counts[_some_targets(self.valid)] / counts.sum()).mean()
        blind, informed = (
            self.derive("valid", {"loss": loss})["bits_per_byte"]
            for loss in (math.log(size), float(by_frequency))
        )
        return blind, informed

    def meaning(self, value: float) -> str:
        blind = self.record.blind_guess or self.guessing()[0]
        return (
            f"It needs this many yes-or-no questions to guess each byte of {self.unseen}. "
            f"A blind guess among its {self.tokenizer.vocab_size:,} tokens needs {blind:.2f}."
        )

    def next_commands(self, samples: Sequence[Sample]) -> list[Command]:
        prompt = " ".join(samples[0].prompt.split()) if samples else ""
        if not prompt or prompt.startswith("-") or not prompt.isprintable():
            prompt = self.usual_prompt
        return [(name, self.folder, prompt) for name in ("generate", "explain-attention")]


def _some_targets(data: Dataset) -> np.ndarray:
    batches = data.in_order(_COUNTED_TOKENS // 4, _COUNTED_TOKENS)
    targets = np.concatenate([batch.targets.numpy().ravel() for batch in batches])
    return targets[targets != IGNORED]
