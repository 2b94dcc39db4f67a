"""Attention as heat maps: a few heads with their labels, or a grid of many as thumbnails."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import plural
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
from tfm.cli.views.report import Slide
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import BLANK, Lines, Screen, fitted, label, paragraphs, width_of
from tfm.model.inspection.attention.findings import Finding, describe_heads
from tfm.model.inspection.attention.links import attention_of, informative_query
from tfm.model.inspection.attention.patterns import candidate_heads
from tfm.model.inspection.attention.record import AttentionRecord
from tfm.model.inspection.attention.weights import Maps, Overview, Ranking, WordAttention
from tfm.model.inspection.explanation import leading_heads
from tfm.model.inspection.heads import WHOLE_LAYER, Head

MAX_SINKS_APART = 2  # BERT's [CLS] and [SEP]; any further sinks stay in the map
SINK_COLUMN, GAP, NARROWEST_MAP = 6, 3, 30  # in characters
LONGEST_NAME = len("11.11 induction")
SLIDE_SHAPE = 4.3  # columns to a line, in a drawing that fills a slide
LONGEST_ON_A_SLIDE = 56  # tokens; a longer map is pooled
LEGIBLE, CLOSE_UP = 22, 18  # tokens; past the first a slide's letters fall below 12 points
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


def matrices(result: Overview | Maps | WordAttention | Ranking) -> list[Matrix]:
    record = result.record
    return [
        dataclasses.replace(head_matrix(record, head), name=matrix_name(record, head))
        for head in record.weights
    ]


def first_on_page(result: Overview | Maps | WordAttention | Ranking) -> tuple[str, int]:
    """The head and the word that were asked for, or else the clearest."""
    record, row = result.record, None
    head = next(iter(leading_heads(result) or record.weights))
    if isinstance(result, Ranking):
        head, row = result.best.head, result.best.query[-1]
    elif isinstance(result, WordAttention) and not result.reverse:
        row = result.spans[0][-1]
    elif isinstance(result, WordAttention):  # the other word that looks at this one most
        lookers = attention_of(record.weights[head], result.spans[0], reverse=True)
        lookers[result.spans[0] if record.kind != "cross" else []] = 0
        row = int(lookers.argmax())
    return matrix_name(record, head), informative_query(record, head) if row is None else row


def matrix_name(record: AttentionRecord, head: Head) -> str:
    return str(head) if record.measure == "raw" else f"{record.measure} {head}"


def slides(maps: Maps, screen: Screen) -> list[Slide]:
    parts = []
    if maps.labelled:
        parts += labelled_maps(maps.record.only(maps.labelled), maps.findings, screen, maps.window)
    if maps.window is None:
        parts += close_ups(maps.record, maps.findings, screen).values()
    if maps.best_aligned:
        count = len(candidate_heads(maps.record))
        where = " in the later layers" if count < len(maps.record.weights) else ""
        best = f"best of {plural(count, 'head')}{where}."
        if screen.slide:
            parts[0] = dataclasses.replace(parts[0], detail=f"The {best} Rows are the translation.")
        else:
            why = screen.caption(f"Head {maps.labelled[0]} aligns {best}")
            parts[0] = dataclasses.replace(parts[0], lines=parts[0].lines + why)
    if maps.thumbnails:
        layers = {head.layer for head in maps.thumbnails}
        title = f"All the heads of layer {min(layers)}" if len(layers) == 1 else "All the heads"
        parts.append(Slide(title, draw_grid(maps.record, maps.thumbnails, screen)))
    return parts


def labelled_maps(
    record: AttentionRecord,
    findings: Mapping[Head, Finding],
    screen: Screen,
    window: range | None = None,
) -> list[Slide]:
    """On a terminal one section holds them all. A slide holds as many as fit side by side."""
    heads = list(record.weights)
    if not screen.slide:
        return [Slide("", draw_maps(record, heads, findings, screen, window))]
    length = len(window or record.rows)
    if screen.pool and length > LONGEST_ON_A_SLIDE:
        screen = screen.narrowed(LONGEST_ON_A_SLIDE)  # which pools it
    else:  # a tall map is drawn smaller, and so has more columns to fill
        screen = screen.narrowed(max(screen.width, round(SLIDE_SHAPE * (length + 3))))
    across, deck = maps_across(record, screen, window), []
    for group in (heads[i : i + across] for i in range(0, len(heads), across)):
        lines = draw_maps(record, group, findings, screen, window)
        if len(names := list(map(str, group))) > 1:
            deck.append(Slide(f"Heads {', '.join(names[:-1])} and {names[-1]}", lines))
        elif found := findings.get(group[0]):
            deck.append(Slide(f"{head_name(group[0])} {found.claim}", lines, found.evidence))
        else:
            deck.append(Slide(head_name(group[0]), lines))
    return deck


def close_ups(
    record: AttentionRecord, findings: Mapping[Head, Finding], screen: Screen
) -> dict[Head, Slide]:
    """For a text too long to read on a slide, the part of each map around its finding."""
    length, deck = len(record.rows), {}
    if not screen.slide or length <= LEGIBLE or record.kind == "cross":
        return {}
    for head, found in findings.items():
        cell = found.role.cell if found.role.rows and not found.cell else found.cell
        if cell is None or abs(cell[0] - cell[1]) >= CLOSE_UP:
            continue
        start = min(max(0, (sum(cell) + 2 - CLOSE_UP) // 2), length - CLOSE_UP)
        one, window = record.only([head]), range(start, start + CLOSE_UP)
        (slide,) = labelled_maps(one, describe_heads(one, window), screen, window)
        part = f"close-up of tokens {window[0]} to {window[-1]} of {length}"
        deck[head] = dataclasses.replace(slide, detail=f"{slide.detail}; {part}")
    return deck


def maps_across(record: AttentionRecord, screen: Screen, window: range | None = None) -> int:
    """How many maps can share the width, and still have square cells."""
    keys = len(record.columns if window is None or record.kind == "cross" else window)
    sinks = min(len(record.sinks), MAX_SINKS_APART)
    needed = margin_width(record.queries, screen) + 2 * keys + SINK_COLUMN * sinks + 2
    return max(1, (screen.width + GAP) // (max(needed - 2 * sinks, NARROWEST_MAP) + GAP))


def draw_maps(
    record: AttentionRecord,
    heads: Sequence[Head],
    findings: Mapping[Head, Finding],
    screen: Screen,
    window: range | None = None,
    brief: bool = False,
) -> Lines:
    """These heads on one scale, each under its finding. `brief` leaves out the small print."""
    rows = [i for i in range(len(record.rows)) if window is None or i in window]
    keys = rows if record.kind != "cross" else list(range(len(record.columns)))
    sinks = record.sinks[:MAX_SINKS_APART] if len(keys) > len(record.sinks) else []
    sinks = [sink for sink in sinks if record.allowed[rows, sink].any()]
    keys = [key for key in keys if key not in sinks] or keys
    parts = {head: head_matrix(record, head).part(rows, keys) for head in heads}
    scale = screen.weight_scale(np.array([part.values.max() for part in parts.values()]))
    across = min(len(heads), maps_across(record, screen, window))
    each = screen.narrowed((screen.width + GAP) // across - GAP)
    room = each.narrowed(each.width - SINK_COLUMN * len(sinks))
    titled = len(heads) > 1 or not screen.slide  # else the slide's own title says it
    titles = [_title(head, findings.get(head), each) if titled else [] for head in heads]
    blocks = []
    for title, (head, part) in zip(titles, parts.items(), strict=True):
        drawn = heat_map(part, scale, room, keys, _captioned_cell(findings.get(head), rows, keys))
        body = drawn.lines
        for sink in sinks:
            sunk = record.weights[head][rows, sink]
            body = _with_sink(body, _sink_name(record, sink, sinks), sunk, drawn.rows_in_line)
        padding = [BLANK] * (max(map(len, titles)) - len(title)) if across > 1 else []
        blocks.append(title + padding + body)
    key = legend(scale, screen, masked=record.kind == "decoder", shades=not drawn.has_numbers)
    if brief or screen.slide:
        orange = "Orange: a sink, in %." if sinks and screen.palette else ""
        pooled = _how_pooled(drawn, screen)
        caption = screen.caption("Rows look at columns.", orange, pooled, MEASURES[record.measure])
        return screen.beside(blocks, GAP) + screen.beside([key, caption], 2, spaced=False)
    captions = [_how_to_read(record, drawn.has_numbers or bool(sinks)), MEASURES[record.measure]]
    if sinks:
        names = " and ".join(f"'{label(record.keys[sink])}'" for sink in sinks)
        captions.append(
            f"Attention that rests on {names} (a sink) stands apart, at its true value."
        )
    if sinks and record.measure == "rollout" and max(heads).layer > 1:
        captions.append("Rollout drains into a sink with depth, so --layer 0 or 1 may show more.")
    if window is not None:
        captions.append(f"A window: positions {rows[0]} to {rows[-1]} of {len(record.rows)}.")
    caption = screen.caption(*captions, _how_pooled(drawn, screen))
    return paragraphs(screen.beside(blocks, GAP), key + caption)


def _captioned_cell(
    finding: Finding | None, rows: list[int], keys: list[int]
) -> tuple[int, int] | None:
    if finding is None or finding.cell is None:
        return None
    query, key = finding.cell
    return (rows.index(query), keys.index(key)) if query in rows and key in keys else None


def _title(head: Head, finding: Finding | None, screen: Screen) -> Lines:
    return screen.heading(head_name(head)) if finding is None else headline(finding, screen)


def headline(finding: Finding, screen: Screen) -> Lines:
    name = (head_name(finding.head), f"bold {theme.ACCENT}")
    claim = Text.assemble(name, (f" {visible(finding.claim)}", theme.HEADING))
    return screen.heading(claim, finding.evidence)


def _how_to_read(record: AttentionRecord, has_numbers: bool) -> str:
    unit = "word" if record.merged else "token"
    if record.kind == "cross":
        what = f"Each row is a target {unit}, and shows which source {unit}s were read to write it."
    else:
        what = f"Each row is a {unit}, and shows which {unit}s it looks at."
    return f"{what} A row sums to 1{'; numbers are percentages' if has_numbers else ''}."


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


def _sink_name(record: AttentionRecord, sink: int, sinks: list[int]) -> str:
    """Its token or, if two sinks' tokens would look alike, its position."""
    names = {other: label(record.keys[other], SINK_COLUMN - 1) for other in sinks}
    return names[sink] if len(set(names.values())) == len(sinks) else f"#{sink}"


