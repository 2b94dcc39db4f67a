"""How much of the validation data is scored, and how often."""

from tfm.model.objectives.objective import Objective
from tfm.model.training.clock import crossed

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
        # Validation's cost, in training tokens. Scoring a token costs a third of training on it,
        # or about as much if training uses a sampled softmax.
        self.cost = self.size if recipe.sampled_softmax else self.size / 3
        # This spends 4% of the time. Each validation also saves, which for a pretrained model
        # costs as much as 1,000 tokens.
        cost = self.cost + (1000 if recipe.start_from else 0)
        self.rounds = max(2, min(MOST_VALIDATIONS, int(0.04 * trained / cost)))

    def is_due(self, step: int, before: float, progress: float) -> bool:
        """`before` is the progress before this step."""
        is_doubling = step >= 4 and step.bit_count() == 1
        if self.objective.validates_early and is_doubling and progress < 1 / self.rounds:
            return True
        return crossed(before, progress, self.rounds)
