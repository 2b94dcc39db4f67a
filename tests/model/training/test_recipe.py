"""The order in which the user, the objective and the usual rules choose hyperparameters."""

import pytest

from tfm.model.config import ModelConfig
from tfm.model.training.recipe import choose_recipe
from tfm.model.training.scaling import Budget, DataSize
from tfm.model.training.settings import Settings


@pytest.mark.parametrize(("given", "batch"), [(None, 4096), (256, 256)])
def test_an_objective_counts_its_steps_in_the_batches_that_will_be_used(given, batch):
    config, budget = ModelConfig(512, 64, 64, 2, 2), Budget(60, None, speed=1e11, fixed_batch=given)
    recipe = choose_recipe(
        DataSize("decoder", 512, 10**6),
        config,
        budget,
        Settings.from_values({"batch_tokens": given}),
        batch_tokens=lambda usual: 4096,
        defaults=lambda usual: {"expected_steps": usual.expected_steps // 3},
    )
    assert recipe.batch_tokens == batch
    assert recipe.expected_steps * batch == pytest.approx(budget.tokens(config) / 3, rel=0.02)