def _with_sink(body: Lines, name: str, weights: np.ndarray, rows_in_line: int) -> Lines:
    """Add a column of plain numbers, which stays off the scale so that the rest can be seen."""
    pooled = max_pool(weights[:, None], rows_in_line, 1)[:, 0]
    column = [Text(f"{weight * 100:.0f}", theme.SECOND) for weight in pooled]
    column = [Text(name, theme.SECOND), *column]
    column = [BLANK] * (len(body) - len(column)) + column
    width = width_of(body)
    return [
        Text.assemble(fitted(line, width), fitted(number, SINK_COLUMN, right=True))
        for line, number in zip(body, column, strict=True)
    ]


def draw_grid(
    record: AttentionRecord, notes: Mapping[Head, str], screen: Screen, most_lines: int = 16
) -> Lines:
    """Thumbnails of the heads in `notes`, a layer to a row, each at most `most_lines` tall."""
    layers = [list(group) for _, group in itertools.groupby(notes, key=lambda head: head.layer)]
    queries, keys = record.allowed.shape
    across = max(len(layer) for layer in layers)
    if len(layers) == 1:  # with no other layer to line up with, it may wrap and grow
        across = min(across, max(3, screen.width // (2 * keys + 2)))
    if len(layers) == 1 and screen.slide and keys <= 2 * most_lines:  # two rows fill a slide
        across = math.ceil(len(notes) / 2)
        screen = screen.narrowed(across * (max(keys, LONGEST_NAME) + 2))
    gap = 2 if screen.width // across >= 10 else 1
    room = max(5, (screen.width + gap) // across - gap)
    step = max(math.ceil(keys / room), math.ceil(queries / (2 * most_lines)))
    if not screen.pool:
        step, screen = 1, screen.narrowed(max(screen.width, across * (max(keys, 5) + gap)))
    tallest = 2 * most_lines if len(layers) == 1 else most_lines
    large = step == 1 and 2 * keys <= room and queries <= tallest
    longest = max(len(f"{head} {note}") for head, note in notes.items())

    def thumbnail(head: Head) -> Lines:
        values = head_matrix(record, head).shown()
        if large:
            body = cells(values, Scale(), screen, 2)
        else:
            body = pixels(max_pool(values, step, step), Scale(), screen)
        note = f" {notes[head]}" if longest <= room else ""
        title = Text.assemble((str(head), theme.HEADING), (note, theme.MUTED))
        return [fitted(title, max(title.cell_len, min(room, longest))), *body]

    rows = [screen.beside(map(thumbnail, layer), gap, spaced=False) for layer in layers]
    down = step if screen.palette or large else 2 * step
    text = "Rows look at columns."
    if down > 1:
        text += f" Max-pooled: a cell is the largest of {down} × {step} weights."
    key = legend(Scale(), screen, masked=record.kind == "decoder")
    captions = screen.caption(text, MEASURES[record.measure])
    maps = paragraphs(*rows) if large else [line for row in rows for line in row]
    return paragraphs(maps, screen.beside([key, captions], gap=2, spaced=False))
