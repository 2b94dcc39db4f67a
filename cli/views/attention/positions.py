"""A model's position vectors as a heat map and as waves, and why it needs them."""

import math

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Matrix, cells, framed, legend, numbered, pixels
from tfm.cli.views.ramps import Scale
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import BLANK, Lines, Screen
from tfm.model.inspection.attention.positions import OFFSETS, TRIAL_POSITIONS, PositionFacts

MARGIN = 9
DIMENSIONS = 20
SIMILARITY_CELLS = 32
HEIGHTS = " ▁▂▃▄▅▆▇█"
FORMULA = "PE(p, 2i) = sin(p / 10000^(2i/d)), and PE(p, 2i+1) is the cosine of the same angle."
NAMES = {"learned": "learned", "rotary": "RoPE"} | dict.fromkeys(
    ["sinusoidal", "relative", "none"], "sinusoidal"
)
SCHEMES = {
    "learned": "This model adds a learned vector for each position.",
    "sinusoidal": f"This model adds the 2017 paper's waves. {FORMULA}",
    "rotary": "This model adds nothing. RoPE rotates each pair of numbers in a query or key by "
    "the position times that pair's frequency. These are the sines and cosines of the angles.",
    "relative": f"This model adds no vectors, so these are the 2017 paper's. {FORMULA}",
    "none": f"This model has no positions, so these are the 2017 paper's. {FORMULA}",
}


def matrices(facts: PositionFacts) -> list[Matrix]:
    places, dimensions = map(numbered, facts.vectors.shape)
    return [
        Matrix("vectors", facts.vectors, places, dimensions, signed=True),
        Matrix("similarity", facts.similarity, places, places, signed=True),
        *(_bias_matrix(stack, biases) for stack, biases in facts.biases.items()),
    ]


def _bias_matrix(stack: str, biases: np.ndarray) -> Matrix:
    heads, offsets = [f"head {i}" for i in range(len(biases))], [f"{x:+}" for x in OFFSETS]
    return Matrix(f"{stack} bias", np.nan_to_num(biases), heads, offsets, ~np.isnan(biases), True)


