"""The lens view: the answer taking shape layer by layer, at its own place and at the others."""

import numpy as np
from rich.cells import cell_len
from rich.style import Style
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Matrix, legend
from tfm.cli.views.prediction.panels import FOR, Panel, chance, quoted, token_names, token_style
from tfm.cli.views.ramps import Scale, filled
from tfm.cli.views.screen import Lines, Screen, bar, fitted, label
from tfm.model.inspection.prediction.explanation import Prediction
from tfm.model.inspection.prediction.lens import LensLayer

BLOCKS = " ▁▂▃▄▅▆▇█"
LAYERS_ON_SLIDE = 16
NARROWEST_CELL, WIDEST_CELL = 7, 11


def panels(prediction: Prediction, screen: Screen) -> list[Panel]:
    by_layer = Panel(
        headline(prediction),
        _by_layer(prediction, screen),
        "The logit lens: what the model would say if it stopped after each layer.",
        "Early layers were never trained to be read like this, so their guesses can be odd.",
    )
    many = len(prediction.lens.positions) > 1
    return [by_layer, *([_by_position(prediction, screen)] if many else [])]


def matrices(prediction: Prediction) -> list[Matrix]:
    lens, labels = prediction.lens, prediction.case.prompt.tokens.labels
    rows = [f"layer {x.layer}" for x in lens.layers]
    answer = np.array([[x.answer_probability] for x in lens.layers])
    best = np.array([[guess.probability for guess in x.by_position] for x in lens.layers])
    return [
        Matrix("likeliest token's probability", best, rows, [labels[i] for i in lens.positions]),
        Matrix("answer's probability", answer, rows, [prediction.answer.name]),
    ]


def headline(prediction: Prediction) -> str:
    lens, answer = prediction.lens, quoted(prediction.answer)
    if prediction.model.config.labels:  # among so few, a label may lead early by chance
        gains = np.diff([0, *(x.score for x in lens.layers)])
        return f"{answer} gains most in layer {gains.argmax()}"
    if lens.leads_from is None:
        return f"{answer} never leads; its best rank is {min(x.answer_rank for x in lens.layers):,}"
    loses = ", but not at the end" * (lens.layers[-1].answer_rank > 1)
    return f"{answer} first leads after layer {lens.leads_from}{loses}"


def column_chart(prediction: Prediction, height: int, screen: Screen) -> Lines:
    """The answer's probability after each layer. It is in colour where the answer leads."""
    room = screen.width
    layers = _some_layers(prediction, room - 6)
    step = max(1, min(5 if screen.slide else 3, (room - 6) // len(layers)))
    top = max(x.answer_probability for x in layers)
    lines = []
    for row in reversed(range(height)):
        line = Text(f"{chance(top) if row == height - 1 else '':>5} ", theme.MUTED)
        for x in layers:
            eighths = max(1, round(x.answer_probability / (top or 1) * height * 8)) - 8 * row
            block = BLOCKS[min(8, max(0, eighths))]
            colour = FOR if x.answer_rank == 1 else theme.MUTED
            # A background leaves no gaps between lines, as a font's full block may.
            is_full = eighths >= 8 and screen.palette is not None
            piece = (" ", filled(colour)) if is_full else (block, Style(color=colour))
            line.append(piece[0] * max(1, step - 1), piece[1]).append(" " * (step > 1))
        lines.append(line)
    if step == 5:  # room for each column's figure, in place of the scale
        figures = (chance(x.answer_probability) * (x.answer_probability >= 0.001) for x in layers)
        above = Text(" " * 6 + "".join(x.center(4).ljust(step) for x in figures))
        lines = [above, Text(" " * 6) + lines[0][6:], *lines[1:]]
    every = -(-3 // step)
    names = (str(x.layer).center(step - 1) for x in layers[::every])
    axis = "".join(name.ljust(step * every) for name in names)
    return [*lines, Text(f"layer {axis}"[:room].rstrip(), theme.MUTED)]


def _some_layers(prediction: Prediction, most: int) -> list[LensLayer]:
    """Evenly spaced up to the last, and always the one at which the answer takes the lead."""
    lens = prediction.lens
    if len(lens.layers) <= most:
        return lens.layers
    last, step = len(lens.layers) - 1, -(-len(lens.layers) // (most - 1))
    return [x for x in lens.layers if (last - x.layer) % step == 0 or x.layer == lens.leads_from]


def _shown_layers(prediction: Prediction, screen: Screen) -> list[LensLayer]:
    return _some_layers(prediction, LAYERS_ON_SLIDE) if screen.slide else prediction.lens.layers


def _by_layer(prediction: Prediction, screen: Screen) -> Lines:
    rows, guesses = [], max(1, min(3, (screen.width - 42) // 13))
    for x in _shown_layers(prediction, screen):
        colour, names = FOR if x.answer_rank == 1 else theme.MUTED, token_names(x.top[:guesses])
        top = [
            Text.assemble(
                (label(names[guess.id], 10), token_style(prediction, guess.id)),
                (f" {chance(guess.probability)}", theme.MUTED),
            )
            for guess in x.top[:guesses]
        ]
        probability = Text(f"{chance(x.answer_probability):>5} ", colour)
        probability += bar(x.answer_probability, 14 if screen.width >= 60 else 5, colour)
        rows.append([Text(str(x.layer)), Text(f"{x.answer_rank:,}", colour), probability, *top])
    header = ["layer", "rank", quoted(prediction.answer), "likeliest", "second", "third"]
    return screen.table(header[: len(rows[0])], rows, right=">>")


def _by_position(prediction: Prediction, screen: Screen) -> Panel:
    lens, prompt = prediction.lens, prediction.case.prompt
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
    for x in _shown_layers(prediction, screen):
        guesses = (x.by_position[i] for i in columns)
        parts = ((cell(guess.name), screen.fill(guess.probability, Scale())) for guess in guesses)
        lines.append(Text.assemble(fitted(Text(f"L{x.layer} ", theme.MUTED), 6, True), *parts))
    is_encoder = prediction.model.config.architecture == "encoder"
    return Panel(
        f"Each layer's guess {'at' if is_encoder else 'after'} each token",
        lines + legend(Scale(), screen, shades=False),
        "The colour is the guess's probability." * (screen.palette is not None),
        f"{count} of {len(prompt.tokens):,} positions fit." * (count < len(prompt.tokens)),
    )
