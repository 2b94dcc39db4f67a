"""What preferences and rewards share: a trained model to start from, and a guard on its fluency.

Both teach a model to win, and neither says that it must go on writing well. Left alone, it finds
that "??????" asks a question. So each has a term in its loss that holds the model back. This class
checks that it worked: it watches the loss on ordinary held-out text, and keeps no weights for
which that has risen too far. `--no-guard` takes away both the term and the check.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tfm.model.data.batches import Batch
from tfm.model.data.examples import Examples, Row
from tfm.model.data.ordinary_text import OrdinaryText
from tfm.model.data.prompts import Prompter
from tfm.model.evaluation.likelihood import BATCH_TOKENS
from tfm.model.evaluation.loss import log_probabilities
from tfm.model.evaluation.scores import Figure, Sample, Scores
from tfm.model.inference.openings import learned_documents
from tfm.model.inference.rollouts import for_inference
from tfm.model.objectives.objective import Command, Objective
from tfm.model.objectives.support.preparation import Preparation, Prepared
from tfm.model.storage.record import Metric, Recipe, Values
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import Split
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import UsageError

TEXT_LOSS_RISE = Metric("text_loss_rise", "rise in text loss", is_share=True)
MOST_RISE = 0.08  # the promise is 10%, and other text may show a little more than the sample does


def gentle_rate(usual: Recipe, share: float, steps: int, useful_steps: float = math.inf) -> float:
    """The learning rate: a `share` of that for chat tuning, and less in a long run.

    Every step moves the weights a little at random, and that adds up with the root of the steps.
    A run of more than `useful_steps` goes only as far as those would, in smaller steps.
    """
    by_length = min(1.0, math.sqrt(200 / steps), useful_steps / steps)
    # LoRA's usual rate is ten times as high. A small model lost its fluency at that in 30 steps.
    for_lora = 0.3 if usual.lora else 1.0
    return float(f"{usual.lr * min(1.0, share) * by_length * for_lora:.2g}")


class Guarded(Objective):
    needs_base = True

    @classmethod
    def write(
        cls,
        job: Preparation,
        prompter: Prompter,
        rows: Mapping[Split, list[Row]],
        noun: str,
        group_size: int = 1,
        **details: Any,
    ) -> Prepared:
        """The end of `prepare`. The new run is prompted as its base was, or else as a chat."""
        base = prompter.model
        OrdinaryText.of(base).write(job.folder)
        before = base.training.get("data", {})
        details |= {"width": base.config.width, "base_learned_documents": learned_documents(base)}
        prepared = job.write_examples(
            base.tokenizer,
            rows,
            noun,
            group_size,
            format="conversations" if prompter.template else before.get("format", "text"),
            answer_after=before.get("answer_after"),
            system=job.options.system,
            details=details,
        )
        return dataclasses.replace(prepared, chat_template=prompter.source)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.recipe.label_smoothing:
            raise UsageError(f"--label-smoothing is not for {self.learns_from}. Leave it out.")
        self.is_guarded = self.options.guard is not False
        # A small model can pass the limit in a few steps, and is quick to validate.
        self.validates_early = self.is_guarded and self.data.details["width"] <= 256
        self.is_chat = self.data.format == "conversations"
        self.ordinary = OrdinaryText.read(self.folder)
        self._has_refused = False

    def begin(self, network: Transformer) -> None:
        if "text_loss" not in self.state:  # so these are the starting weights
            self.state["text_loss"] = torch.tensor(self._text_loss(network))

    def measure(self, model: Callable[[], Model], fixed: list[Batch]) -> Values:
        loss = self._text_loss(model().network)
        return {"valid_text_loss": loss, "valid_text_loss_rise": self._rise(loss)}

    def may_keep(self, metrics: Values) -> bool:
        before = float(self.state["text_loss"])
        # Where a model is all but sure, as of sums, a few percent of its loss are only noise.
        is_fluent = metrics["text_loss"] - before <= MOST_RISE * max(before, 1.0)
        self._has_refused = self.is_guarded and not is_fluent
        return not self._has_refused

    def report(self, model: Model, share: float, spare: Callable[[], float]) -> Scores:
        before, after = float(self.state["text_loss"]), self._text_loss(model.network)
        figures = [
            Figure(Metric("loss_before", "loss before"), before, digits=3),
            Figure(Metric("loss_after", "after"), after, digits=3),
        ]
        warning = ""
        if self._has_refused:
            kept = "earlier" if self._rise(after) else "the starting"
            warning = (
                f"The last weights raised the loss on ordinary text by more than {MOST_RISE:.0%}, "
                f"so {kept} ones are kept. Try a lower --lr, a higher --beta or more data. "
                "--no-guard lifts this limit."
            )
        elif not self.is_guarded and self._rise(after) > MOST_RISE:
            warning = "With no guard, the model has lost fluency. Read what it writes."
        return Scores("fluency", figures, self.ordinary.source, warning=warning)

    def closing_seconds(self, parameters: int, validation_seconds: float) -> float:
        return 2 * super().closing_seconds(parameters, 0) + validation_seconds / 4

    def next_commands(self, samples: Sequence[Sample]) -> list[Command]:
        prompt = samples[0].prompt if samples else ""
        asked = [prompt] if prompt.isprintable() and 0 < len(prompt) < 60 else []
        if self.is_chat:
            asked = ["--chat"]
        elif prompt.startswith("-"):
            asked = []
        return [("generate", self.folder, *asked), ("info", self.folder)]

    def _rise(self, loss: float) -> float:
        return round(loss / max(float(self.state["text_loss"]), 1e-6) - 1, 3) + 0.0  # never -0.0

    @torch.no_grad()
    def _text_loss(self, network: Transformer) -> float:
        network, text = for_inference(network), Examples.of(self.ordinary.rows)
        batches = (batch.to(network.device) for batch in text.in_order(BATCH_TOKENS))
        return -sum(float(log_probabilities(network, one).sum()) for one in batches) / text.targets
