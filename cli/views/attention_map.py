"""Attention as heat maps: a few heads with their labels, or a grid of many as thumbnails."""

import itertools
import math
from collections.abc import Mapping

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import (
    HeatMap,
    Matrix,
    cells,
    heat_map,
    legend,
    margin_width,
    max_pool,
    pixels,
)
from tfm.cli.views.ramps import Scale
from tfm.cli.views.screen import BLANK, Lines, Screen, fitted, label, paragraphs, width_of
from tfm.model.inspection.heads import WHOLE_LAYER, Head
from tfm.model.inspection.record import AttentionRecord

MAX_SINKS_APART = 2
SINK_COLUMN = 6
MEASURES = {
    "raw": "",
    "norm": "Norm-weighted: each weight times the length of what that token passes on, with "
    "each row rescaled to sum to 1.",
    "rollout": "Rollout: the mean of each layer's heads, followed back to the input.",
}


def head_matrix(record: AttentionRecord, head: Head) -> Matrix:
    allowed = record.allowed if record.kind == "decoder" else None
    return Matrix(str(head), record.weights[head], record.queries, record.keys, allowed)


def head_name(head: Head) -> str:
    return f"Up to layer {head}" if head.head == WHOLE_LAYER else f"Head {head}"


def draw_maps(
    record: AttentionRecord, notes: Mapping[Head, str], screen: Screen, window: range | None = None
) -> Lines:
    """The heads in `notes`, each under its note, on one scale."""
    rows = [i for i in range(len(record.rows)) if window is None or i in window]
    keys = rows if record.kind != "cross" else list(range(len(record.columns)))
    sinks = record.sinks[:MAX_SINKS_APART] if len(keys) > len(record.sinks) else []
    keys = [key for key in keys if key not in sinks] or keys
    matrices = {head: head_matrix(record, head).part(rows, keys) for head in notes}
    scale = screen.weight_scale(np.array([m.values.max() for m in matrices.values()]))
    # Two maps share the width if each can still have square cells.
    needed = margin_width(record.queries, screen) + 2 * len(keys) + SINK_COLUMN * len(sinks)
    across = max(1, min(len(notes), (screen.width + 3) // (max(needed, 30) + 3)))
    each = screen.narrowed((screen.width + 3) // across - 3)
    room, blocks = each.narrowed(each.width - SINK_COLUMN * len(sinks)), []
    for head, matrix in matrices.items():
        drawn = heat_map(matrix, scale, room, keys)
        body = drawn.lines
        for sink in sinks:
            sunk = record.weights[head][rows, sink]
            body = _with_sink(body, record.keys[sink], sunk, drawn.rows_in_line)
        blocks.append(each.heading(head_name(head), notes[head]) + body)
    captions = [_how_to_read(record, drawn.has_numbers or bool(sinks)), MEASURES[record.measure]]
    if sinks:
        names = " and ".join(f"'{label(record.keys[sink])}'" for sink in sinks)
        captions.append(
            f"Attention that rests on {names} (a sink) stands apart, at its true value."
        )
    if sinks and record.measure == "rollout" and max(notes).layer > 1:
        captions.append("Rollout drains into a sink with depth, so --layer 0 or 1 may show more.")
    if window is not None:
        captions.append(f"A window: positions {rows[0]} to {rows[-1]} of {len(record.rows)}.")
    captions.append(_how_pooled(drawn, screen))
    key = legend(scale, screen, masked=record.kind == "decoder", shades=not drawn.has_numbers)
    return paragraphs(screen.beside(blocks), key + screen.caption(" ".join(filter(None, captions))))


def _how_to_read(record: AttentionRecord, has_numbers: bool) -> str:
    unit = "word" if record.merged else "token"
    if record.kind == "cross":
        what = f"Each row is a target {unit}, and shows which source {unit}s were read to write it."
    else:
        what = f"Each row is a {unit}, and shows which {unit}s it looks at."
    return f"{what} A row sums to 1{'; numbers are percentages' * has_numbers}."


def _how_pooled(drawn: HeatMap, screen: Screen) -> str:
    if drawn.columns_in_cell == 1:
        return ""
    text = f"Max-pooled: a cell is the largest weight among {drawn.columns_in_cell} keys"
    if drawn.rows_in_line == 1:
        return f"{text}. An .svg or .html from -o shows them all."
    queries = drawn.rows_in_line // 2 if screen.palette else drawn.rows_in_line  # half-line cells
    return (
        f"{text} and {queries} queries, and a line is named after the first of its "
        f"{drawn.rows_in_line}. --window 0:20 shows a part in full."
    )


def _with_sink(body: Lines, name: str, weights: np.ndarray, rows_in_line: int) -> Lines:
    """Add a column of plain numbers, which stays off the scale so that the rest can be seen."""
    pooled = max_pool(weights[:, None], rows_in_line, 1)[:, 0]
    column = [Text(f"{weight * 100:.0f}", theme.SECOND) for weight in pooled]
    column = [Text(label(name, SINK_COLUMN - 1), theme.SECOND), *column]
    column = [BLANK] * (len(body) - len(column)) + column
    width = width_of(body)
    return [
        Text.assemble(fitted(line, width), fitted(number, SINK_COLUMN, right=True))
        for line, number in zip(body, column, strict=True)
    ]


def draw_grid(
    record: AttentionRecord,
    notes: Mapping[Head, str],
    screen: Screen,
    most_lines: int = 16,
    by_layer: bool = True,
) -> Lines:
    """Thumbnails of the heads in `notes`, a layer to a row, each at most `most_lines` tall."""
    layers = [list(group) for _, group in itertools.groupby(notes, key=lambda head: head.layer)]
    if not by_layer:
        layers = [list(notes)]
    queries, keys = record.allowed.shape
    across = max(len(layer) for layer in layers)
    if by_layer and len(layers) == 1:  # with no other layer to line up with, it may wrap
        across = min(across, max(3, screen.width // (keys + 2)))
    gap = 2 if screen.width // across >= 10 else 1
    room = max(5, (screen.width + gap) // across - gap)
    step = max(math.ceil(keys / room), math.ceil(queries / (2 * most_lines)))
    if not screen.pool:
        step, screen = 1, screen.narrowed(max(screen.width, across * (max(keys, 5) + gap)))
    large = step == 1 and 2 * keys <= room and queries <= most_lines
    longest = max(len(f"{head} {note}") for head, note in notes.items())

    def thumbnail(head: Head) -> Lines:
        values = head_matrix(record, head).shown()
        if large:
            body = cells(values, Scale(), screen, 2)
        else:
            body = pixels(max_pool(values, step, step), Scale(), screen)
        note = f" {notes[head]}" * (longest <= room)
        title = Text.assemble((str(head), theme.HEADING), (note, theme.MUTED))
        return [fitted(title, max(title.cell_len, min(room, longest))), *body]

    rows = [screen.beside(map(thumbnail, layer), gap, spaced=False) for layer in layers]
    down = step if screen.palette or large else 2 * step
    text = "Rows look at columns."
    if down > 1:
        text += f" Max-pooled: a cell is the largest of {down} × {step} weights."
    key = legend(Scale(), screen, masked=record.kind == "decoder")
    captions = screen.caption(f"{text} {MEASURES[record.measure]}".strip())
    maps = paragraphs(*rows) if large else [line for row in rows for line in row]
    return paragraphs(maps, screen.beside([key, captions], gap=2, spaced=False))
