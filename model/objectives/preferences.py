"""Preferences: direct preference optimization, or DPO (Rafailov et al. 2023).

Each example is a prompt with two answers, one chosen and one rejected. An answer's *reward* is how
much likelier training has made it than it was for the starting model, the *reference*. The loss
asks that the chosen answer's reward be the higher. The reference never changes, so its
log-probabilities are computed once, and no second model is kept.
"""

import dataclasses
import math
import random
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tfm.model.data.batches import IGNORED, Batch, Preview, preview_of
from tfm.model.data.examples import Examples
from tfm.model.data.preferences import first_rows, preference_rows, read_preferences
from tfm.model.data.prompts import Prompter
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.loss import log_probabilities
from tfm.model.evaluation.preferences import (
    answer_log_probabilities,
    answered_again,
    in_file_order,
    score_preferences,
    write_first_answers,
)
from tfm.model.evaluation.scores import Sample, Scores
from tfm.model.inference.rollouts import for_inference
from tfm.model.objectives.objective import Sums
from tfm.model.objectives.support.guard import TEXT_LOSS_RISE, Guarded, gentle_rate
from tfm.model.objectives.support.preparation import Preparation, Prepared
from tfm.model.storage.record import DataSummary, Metric, Recipe
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import Split
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.readers.known_layouts import PREFERENCES

BETA = 0.5  # the paper has 0.1 and 0.5; with the higher, the loss lets go of a pair sooner
REWARD_ACCURACY = Metric("reward_accuracy", "reward accuracy", higher_is_better=True, is_share=True)
MARGIN = Metric("margin", "margin", higher_is_better=True)


def dpo_loss(policy: Tensor, reference: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Each pair's loss and margin, from log-probabilities (pairs, 2): chosen, then rejected."""
    rewards = beta * (policy - reference)
    margin = rewards[:, 0] - rewards[:, 1]
    return -F.logsigmoid(margin), margin


class Preferences(Guarded):
    name = "preferences"
    learns_from = "preferences"
    description = "a decoder that learns to prefer the chosen answer (DPO)"
    layouts = PREFERENCES
    flags = ("beta", "guard", "system")
    metrics = (REWARD_ACCURACY, MARGIN, TEXT_LOSS_RISE)
    validation_effort = 4
    train: Examples

    def loss(self, network: Transformer, batch: Batch) -> tuple[Tensor, Sums]:
        policy = log_probabilities(network, batch).sum(dim=1).view(-1, 2)
        loss, margin = dpo_loss(policy, batch.extras["reference"].view(-1, 2), self.beta)
        if self.is_guarded:
            # The margin also grows if both answers become unlikely, the rejected one faster, and
            # the model then writes neither. So the chosen one is learned as in chat tuning too.
            lengths = (batch.targets[::2] != IGNORED).sum(dim=1)
            loss = loss - policy[:, 0] / lengths
        is_tie = margin.abs() < 5e-4  # as before training, when only rounding parts the two
        wins = torch.where(is_tie, 0.5, torch.where(margin > 0, 1.0, 0.0))
        return loss.sum(), {"reward_accuracy": wins.sum(), "margin": margin.sum()}

    def count(self, batch: Batch) -> int:
        return batch.groups

    def begin(self, network: Transformer) -> None:
        """Score the training pairs with the starting weights: as many as the budget can reach."""
        super().begin(network)
        data, total = self.train, len(self.train) // 2
        if "reference" not in self.state:
            reach = self.recipe.expected_steps * self.recipe.batch_tokens / len(data.tokens)
            rows = 2 * min(total, math.ceil(1.25 * reach * total))  # the steps are an estimate
            in_bf16 = self.record.execution.precision == "bf16"  # as training, and twice as fast
            with torch.autocast(network.device.type, torch.bfloat16, enabled=in_bf16):
                self.state["reference"] = in_file_order(
                    for_inference(network), first_rows(data, rows)
                )
        self.train = first_rows(data, len(self.state["reference"]))
        self.train.extras["reference"] = self.state["reference"].numpy()
        if len(self.train) < len(data):
            self.notify(
                f"This run learns from a random {len(self.train) // 2:,} of the {total:,} pairs, "
                "which is all that its first budget could reach. A longer new run would use more."
            )

    def validation_batches(self, network: Transformer, fixed: list[Batch]) -> Iterable[Batch]:
        if "valid_reference" not in self.state:  # the first validation is of the starting weights
            scored = answer_log_probabilities(for_inference(network), fixed)
            self.state["valid_reference"] = torch.cat(list(scored))
        references = self.state["valid_reference"].split([len(batch.ids) for batch in fixed])
        for batch, reference in zip(fixed, references, strict=True):
            yield dataclasses.replace(batch, extras={"reference": reference})

    @classmethod
    def prepare(cls, job: Preparation) -> Prepared:
        assert job.base
        pairs = read_preferences(job.corpus, job.notify)
        random.Random(0).shuffle(pairs)  # so that any first part is a fair sample
        given = read_preferences(job.valid, job.notify) if job.valid else None
        sides = job.split(lambda: pairs, given, lambda p: p.text, "prompts", lambda p: p.question)
        job.check_spelling((pair.text for pair in sides.train()), "pairs")
        are_chats = any(pair.is_chat for pair in [*pairs, *sides.valid])
        prompter = Prompter(job.base, are_chats, job.notify, job.options.system)
        rows = {
            split: list(
                preference_rows(side, prompter, job.longest_allowed(), job.notify_of(split))
            )
            for split, side in sides.both()
        }
        write_first_answers(job.folder, sides.valid, prompter)
        return cls.write(job, prompter, rows, "pair", group_size=2)

    @classmethod
    def batch_tokens(cls, usual: Recipe, data: DataSummary) -> int:
        # A step's gradient is noisy with fewer than 8 pairs, but a pass should take a few steps.
        wanted = max(usual.batch_tokens, min(4096, 8 * data.train_tokens // data.documents))
        return max(2 * usual.window, min(wanted, data.train_tokens // 4))

    @classmethod
    def defaults(cls, usual: Recipe, data: DataSummary) -> dict[str, Any]:
        # After three passes or 60 steps, the model only learns the chosen answers by heart.
        useful = max(60, 3 * data.train_tokens / usual.batch_tokens)
        # Through two rates that learned and stayed fluent: 1.8e-4 at width 128, and 4e-5 at 576.
        share = math.sqrt(72 / data.details["width"])
        return {"lr": gentle_rate(usual, share, usual.expected_steps, useful)}

    @classmethod
    def evaluate(cls, job: Evaluation) -> Scores:
        return score_preferences(job)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.beta = BETA if self.options.beta is None else self.options.beta
        if not self.beta:
            raise UsageError("With --beta 0 every reward is 0. Give more, such as 0.5.")

    def open(self, split: Split) -> Examples:
        return Examples.read(self.folder, split, group_size=2)

    def preview(self) -> Preview:
        rejected, is_answer = self.train.row(1)
        instead = self.tokenizer.decode(rejected[is_answer.index(True) :], skip_special=True)
        chosen = preview_of(*self.train.row(0), self.tokenizer)
        return [*chosen, (f"\n(rather than: {instead.strip()})", False)]

    def epochs(self, steps: int, tokens: int) -> float:
        return tokens / self.data.train_tokens  # of all pairs, though `train` may hold fewer

    def samples(self, model: Callable[[], Model], final: bool) -> list[Sample]:
        return answered_again(self.folder, model()) if final else []

    def meaning(self, value: float) -> str:
        return (
            "In this share of the held-out pairs, training has favoured the chosen answer over "
            "the rejected one. No learning gives 50%."
        )
