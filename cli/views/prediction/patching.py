"""The patching view: which heads, layers and positions carry the difference between two texts."""

import numpy as np
from rich.cells import cell_len
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import LONGEST_LABEL, Matrix, heat_map, legend, percent
from tfm.cli.views.prediction.panels import (
    AGAINST,
    FOR,
    Panel,
    for_and_against,
    goal,
    head_grid,
    head_matrix,
    in_a_sentence,
    signed,
)
from tfm.cli.views.ramps import Scale
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, label, paragraphs
from tfm.model.inspection.prediction.case import Case
from tfm.model.inspection.prediction.explanation import Prediction
from tfm.model.inspection.prediction.prompt import first_difference
from tfm.model.inspection.tokens import Tokens

LEAD_IN = 16  # tokens that are shown before the first that differs
MATTERS = 0.05  # of the difference


def panels(prediction: Prediction, screen: Screen) -> list[Panel]:
    patching, (heads, residual) = prediction.patching, matrices(prediction)
    best = max(patching.heads, key=lambda name: patching.heads[name])
    scores = prediction.logit_difference, patching.compare_score
    strongest = Panel(
        f"Patching {in_a_sentence(best)} restores {patching.heads[best]:.0%} of {goal(prediction)}",
        paragraphs(
            two_texts(prediction.case, screen, scores),
            for_and_against(patching.heads, 6, screen, lambda x: f"{signed(100 * x, 0)}%"),
        ),
        "Run the comparison, but copy in one head's output from the text.",
        "0% leaves the comparison's logit difference, and 100% gives the text's.",
    )
    large = sum(round(abs(share), 2) >= MATTERS for share in patching.heads.values())
    grid = Panel(
        f"{large} of {len(patching.heads)} heads move{'s' * (large == 1)} the answer by "
        f"{MATTERS:.0%} or more",
        head_grid(heads, Scale.covering(heads.values, signed=True), percent, screen),
        "Percent of the difference that each head restores alone.",
    )
    return [strongest, grid, _residual(residual, prediction.case.prompt.text, screen)]


def matrices(prediction: Prediction) -> list[Matrix]:
    patching, labels = prediction.patching, prediction.case.prompt.text.labels
    layers = [f"L{layer}" for layer in range(len(patching.residual))]
    return [
        head_matrix(prediction, "heads", patching.heads),
        Matrix("residual", patching.residual, layers, labels, signed=True),
    ]


def two_texts(case: Case, screen: Screen, scores: tuple[float, float] | None = None) -> Lines:
    """One above the other, with the tokens that differ in colour."""
    assert case.compare is not None
    start, lines = max(0, first_difference(case.prompt, case.compare) - LEAD_IN), []
    text, compare = case.prompt.text, case.compare.text
    for i, (name, tokens, colour) in enumerate(
        [("text", text, FOR), ("compare", compare, AGAINST)]
    ):
        line = Text.assemble((f"{name:>7}  ", theme.MUTED), "…" * (start > 0))
        for at in range(start, min(len(tokens), start + 4 * LEAD_IN)):
            if at not in tokens.markers:
                differs = text.ids[at] != compare.ids[at]
                line.append(visible(tokens.spellings[at]), f"bold {colour}" if differs else "")
        line.append("…" * (len(tokens) > start + 4 * LEAD_IN))
        line.append(f"  {signed(scores[i])}" if scores else "", colour)
        lines += screen.prose(line, indent=9)
    return lines


def _residual(matrix: Matrix, tokens: Tokens, screen: Screen) -> Panel:
    # The columns that matter, then their neighbours, as many as fit under level labels.
    weight = np.abs(matrix.values).max(axis=0)
    distance = np.abs(np.arange(len(weight)) - weight.argmax())
    ranked = np.lexsort((distance, -weight * (weight >= MATTERS))).tolist()
    longest = max(cell_len(label(matrix.columns[i], LONGEST_LABEL)) for i in ranked[:16])
    count = min(len(ranked), (screen.width - 5) // max(5, longest + 1))
    columns = sorted(ranked[:count])
    scale = Scale(1.0, signed=True)
    drawn = heat_map(matrix.part(range(len(matrix.rows)), columns), scale, screen, columns)
    return Panel(
        _journey(matrix, tokens),
        drawn.lines + ([] if drawn.has_numbers else legend(scale, screen)),
        "Percent restored by the residual stream at one token, as it enters each layer.",
        f"{count} of {len(matrix.columns):,} positions fit." * (count < len(matrix.columns)),
    )


def _journey(matrix: Matrix, tokens: Tokens) -> str:
    """Where the difference is held at the start, and where and when it ends up."""
    holders = matrix.values.argmax(axis=1).tolist()
    first, last = (f'"{label(tokens.title([i]))}"' for i in (holders[0], holders[-1]))
    if holders[0] == holders[-1]:
        return f"The difference stays at {first} up to the last layer"
    moved = max(layer for layer, holder in enumerate(holders) if holder != holders[-1])
    return f"By the end of layer {moved}, the difference has moved from {first} to {last}"
