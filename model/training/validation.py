"""Looking at a model while it trains: its metrics on held-out data, and samples of its work."""

import math
from collections.abc import Callable

from tfm.model.evaluation.likelihood import sees_future
from tfm.model.evaluation.scores import Sample
from tfm.model.kernels.switch import no_kernels
from tfm.model.objectives.objective import Objective, Values
from tfm.model.storage.run import Model
from tfm.model.training.trainer import Trainer

MOST_VALIDATIONS = 20  # enough points for a curve


class Validation:
    """One fixed sample of the validation data, sized to take a few percent of the budget."""

    def __init__(self, objective: Objective) -> None:
        self.objective, recipe, data = objective, objective.recipe, objective.valid
        trained = recipe.expected_steps * recipe.batch_tokens
        # A 25th of the tokens trained on, but enough for a steady figure. A pretrained model is
        # slow, so against the clock it gets fewer.
        least = 2048 if recipe.start_from and recipe.seconds else 8192
        affordable = min(500_000, max(least, trained // 25))
        affordable = max(affordable, min(objective.validation_effort * least, trained // 10))
        limit = None if len(data.tokens) < 1.5 * affordable else affordable
        self.share = limit / len(data.tokens) if limit else 1.0
        self.batches = list(data.in_order(max(recipe.batch_tokens, recipe.window), limit))
        self.size = sum(batch.size for batch in self.batches)
        # Scoring a token costs a third of training on it, so this spends 4% of the time.
        # Each validation also saves, which for a pretrained model costs as much as 1,000 tokens.
        cost = self.size / 3 + (1000 if recipe.start_from else 0)
        self.rounds = max(2, min(MOST_VALIDATIONS, int(0.04 * trained / cost)))
        self.sees_future = False

    def means(self, trainer: Trainer) -> Values:
        """The objective's loss, and the metrics that follow from it. Every rank must call this."""
        means = trainer.score(self.batches)
        return means | self.objective.derive("valid", means)

    def measure(self, model: Callable[[], Model]) -> tuple[Values, Values]:
        """The objective's further metrics, on the validation data and on the training data."""
        measured = self.objective.measure(model, self.batches)
        valid, train = (
            {k.removeprefix(prefix): v for k, v in measured.items() if k.startswith(prefix)}
            for prefix in ("valid_", "train_")
        )
        return valid, train

    def check_causality(self, model: Model) -> None:
        """A model's settings cannot tell, since its code may be the user's own."""
        self.sees_future = sees_future(model.network)

    @no_kernels()  # for so few tokens, loading the compiled ones would not repay
    def samples(self, model: Callable[[], Model], final: bool) -> list[Sample]:
        return self.objective.samples(model, final)

    def floor(self) -> Values:
        """Label smoothing teaches even a perfect model to keep this loss."""
        loss = {"loss": abs(math.log1p(-self.objective.recipe.label_smoothing))}
        return loss | self.objective.derive("valid", loss)
