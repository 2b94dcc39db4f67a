"""The patching view: which heads, layers and positions carry the difference between two texts."""

import numpy as np
from rich.cells import cell_len
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import LONGEST_LABEL, Matrix, heat_map, legend, percent
from tfm.cli.views.prediction import parts
from tfm.cli.views.prediction.parts import AGAINST, FOR, MATTERS, signed
from tfm.cli.views.ramps import Scale
from tfm.cli.views.report import Slide
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, label, paragraphs
from tfm.model.inspection.prediction.case import Case, first_difference
from tfm.model.inspection.prediction.patching import GROUPS, Patching

LEAD_IN = 16  # tokens that are shown before the first that differs
GROUP_NAMES = ("the changed tokens", "the other tokens", "the place of the prediction")
MOST = 0.5  # of the gap; from here a headline may say that one token holds the difference


def slides(patching: Patching, screen: Screen) -> list[Slide]:
    cases, heads, detail = patching.cases, patching.heads, parts.of_all(patching.cases)
    sign = "100%" if parts.mean_score(cases) > patching.compare_score else "−100%"
    strongest = Slide(
        _headline(patching),
        paragraphs(
            two_texts(cases[0], screen, (cases[0].score, cases[0].compare_score)),
            parts.for_and_against(patching.shares, 1, 6, screen, parts.signed_percent),
        ),
        detail,
        caption="Run the comparison, but copy in one head's output from the text.",
        note=f"0% leaves the comparison's logit difference, and {sign} gives the text's. "
        + parts.spread_note(patching.shares),
    )
    large, matrix = sum(round(abs(x), 2) >= MATTERS for x in heads.values()), matrices(patching)[0]
    grid = Slide(
        f"{large} of {len(heads)} heads {'moves' if large == 1 else 'move'} the answer by "
        f"{MATTERS:.0%} or more",
        parts.head_grid(matrix, parts.scale_for(matrix.values, 1), percent, screen),
        detail,
        caption="Percent of the difference by which each head alone raises the answer.",
    )
    return [strongest, grid, _residual(patching, screen)]


def matrices(patching: Patching) -> list[Matrix]:
    case, layers = patching.cases[0], [f"L{layer}" for layer in range(len(patching.residual))]
    columns = case.prompt.text.labels if patching.by_position else list(GROUPS)
    return [
        *parts.head_matrices(case.model.config, "heads", patching.shares),
        Matrix("residual", patching.residual, layers, columns, signed=True),
    ]


def _headline(patching: Patching) -> str:
    heads, goal = patching.heads, parts.goal(patching.cases)
    best = max(heads, key=lambda name: heads[name])
    if parts.mean_score(patching.cases) < patching.compare_score:
        return f"The comparison favours {goal} more than the text does"
    if round(heads[best], 2) < MATTERS:
        return f"No head alone restores {MATTERS:.0%} of the difference"
    head = parts.in_a_sentence(best)
    if parts.mean_score(patching.cases) <= 0:  # the answer has no lead to restore
        return (
            f"Patching {head} restores {heads[best]:.0%} of the difference, but the answer trails"
        )
    return f"Patching {head} restores {heads[best]:.0%} of the difference for {goal}"


def two_texts(case: Case, screen: Screen, scores: tuple[float, float] | None = None) -> Lines:
    """One above the other, with the tokens that differ in colour."""
    assert case.compare is not None
    start, lines = max(0, first_difference(case.prompt, case.compare) - LEAD_IN), []
    text, compare = case.prompt.text, case.compare.text
    for i, (name, tokens, colour) in enumerate(
        [("text", text, FOR), ("compare", compare, AGAINST)]
    ):
        line = Text.assemble((f"{name:>7}  ", theme.MUTED), "…" if start else "")
        for at in range(start, min(len(tokens), start + 4 * LEAD_IN)):
            if at not in tokens.markers:
                differs = text.ids[at] != compare.ids[at]
                line.append(visible(tokens.spellings[at]), f"bold {colour}" if differs else "")
        line.append("…" if len(tokens) > start + 4 * LEAD_IN else "")
        line.append(f"  {signed(scores[i])}" if scores else "", colour)
        lines += screen.prose(line, indent=9)
    return lines


def _residual(patching: Patching, screen: Screen) -> Slide:
    matrix = matrices(patching)[-1]
    # The columns that matter, then their neighbours, as many as fit under level labels.
    weight = np.abs(matrix.values).max(axis=0)
    distance = np.abs(np.arange(len(weight)) - weight.argmax())
    ranked = np.lexsort((distance, np.where(weight >= MATTERS, -weight, 0))).tolist()
    longest = max(cell_len(label(matrix.columns[i], LONGEST_LABEL)) for i in ranked[:16])
    count = min(len(ranked), (screen.width - 5) // max(5, longest + 1))
    columns = sorted(ranked[:count])
    scale = Scale(1.0, signed=True)
    drawn = heat_map(matrix.part(range(len(matrix.rows)), columns), scale, screen, columns)
    note = parts.positions_that_fit(count, len(matrix.columns))
    if not patching.by_position:
        note = "The prompts do not line up, so positions are added up in three groups."
    return Slide(
        _where_it_is(patching),
        drawn.lines + ([] if drawn.has_numbers else legend(scale, screen)),
        parts.of_all(patching.cases),
        caption="Percent restored by the residual stream at one token, as it enters each layer.",
        note=note,
    )


def _where_it_is(patching: Patching) -> str:
    """Which position holds most of the difference at the start, and which at the end."""
    shares, tokens = patching.residual, patching.cases[0].prompt.text
    if parts.mean_score(patching.cases) < patching.compare_score:
        shares = -shares

    def name(column: int) -> str:
        return f'"{label(tokens.title([column]))}"' if patching.by_position else GROUP_NAMES[column]

    holders = [int(row.argmax()) if row.max() >= MOST else None for row in shares]
    first, last = holders[0], holders[-1]
    if last is None:
        most = f"{name(int(shares[-1].argmax()))}, with {shares[-1].max():.0%}"
        return f"At the last layer the difference is spread out, led by {most}"
    if all(holder == last for holder in holders):
        return f"Most of the difference stays at {name(last)} up to the last layer"
    moved = max(layer for layer, holder in enumerate(holders) if holder != last)
    source = "" if first is None or first == last else f" from {name(first)}"
    return f"By the end of layer {moved}, most of the difference has moved{source} to {name(last)}"
