"""The same view of two texts or two models, side by side, and the heads that differ most."""

import dataclasses

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.report import Report, Slide, stacked
from tfm.cli.views.screen import Lines, Screen, paragraphs, width_of
from tfm.model.inspection.explanation import AttentionExplanation, Comparison

NARROWEST_HALF = 36  # of the screen, that a view is drawn in
MARGINS = 21  # what a map needs beside two characters for each token


def report(explanation: AttentionExplanation, first: Report, second: Report) -> Report:
    """Both reports as one, on a colour scale that they share."""
    compared, both = explanation.comparison, (first, second)
    assert compared is not None
    tokens = max(len(x.given.prompt.sides(x.kind)[1]) for x in (explanation, compared.other))

    def draw(screen: Screen) -> Lines:
        screen = dataclasses.replace(screen, fixed_scale=True)
        half = _half_of(screen, tokens)
        lines = _together(
            first.draw(half or screen), second.draw(half or screen), screen, bool(half)
        )
        return paragraphs(lines, stacked([_most_different(compared, screen)], screen))

    def slides(screen: Screen) -> list[Slide]:
        screen, deck = dataclasses.replace(screen, fixed_scale=True), []
        half = _half_of(screen, tokens) if explanation.view in ("map", "text") else None
        for pair in zip(*(each.deck(half or screen) for each in both), strict=False):
            named = [(each.title, slide) for each, slide in zip(both, pair, strict=True)]
            if half:
                deck.append(_side_by_side(named, half))
            else:
                deck += [dataclasses.replace(slide, detail=name) for name, slide in named]
        return [*deck, _most_different(compared, screen)]

    def matrices() -> list[Matrix]:
        return [
            dataclasses.replace(matrix, name=f"{side} {matrix.name}")
            for side, each in (("first", first), ("second", second))
            for matrix in each.matrices()
        ]

    return dataclasses.replace(first, draw=draw, slides=slides, matrices=matrices)


def _half_of(screen: Screen, tokens: int) -> Screen | None:
    """Half of the screen, if a view of this many tokens fits there."""
    half = (screen.width - 3) // 2
    return screen.narrowed(half) if half >= max(NARROWEST_HALF, MARGINS + 2 * tokens) else None


def _together(first: Lines, second: Lines, screen: Screen, beside: bool) -> Lines:
    """Both, with their last paragraph once if it is the same: their legend and caption."""
    start = max((i for i, line in enumerate(first) if not line), default=0)
    shared = first[start:] if start and first[start:] == second[start - len(first) :] else []
    blocks = [block[: len(block) - len(shared)] for block in (first, second)]
    return (screen.beside(blocks) if beside else paragraphs(*blocks)) + shared


def _side_by_side(named: list[tuple[str, Slide]], half: Screen) -> Slide:
    """Two slides as one, each under the name of its model and text."""
    blocks = [paragraphs(half.caption(name), stacked([slide], half)) for name, slide in named]
    wide = half.narrowed(sum(width_of(block) + 3 for block in blocks))
    return Slide("Side by side", wide.beside(blocks))


def _most_different(comparison: Comparison, screen: Screen) -> Slide:
    moved = comparison.differences
    if comparison.cell_by_cell and not any(moved.values()):
        return Slide("No head differs", [], "the two have exactly the same attention")
    rows = [(f"head {head}", f"{x:.2f}", x, theme.ACCENT) for head, x in moved.items()]
    how = (
        "the share of attention that moves"
        if comparison.cell_by_cell
        else "the lengths differ, so this is the largest change in a pattern or the sink"
    )
    return Slide("Heads that differ most", screen.bars(rows[:5], 20, right=""), how)
