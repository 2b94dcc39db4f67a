"""One screen for a whole model: the few heads that show something, and then what all of them do."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from rich.style import Style
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.attention import maps
from tfm.cli.views.attention.maps import (
    MEASURES,
    close_ups,
    draw_grid,
    draw_maps,
    headline,
    labelled_maps,
    maps_across,
)
from tfm.cli.views.facts import plural
from tfm.cli.views.headings import SHOWN, spelled
from tfm.cli.views.ramps import DARK, Scale, filled
from tfm.cli.views.report import Report, Slide
from tfm.cli.views.screen import BLANK, Lines, Screen, label, paragraphs, width_of
from tfm.cli.views.shading import shaded_text
from tfm.model.inspection.attention.findings import TARGETS, Finding, describe_heads
from tfm.model.inspection.attention.links import attention_of
from tfm.model.inspection.attention.patterns import Role, statistics
from tfm.model.inspection.attention.record import AttentionRecord
from tfm.model.inspection.attention.weights import (
    LEADING_HEADS,
    Maps,
    Overview,
    captions,
    overview_of,
)
from tfm.model.inspection.heads import Head

OTHER_LINES = 8  # what the title, the next command and the prompt take of a terminal
SHORTEST, TALLEST = 24, 60  # terminals that the overview fits itself to
MAX_THUMBNAILS, SMALLEST_THUMBNAIL = 24, 5  # heads; lines
GRID_MARGIN, NARROWEST_KEY = len("layer 0 "), 56
WORDS_AROUND = 8  # of a long text, on each side of a link's two ends


class RoleCell(NamedTuple):
    """How a role is drawn in the grid: its text, and its colour on a dark and a light page."""

    word: str
    letter: str
    dark: str
    light: str


ROLE_CELLS = {
    "previous": RoleCell("prev", "p", "#4aa8e8", "#8ccaf5"),
    "next": RoleCell("next", "n", "#45c4b8", "#8fe0d6"),
    "self": RoleCell("self", "s", "#7d6bc4", "#c5b8f2"),
    "duplicate": RoleCell("dup", "d", "#6cc070", "#a5dfa0"),
    "induction": RoleCell("ind", "i", "#f5c242", "#f9d56e"),
    "alignment": RoleCell("algn", "a", "#f5c242", "#f9d56e"),
    "vertical": RoleCell("one", "o", "#b8606e", "#f3b3bd"),
    "mixed": RoleCell("mix", "m", "#5d4560", "#f5e4ea"),
    "broad": RoleCell("wide", "w", "#364360", "#d5ddea"),
    "sink": RoleCell("·", "·", "#222a3f", "#eef2f6"),
}


def slides(overview: Overview, screen: Screen) -> list[Slide]:
    """The grid of roles is left out where the screen is too short, unless it was asked for."""
    record, findings = overview.record, overview.findings
    grid = _role_grid(record, overview.roles, screen, overview.marked)
    everyone = Slide("What every head looks at", grid + _measure(record, screen), "on this text")
    room = min(max(screen.height, SHORTEST), TALLEST) - OTHER_LINES
    if not findings:
        return _without_findings(overview, everyone, screen, room)
    leading = record.only(finding.head for finding in findings)
    if screen.slide:
        lines = _in_sentences(record, findings, screen)
        first = Slide(_count(overview), lines, _how_to_read(record, screen))
        described = captions(leading, findings)
        near = close_ups(leading, described, screen)
        return [first, *(near.values() or labelled_maps(leading, described, screen)), everyone]
    lead = _lead(leading, findings, screen, room - 2)
    if thumbnails := _thumbnails(overview, screen, room - len(lead)):
        return [Slide("", lead), dataclasses.replace(everyone, lines=thumbnails)]
    if overview.in_full or screen.picture or len(lead) + len(everyone.lines) + 2 <= room:
        return [Slide("", lead), everyone]
    return [Slide("", lead), Slide("", _census(overview, screen) + _measure(record, screen))]


def record_report(record: AttentionRecord) -> Report:
    """Bare weights from the API: a few heads as maps, or the overview of many."""

    def drawn(screen: Screen) -> list[Slide]:
        if len(record.weights) > LEADING_HEADS:
            return slides(overview_of(record), screen)
        return maps.slides(Maps(record, list(record.weights), describe_heads(record)), screen)

    weights = {str(head): matrix for head, matrix in record.weights.items()}
    return Report.of_slides(
        spelled(record.columns)[:SHOWN],
        drawn,
        lambda: {"queries": record.queries, "keys": record.keys, "heads": weights},
        matrices=lambda: maps.matrices(Maps(record, [], {})),
    )


def _without_findings(
    overview: Overview, everyone: Slide, screen: Screen, room: int
) -> list[Slide]:
    """A barely trained model still gets a labelled map, if one fits: its most focused head's."""
    record, none = overview.record, "No head shows a clear pattern or link here."
    entropy = statistics(record)["entropy"]
    one = record.only([min(entropy, key=lambda head: entropy[head])])
    lines = draw_maps(one, list(one.weights), describe_heads(one), screen, brief=True)
    needed = len(lines) if screen.slide else len(lines) + len(everyone.lines) + 3
    if len(record.rows) < room and needed <= room:
        return [Slide(none, lines, "This is the most focused."), everyone]
    lines = _thumbnails(overview, screen, room) or everyone.lines
    advice = screen.caption(f"{none} Try another text.")
    return [dataclasses.replace(everyone, lines=lines + advice)]


