"""The lens view: the answer taking shape layer by layer, at its own place and at the others."""

import math

import numpy as np
from rich.cells import cell_len
from rich.style import Style
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Matrix, legend
from tfm.cli.views.prediction import parts
from tfm.cli.views.prediction.parts import FOR, chance, the_answer, token_names, token_style
from tfm.cli.views.ramps import Scale, filled
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Lines, Screen, bar, fitted, label
from tfm.model.inspection.prediction.lens import Lens, LensLayer

BLOCKS = " ▁▂▃▄▅▆▇█"
LAYERS_ON_SLIDE = 16
NARROWEST_CELL, WIDEST_CELL = 7, 11
# The height of the column chart is at least this probability, so that 0.1% gets no tall column.
LOWEST_TOP = 0.1


def slides(lens: Lens, screen: Screen) -> list[Slide]:
    note = "Early layers were never trained to be read like this, so their guesses can be odd."
    if len(lens.cases) > 1:
        note += " The rank is the median, and ± the standard deviation."
    elif len(lens.cases[0].answer.ids) > 1:
        note += " The rank is that of the answer's least likely token."
    by_layer = Slide(
        headline(lens),
        _by_layer(lens, screen),
        parts.of_all(lens.cases),
        caption="The logit lens: what the model would say if it stopped after each layer.",
        note=note,
    )
    return [by_layer, _by_position(lens, screen)] if len(lens.positions) > 1 else [by_layer]


def matrices(lens: Lens) -> list[Matrix]:
    rows, labels = [f"layer {x.layer}" for x in lens.layers], lens.cases[0].prompt.tokens.labels
    answer = np.array([[x.answer_probability] for x in lens.layers])
    best = np.array([[guess.probability for guess in x.by_position] for x in lens.layers])
    name = lens.cases[0].answer.name if len(lens.cases) == 1 else "mean"
    return [
        Matrix("likeliest token's probability", best, rows, [labels[i] for i in lens.positions]),
        Matrix("answer's probability", answer, rows, [name]),
    ]


def headline(lens: Lens) -> str:
    answer = parts.capitalised(the_answer(lens.cases))
    if lens.cases[0].model.config.labels:  # among so few, a label may lead early by chance
        gains = np.diff([0, *(x.score for x in lens.layers)])
        where = f"most in layer {gains.argmax()}" if gains.max() > 0 else "in no layer"
        return f"{answer} gains {where}"
    many = len(lens.cases) > 1
    if lens.leads_from is None:
        best = min(x.answer_rank for x in lens.layers)
        never = "mostly does not lead" if many else "never leads"
        return f"{answer} {never}; its best rank is {best:,}"
    loses = ", but not at the end" if lens.layers[-1].answer_rank > 1 else ""
    return f"{answer} {'mostly' if many else 'first'} leads after layer {lens.leads_from}{loses}"