def slides(facts: PositionFacts, screen: Screen) -> list[Slide]:
    count = len(facts.vectors)
    room = screen.width - MARGIN
    step = math.ceil(count / room) if facts.scheme == "learned" else 1
    positions = np.arange(0, count, step)[:room]
    dimensions = _dimensions(facts)
    values = facts.vectors[np.ix_(positions, dimensions)].T
    # A learned table has a few huge entries, which would leave all the others one colour.
    scale = Scale.covering(np.quantile(np.abs(values), [0.97]), signed=True)
    header = [_ticks(positions)]
    names = [f"dim {i}" for i in dimensions]
    which = "the liveliest" if facts.scheme == "learned" else "from fast to slow, sines only"
    caption = (
        f"Positions run across{f', one in {step}' if step > 1 else ''}. Shown: {len(dimensions)} "
        f"of {facts.vectors.shape[1]} dimensions, {which}."
    )
    if np.abs(values).max() > scale.top:
        caption += " A few values lie beyond the scale."
    picked = np.unique(np.linspace(0, len(dimensions) // 2, 3).round().astype(int))
    waves = [Text("position ", theme.MUTED) + header[0]]
    for i in picked:
        waves += [BLANK] if screen.slide else []
        waves += _wave(names[i], values[i])
    vectors = (
        framed(header, names[::2], pixels(values, scale, screen, pool=False), MARGIN)
        + legend(scale, screen)
        + screen.caption(caption)
    )
    return [
        *(_learned_biases(stack, biases, screen) for stack, biases in facts.biases.items()),
        *([_three_schemes(facts, screen)] if facts.biases else []),
        Slide("Position vectors", vectors, NAMES[facts.scheme], SCHEMES[facts.scheme]),
        Slide("Single dimensions as waves", waves),
        _similarity(facts, screen),
        _why_waves(facts, screen),
        *([_why_at_all(facts, screen)] if facts.order else []),
    ]


def _learned_biases(stack: str, biases: np.ndarray, screen: Screen) -> Slide:
    """A softmax ignores what all keys share, so each head is drawn against its own mean."""
    centred = biases - np.nanmean(biases, axis=1, keepdims=True)
    scale = Scale.covering(np.nanquantile(np.abs(centred), [0.9]), signed=True)
    width = _offset_width(screen)
    names = _bias_matrix(stack, biases).rows
    lines = framed([_offset_ticks(width)], names, cells(centred, scale, screen, width), MARGIN)
    text = (
        "Each head adds a learned number to a score, by where the key stands: before the query (−) "
        "or after it (+). Each row is shown less its mean."
    )
    title = f"The {stack}'s relative position biases"
    return Slide(title, lines + legend(scale, screen, masked=stack == "decoder"), text=text)


def _three_schemes(facts: PositionFacts, screen: Screen) -> Slide:
    biases, middle = next(iter(facts.biases.values())), OFFSETS.index(0)
    before, after = biases[:, :middle], np.nan_to_num(biases[:, middle + 1 :])
    leaning = np.nanmean(before, axis=1) - after.mean(axis=1)  # the two extremes are drawn
    heads = dict.fromkeys([int(leaning.argmax()), int(leaning.argmin())])
    curves = {"sinusoid": facts.by_offset["sinusoids"], "RoPE": facts.by_offset["rope"]}
    curves |= {f"head {head}": biases[head] for head in heads}
    width = _offset_width(screen)
    lines = [Text(" " * MARGIN) + _offset_ticks(width)]
    for name, values in curves.items():
        spread = max(float(np.nanmax(values) - np.nanmin(values)), 1e-12)
        shares = np.nan_to_num((values - np.nanmin(values)) / spread)
        colour = theme.ACCENT if name.startswith("head") else theme.SECOND
        lines += _columns(name, shares.repeat(width), colour)
    text = (
        "How much each scheme favours a key at each distance, each on its own scale. Sinusoids and "
        "RoPE follow a formula, and treat both directions alike until the weights learn otherwise. "
        "A learned bias can take any shape."
    )
    return Slide("Sinusoids, RoPE and learned biases", lines, text=text)


def _offset_width(screen: Screen) -> int:
    return 2 if MARGIN + 2 * len(OFFSETS) + 1 <= screen.width else 1


def _offset_ticks(width: int) -> Text:
    offsets = OFFSETS if width > 1 else OFFSETS[:-1]  # a narrow screen has no room for the last
    marks = "".join((f"{x:+}" if x else "0").ljust(5 * width) for x in offsets[::5])
    return Text(marks.rstrip(), theme.MUTED)


def _dimensions(facts: PositionFacts) -> np.ndarray:
    if facts.scheme == "learned":
        lively = np.argsort(-facts.vectors[len(facts.vectors) // 8 :].std(axis=0))[:DIMENSIONS]
        frequency = np.abs(np.fft.rfft(facts.vectors[:, lively], axis=0)).argmax(axis=0)
        return lively[np.argsort(-frequency, kind="stable")]
    # Beyond two thirds of the way, the waves are too slow to move within these positions.
    last_pair = (facts.vectors.shape[1] - 1) // 3
    return 2 * np.unique(np.linspace(0, last_pair, DIMENSIONS).round().astype(int))


def _ticks(positions: np.ndarray) -> Text:
    marks = "".join(str(position).ljust(8) for position in positions[:-3:8])
    return Text(marks.rstrip(), theme.MUTED)


def _wave(name: str, values: np.ndarray) -> Lines:
    top = max(float(np.quantile(np.abs(values), 0.97)), 1e-12)
    return _columns(name, ((values / top).clip(-1, 1) + 1) / 2, theme.ACCENT)


def _columns(name: str, shares: np.ndarray, colour: str) -> Lines:
    """Shares from 0 to 1 as a chart two lines tall, with a little room left above it."""
    heights = 1 + np.rint(shares * 12).astype(int)
    halves = ((heights - 8).clip(0, 8), heights.clip(0, 8))
    return [
        Text.assemble(f"{left:>{MARGIN - 1}} ", ("".join(HEIGHTS[h] for h in half), colour))
        for left, half in zip(("", name[: MARGIN - 1]), halves, strict=True)
    ]


def _similarity(facts: PositionFacts, screen: Screen) -> Slide:
    step = math.ceil(len(facts.similarity) / min(SIMILARITY_CELLS, screen.width - MARGIN))
    values = facts.similarity[::step, ::step]
    positions = np.arange(0, len(facts.similarity), step)
    scale = Scale(signed=bool(values.min() < 0))
    names = [str(position) for position in positions[::2]]
    body = pixels(values, scale, screen, pool=False)
    detail = "cosine" + (f", one position in {step}" if step > 1 else "")
    lines = framed([_ticks(positions)], names, body, MARGIN)
    return Slide("How alike two positions are", lines + legend(scale, screen), detail)


def _why_waves(facts: PositionFacts, screen: Screen) -> Slide:
    names = {"nothing": "nothing", "index": "the index", "waves": "sin and cos"}
    rows = [
        [Text(names[name]), *(Text(f" {x:.2f} ", screen.fill(x, Scale())) for x in values)]
        for name, values in facts.likeness.items()
    ]
    text = (
        "How alike 'dog' and 'man' are (cosine) when they stand side by side at a position. A raw "
        "index grows until it drowns the word, and all words look the same. Waves stay between −1 "
        "and 1 wherever they are."
    )
    table = screen.table(["adding", *(f"at {p}" for p in TRIAL_POSITIONS)], rows, right=" >>>>")
    return Slide("Why not just add the position's number?", table, text=text)


def _why_at_all(facts: PositionFacts, screen: Screen) -> Slide:
    names = {"nothing": "neither", "positions": "positions", "mask": "causal mask"}
    rows = [
        [
            Text(names[name]),
            Text(f"{change:.2%}"),
            Text("cannot tell", theme.SECOND) if change < 5e-5 else Text("can tell", theme.GOOD),
        ]
        for name, change in facts.order.items()
    ]
    text = (
        "The model's first attention layer reads 'dog bites man', then 'man bites dog', with "
        "positions, with a mask or with neither. How much does its output for 'dog' change?"
    )
    table = screen.table(["given", "change", ""], rows, right=" >")
    return Slide("Why positions at all?", table, text=text)