def _count(overview: Overview) -> str:
    return f"{plural(len(overview.findings), 'head')} worth a look, of {len(overview.roles)}"


def _lead(record: AttentionRecord, findings: Sequence[Finding], screen: Screen, room: int) -> Lines:
    """Labelled maps of the first heads, if two fit side by side; and the others in a sentence."""
    across = min(maps_across(record, screen), len(findings))
    if len(record.rows) < room and (across > 1 or len(findings) == 1):
        mapped = record.only(finding.head for finding in findings[:across])
        lines = draw_maps(
            mapped, list(mapped.weights), captions(record, findings[:across]), screen, brief=True
        )
        if len(lines) <= room + 1:
            for count in range(len(findings), across, -1):
                rest = _in_sentences(record, findings[across:count], screen)
                rest += screen.caption(_how_to_read(record, screen))
                if len(more := paragraphs(lines, rest)) <= room:
                    return more
            return lines
    return _in_sentences(record, findings, screen) + screen.caption(_how_to_read(record, screen))


def _how_to_read(record: AttentionRecord, screen: Screen) -> str:
    marked = "the shaded ones" if screen.palette else "those with a weight"
    if record.kind == "cross":
        return f"To write each word, the decoder reads {marked}."
    return f"The {'underlined word' if screen.palette else '*word*'} looks at {marked}."


def _in_sentences(record: AttentionRecord, findings: Sequence[Finding], screen: Screen) -> Lines:
    return paragraphs(*(_in_sentence(record, finding, screen) for finding in findings))


def _in_sentence(record: AttentionRecord, finding: Finding, screen: Screen) -> Lines:
    """A head's finding, over the text shaded by what one of its queries looks at."""
    link, keys = finding.link, record.columns
    assert link is not None
    weights = attention_of(record.weights[finding.head], link.query)
    weights = np.where(record.allowed[link.query[-1]], weights, np.nan)
    crosses = record.kind == "cross"
    ends = [keys.word_at(span[0]) for span in (link.key, link.key if crosses else link.query)]

    def shaded(words: list[list[int]]) -> Lines:
        chosen = [] if crosses else link.query
        return shaded_text(keys, weights, Scale(), screen, chosen=chosen, words=words)

    # The whole text if it fits on a line, or else the most that does around the link.
    for around in (len(keys.words), *range(WORDS_AROUND, -1, -1)):
        near = [w for i, w in enumerate(keys.words) if min(abs(i - end) for end in ends) <= around]
        if len(lines := shaded(near)) == 1:
            break
    query = screen.caption(f"  writing {label(record.rows.title(link.query))}:") if crosses else []
    return headline(finding, screen) + query + lines


def _thumbnails(overview: Overview, screen: Screen, room: int) -> Lines:
    """A small model's heads as maps, if there is room to make out their patterns."""
    record = overview.record
    each = (room - 4) // record.layers - 1  # less the legend, and the name over each map
    unpooled = math.ceil(len(record.rows) / 2)
    if len(overview.roles) > MAX_THUMBNAILS or each < min(unpooled, SMALLEST_THUMBNAIL):
        return []
    roles = overview.roles.items()
    notes = {
        head: f"{role.name}←" if head == overview.marked else role.name for head, role in roles
    }
    return draw_grid(record, notes, screen, each)


