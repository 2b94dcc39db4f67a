"""One screen for a whole model: what each head does on this text, and which to look at first."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.style import Style
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.attention_map import MEASURES, draw_grid
from tfm.cli.views.ramps import DARK, filled
from tfm.cli.views.screen import Lines, Screen, bar, label, paragraphs
from tfm.model.inspection.heads import Head
from tfm.model.inspection.links import Link
from tfm.model.inspection.patterns import Role
from tfm.model.inspection.record import AttentionRecord

MAX_THUMBNAILS = 24
MAX_SHALLOW = 8  # a deeper model's grid is picture enough
OTHER_LINES = 13  # what the title, the links and the next command take of the screen


class Look(NamedTuple):
    word: str
    letter: str
    meaning: str
    dark: str
    light: str


LOOKS = {
    "previous": Look("prev", "p", "the token before", "#4aa8e8", "#8ccaf5"),
    "next": Look("next", "n", "the token after", "#45c4b8", "#8fe0d6"),
    "self": Look("self", "s", "itself", "#7d6bc4", "#c5b8f2"),
    "duplicate": Look("dup", "d", "a copy of itself", "#6cc070", "#a5dfa0"),
    "induction": Look("ind", "i", "what followed a copy", "#f5c242", "#f9d56e"),
    "alignment": Look("algn", "a", "one source token each", "#f5c242", "#f9d56e"),
    "mixed": Look("mix", "m", "a few tokens", "#5d4560", "#f5e4ea"),
    "broad": Look("wide", "w", "many tokens", "#364360", "#d5ddea"),
    "sink": Look("·", "·", "the sink", "#222a3f", "#eef2f6"),
}


def draw_overview(
    record: AttentionRecord,
    roles: Mapping[Head, Role],
    links: Sequence[Link],
    screen: Screen,
    marked: Head | None = None,
) -> Lines:
    room = max(25, min(screen.height, 50)) - OTHER_LINES
    unpooled = 1 + math.ceil(len(record.rows) / 2)  # the lines of a thumbnail, with its title
    short = screen.width // record.heads < 18
    names = {name: look.word if short else name for name, look in LOOKS.items()} | {"sink": "sink"}
    notes = {head: names[role.name] + "←" * (head == marked) for head, role in roles.items()}
    if len(roles) <= MAX_THUMBNAILS and room // record.layers >= min(unpooled, 8):
        # A small model on a tall screen: the maps themselves are the grid.
        grid = draw_grid(record, notes, screen, room // record.layers - 1) + screen.flow(
            Text(meaning if name == "sink" else f"{names[name]}: {meaning}", theme.MUTED)
            for name, meaning in _present(record, roles).items()
        )
        return paragraphs(grid, _links(record, roles, links, screen))
    grid = _role_grid(record, roles, screen, marked)
    spare = room + 1 - len(grid) if record.layers <= MAX_SHALLOW else 0
    best = {link.head: notes[link.head] for link in links}
    maps = draw_grid(record, best, screen, spare - 1, by_layer=False) if best and spare > 5 else []
    if not maps and record.measure != "raw":
        grid += screen.caption(MEASURES[record.measure])
    return paragraphs(grid, _links(record, roles, links, screen), maps)


def _role_grid(
    record: AttentionRecord, roles: Mapping[Head, Role], screen: Screen, marked: Head | None
) -> Lines:
    """Layers run down, unless there are too many for one screen."""
    layers = sorted({head.layer for head in roles})
    heads = sorted({head.head for head in roles})
    turned = len(layers) > max(16, len(heads))
    down, across = (heads, layers) if turned else (layers, heads)
    width = max(2, min(6, (screen.width - 9) // len(across)))
    names = ("head", "layer") if turned else ("layer", "head")

    def cell(row: int, column: int) -> Text:
        head = Head(column, row) if turned else Head(row, column)
        if head not in roles:
            return Text(" " * width)
        look = LOOKS[roles[head].name]
        text = look.word if width >= 5 else look.letter
        style = _style(look, screen) + Style(reverse=head == marked or None)
        return Text.assemble((text.center(width), style))

    lines, per_line = [], (screen.width - 9) // width
    for start in range(0, len(across), per_line):
        part = across[start : start + per_line]
        numbers = "".join((str(n) if width > 2 or n % 2 == 0 else "").center(width) for n in part)
        lines.append(Text(f"{names[1]:>8} {numbers}".rstrip(), theme.MUTED))
        for row in down:
            name = f"{names[0]} {row}" if row == down[0] else str(row)
            cells = (cell(row, column) for column in part)
            lines.append(Text.assemble((f"{name:>8} ", theme.MUTED), *cells))
    return lines + _key(record, roles, screen, words=width >= 5)


def _key(record: AttentionRecord, roles: Mapping[Head, Role], screen: Screen, words: bool) -> Lines:
    items = []
    for name, meaning in _present(record, roles).items():
        look = LOOKS[name]
        sign = look.word if words else look.letter
        swatch = (f" {sign} ", _style(look, screen)) if screen.palette else f"{sign} ="
        items.append(Text.assemble(swatch, (f" {meaning}", theme.MUTED)))
    return screen.flow(items)


def _present(record: AttentionRecord, roles: Mapping[Head, Role]) -> dict[str, str]:
    """What the roles that occur mean, and how much the main sink takes."""
    names = {role.name for role in roles.values()}
    meanings = {name: look.meaning for name, look in LOOKS.items() if name in names}
    shares = {
        sink: sum(record.share(head, [sink]) for head in record.weights) / len(record.weights)
        for sink in record.sinks
    }
    if shares:
        main = max(shares, key=lambda sink: shares[sink])
        meanings["sink"] = f"sink: '{label(record.keys[main])}' takes {shares[main]:.0%} of all"
    return meanings


def _style(look: Look, screen: Screen) -> Style:
    if screen.palette is None:
        return Style.null()
    return filled(look.dark if screen.palette is DARK else look.light)


def _links(
    record: AttentionRecord, roles: Mapping[Head, Role], links: Sequence[Link], screen: Screen
) -> Lines:
    rows = []
    for link in links:
        row = [
            Text(str(link.head), f"bold {theme.ACCENT}"),
            Text(label(record.rows.title(link.query))),
            Text("→", theme.MUTED),
            Text(label(record.columns.title(link.key)), "bold"),
            Text(f"{link.weight:.2f}"),
        ]
        remark = Text(_remark(record, link, roles[link.head]), theme.MUTED)
        rows.append([*row, bar(link.weight, 12), remark] if screen.width >= 72 else row)
    if not rows:
        return screen.caption("No head links two words more than chance would. Try a longer text.")
    title = screen.heading("Heads worth a look", "and the clearest link of each")
    return title + screen.table([], rows, right=">>")


def _remark(record: AttentionRecord, link: Link, role: Role) -> str:
    if record.kind == "cross":
        return LOOKS[role.name].meaning if role.name == "alignment" else ""
    distance = link.key[0] - link.query[0]
    copy = record.rows.ids[link.query[0]]
    fits = {
        "previous": distance == -1,
        "next": distance == 1,
        "duplicate": record.rows.ids[link.key[0]] == copy,
        "induction": link.key[0] > 0 and record.rows.ids[link.key[0] - 1] == copy,
    }
    if fits.get(role.name):
        return LOOKS[role.name].meaning
    return f"{abs(distance)} tokens {'back' if distance < 0 else 'ahead'}"
