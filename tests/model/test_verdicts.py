"""The statistics of an experiment, against printed tables and by simulation."""

import random

import pytest

from tfm.model.training.experiments.power_law import fit_power_law
from tfm.model.training.experiments.verdicts import judge, t_critical, t_test


def verdicts(*table, **options):
    return [judgement.verdict for judgement in judge(table, **options)][1:]


def test_critical_values_are_those_of_a_printed_table():
    printed = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 9: 2.262, 30: 2.042}
    assert {n: round(t_critical(n), 3) for n in printed} == printed


def test_students_sleep_data_gives_the_known_p_value():
    assert t_test([1.2, 2.4, 1.3, 1.3, 0, 1, 1.8, 0.8, 4.6, 1.4]) == pytest.approx(0.002833, 1e-3)


NOISES = {
    "normal": lambda draw: draw.gauss(0, 1),
    "uniform": lambda draw: draw.uniform(-2, 2),
    "skewed": lambda draw: draw.expovariate(1),
}


@pytest.mark.slow
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("conditions", "seeds"), [(2, 2), (6, 3), (12, 5)])
def test_equal_conditions_get_a_false_verdict_in_at_most_one_table_of_twenty(
    noise, conditions, seeds
):
    draw, tables, false = random.Random(0), 2500, 0
    for _ in range(tables):
        luck = [draw.gauss(3, 0.1) for _ in range(seeds)]  # what the runs of one seed share
        table = [[x + 0.2 * NOISES[noise](draw) for x in luck] for _ in range(conditions)]
        false += set(verdicts(*table)) != {"unclear"}
    assert 0.005 < false / tables <= 0.05


def test_pairs_find_a_gap_that_is_smaller_than_the_spread_of_the_seeds():
    baseline, lower, higher = [2.0, 2.5, 3.0], [1.9, 2.41, 2.9], [2.1, 2.6, 3.11]
    assert verdicts(baseline, lower, higher) == ["better", "worse"]
    assert verdicts(baseline, lower, higher, higher_is_better=True) == ["worse", "better"]


def test_one_seed_or_a_tiny_gap_is_unclear():
    assert verdicts([2.0], [9.0], [None]) == ["unclear", "unclear"]
    assert verdicts([2.407, 2.417, 2.427], [2.408, 2.418, 2.428]) == ["unclear"]
    assert verdicts([0.002] * 3, [0.001] * 3) == ["unclear"]


@pytest.mark.parametrize(("questions", "seeds"), [(10, 2), (39, 2), (10, 3), (39, 3)])
def test_ties_in_an_accuracy_give_no_false_verdicts(questions, seeds):
    assert verdicts([0.5, 0.74359], [0.52564, 0.76923]) == ["unclear"]
    draw = random.Random(0)

    def accuracies():
        right = (sum(draw.random() < 0.9 for _ in range(questions)) for _ in range(seeds))
        return [count / questions for count in right]

    assert sum(verdicts(accuracies(), accuracies()) != ["unclear"] for _ in range(2000)) <= 100


def test_a_run_that_diverges_counts_as_a_guess():
    sound = [2.0, 2.1, 2.05]
    assert verdicts(sound, [None] * 3, [None, 1e9, 30.0], guessing=8) == ["worse", "worse"]
    assert verdicts(sound, [1.0, 1.1, None], guessing=8) == ["unclear"]
    assert verdicts([None] * 3, sound, [None] * 3) == ["better", "unclear"]


def test_an_exact_power_law_is_recovered():
    sizes = [1e3, 1e4, 1e5]
    law = fit_power_law(sizes, [[7 * size**-0.25] for size in sizes])
    assert (law.coefficient, law.exponent, law.margin) == pytest.approx((7, -0.25, 0), abs=1e-9)
    assert fit_power_law(sizes[:2], [[3.0], [2.0]]).margin is None


def test_the_interval_holds_the_true_exponent_at_least_19_times_in_20():
    draw, sizes, held = random.Random(0), [1e3, 4e3, 2e4, 1e5], 0
    for _ in range(300):
        losses = [[n**-0.1 * draw.lognormvariate(0, 0.02) for _ in range(3)] for n in sizes]
        law = fit_power_law(sizes, losses)
        held += abs(law.exponent + 0.1) <= law.margin
        assert law.margin < 0.1
    assert held >= 0.95 * 300