def _census(overview: Overview, screen: Screen) -> Lines:
    counts = Counter(role.name for role in overview.roles.values()).most_common()
    meanings = _meanings(overview.record, overview.roles)
    (name, count), *others = counts[:3]
    parts = [f"{count} look at {TARGETS[name]}", *(f"{n} at {TARGETS[x]}" for x, n in others)]
    sink = f" The {meanings['sink'].replace(':', '', 1)}." if overview.record.sinks else ""
    return screen.caption(
        f"Of {plural(len(overview.roles), 'head')}, {', '.join(parts)}.{sink} "
        "--view overview shows every head's role."
    )


def _measure(record: AttentionRecord, screen: Screen) -> Lines:
    return screen.caption(MEASURES[record.measure]) if record.measure != "raw" else []


def _role_grid(
    record: AttentionRecord, roles: Mapping[Head, Role], screen: Screen, marked: Head | None
) -> Lines:
    """Layers run down, unless there are too many for one screen."""
    layers = sorted({head.layer for head in roles})
    heads = sorted({head.head for head in roles})
    turned = len(layers) > max(16, len(heads))
    down, across = (heads, layers) if turned else (layers, heads)
    width = max(2, min(6, (screen.width - GRID_MARGIN) // len(across)))
    names = ("head", "layer") if turned else ("layer", "head")

    def cell(row: int, column: int) -> Text:
        head = Head(column, row) if turned else Head(row, column)
        if head not in roles:
            return Text(" " * width)
        drawn = ROLE_CELLS[roles[head].name]
        text = drawn.word if width >= 5 else drawn.letter
        style = _style(drawn, screen) + Style(reverse=head == marked or None)
        return Text.assemble((text.center(width), style))

    lines, per_line = [], (screen.width - GRID_MARGIN) // width
    for start in range(0, len(across), per_line):
        part = across[start : start + per_line]
        numbers = "".join((str(n) if width > 2 or n % 2 == 0 else "").center(width) for n in part)
        lines.append(Text(f"{names[1]:>{GRID_MARGIN - 1}} {numbers}".rstrip(), theme.MUTED))
        for row in down:
            name = f"{names[0]} {row}" if row == down[0] else str(row)
            cells = (cell(row, column) for column in part)
            lines.append(Text.assemble((f"{name:>{GRID_MARGIN - 1}} ", theme.MUTED), *cells))
    if screen.slide:  # a key that is wider than the grid would make the whole drawing smaller
        lines, screen = [*lines, BLANK], screen.narrowed(max(width_of(lines), NARROWEST_KEY))
    return lines + _key(record, roles, screen, words=width >= 5)


def _key(record: AttentionRecord, roles: Mapping[Head, Role], screen: Screen, words: bool) -> Lines:
    items = []
    for name, meaning in _meanings(record, roles).items():
        drawn = ROLE_CELLS[name]
        sign = drawn.word if words else drawn.letter
        swatch = (f" {sign} ", _style(drawn, screen)) if screen.palette else f"{sign} ="
        items.append(Text.assemble(swatch, (f" {meaning}", theme.MUTED)))
    return screen.flow(items)


def _meanings(record: AttentionRecord, roles: Mapping[Head, Role]) -> dict[str, str]:
    """What the roles that occur mean, and how much the main sink takes."""
    names = {role.name for role in roles.values()}
    meanings = {name: target for name, target in TARGETS.items() if name in names}
    shares = {
        sink: sum(record.share(head, [sink]) for head in record.weights) / len(record.weights)
        for sink in record.sinks
    }
    if shares:
        main = max(shares, key=lambda sink: shares[sink])
        meanings["sink"] = f"sink: '{label(record.keys[main])}' takes {shares[main]:.0%} of all"
    return meanings


def _style(drawn: RoleCell, screen: Screen) -> Style:
    if screen.palette is None:
        return Style.null()
    return filled(drawn.dark if screen.palette is DARK else drawn.light)