def column_chart(lens: Lens, height: int, screen: Screen) -> Lines:
    """The answer's probability after each layer. It is in colour where the answer leads."""
    room = screen.width
    layers = _some_layers(lens, room - 6)
    step = max(1, min(5 if screen.slide else 3, (room - 6) // len(layers)))
    top = max(LOWEST_TOP, *(x.answer_probability for x in layers))
    lines = []
    for row in reversed(range(height)):
        line = Text(f"{chance(top) if row == height - 1 else '':>5} ", theme.MUTED)
        for x in layers:
            eighths = max(1, round(x.answer_probability / top * height * 8)) - 8 * row
            block = BLOCKS[min(8, max(0, eighths))]
            colour = FOR if x.answer_rank == 1 else theme.MUTED
            # A background leaves no gaps between lines, as a font's full block may.
            is_full = eighths >= 8 and screen.palette is not None
            piece = (" ", filled(colour)) if is_full else (block, Style(color=colour))
            line.append(piece[0] * max(1, step - 1), piece[1]).append(" " if step > 1 else "")
        lines.append(line)
    if step == 5:  # room for each column's figure, in place of the scale
        figures = (
            chance(x.answer_probability) if x.answer_probability >= 0.001 else "" for x in layers
        )
        above = Text(" " * 6 + "".join(x.center(4).ljust(step) for x in figures))
        lines = [above, Text(" " * 6) + lines[0][6:], *lines[1:]]
    every = math.ceil(3 / step)
    names = (str(x.layer).center(step - 1) for x in layers[::every])
    axis = "".join(name.ljust(step * every) for name in names)
    return [*lines, Text(f"layer {axis}"[:room].rstrip(), theme.MUTED)]


def _some_layers(lens: Lens, most: int) -> list[LensLayer]:
    """Evenly spaced up to the last, and always the one at which the answer takes the lead."""
    if len(lens.layers) <= most:
        return lens.layers
    last, step = len(lens.layers) - 1, math.ceil(len(lens.layers) / (most - 1))
    return [x for x in lens.layers if (last - x.layer) % step == 0 or x.layer == lens.leads_from]


def _shown_layers(lens: Lens, screen: Screen) -> list[LensLayer]:
    return _some_layers(lens, LAYERS_ON_SLIDE) if screen.slide else lens.layers


def _by_layer(lens: Lens, screen: Screen) -> Lines:
    rows, guesses = [], max(1, min(3, (screen.width - 42) // 13))
    for x in _shown_layers(lens, screen):
        colour = FOR if x.answer_rank == 1 else theme.MUTED
        probability = Text(f"{chance(x.answer_probability):>5} ", colour)
        probability += bar(x.answer_probability, 14 if screen.width >= 60 else 5, colour)
        rows.append([Text(str(x.layer)), Text(f"{x.answer_rank:,}", colour), probability])
        if x.spread:  # each prompt has its own guesses, so none are shown
            rows[-1].append(Text(f"± {chance(x.spread['answer_probability'])}", theme.MUTED))
            continue
        for guess, name in zip(x.top, token_names([y.name for y in x.top[:guesses]]), strict=False):
            styled = label(name, 10), token_style(lens.cases[0], guess)
            rows[-1].append(Text.assemble(styled, (f" {chance(guess.probability)}", theme.MUTED)))
    others = [""] if len(lens.cases) > 1 else ["likeliest", "second", "third"]
    header = ["layer", "rank", the_answer(lens.cases), *others]
    return screen.table(header[: len(rows[0])], rows, right=">>")


def _by_position(lens: Lens, screen: Screen) -> Slide:
    prompt = lens.cases[0].prompt
    count = min(len(lens.positions), (screen.width - 6) // NARROWEST_CELL)
    width = min(WIDEST_CELL, (screen.width - 6) // count)
    here = lens.positions.index(prompt.place)
    first = max(0, min(here - count // 2, len(lens.positions) - count))
    columns = range(first, first + count)

    def cell(token: str) -> str:
        name = label(token, width - 1)
        return name + " " * (width - cell_len(name))

    header = Text("input ", theme.MUTED)
    for i in columns:
        style = f"bold {FOR}" if i == here else "bold"
        header.append(cell(prompt.tokens.labels[lens.positions[i]]), style)
    lines = [header]
    for x in _shown_layers(lens, screen):
        guesses = (x.by_position[i] for i in columns)
        row = ((cell(guess.name), screen.fill(guess.probability, Scale())) for guess in guesses)
        lines.append(Text.assemble(fitted(Text(f"L{x.layer} ", theme.MUTED), 6, True), *row))
    return Slide(
        f"Each layer's guess {'after' if prompt.blank is None else 'at'} each token",
        lines + legend(Scale(), screen, shades=False),
        parts.of_first(lens.cases),
        caption="The colour is the guess's probability." if screen.palette else "",
        note=parts.positions_that_fit(count, len(prompt.tokens)),
    )
