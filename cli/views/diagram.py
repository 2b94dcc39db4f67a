"""A model's architecture: the residual stream runs down, and each sub-layer branches off it."""

from rich.style import Style
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import amount, plural
from tfm.cli.views.ramps import DARK, filled
from tfm.cli.views.report import Report, Slide, stacked
from tfm.cli.views.screen import Lines, Screen, fitted
from tfm.model.inspection.architecture import Architecture, Part, StackLayout

COLOURS = {  # for a dark page and for a light one
    "embedding": ("#8a4a5e", "#f6c9d4"),
    "norm": ("#4a5163", "#dfe3ea"),
    "attention": ("#a8621f", "#fbd9a8"),
    "feed_forward": ("#23689b", "#bfe0f7"),
    "output": ("#2f7d52", "#c4e8cd"),
}
NAME, BRANCH, COUNT, WIDEST = 19, 7, 12, 78  # in characters; BRANCH is where a branch's boxes start
# What stands left of a branch's first box, of those in between, and of its last. In a parallel
# block, attention's result goes past the feed-forward network's input and is added with its output.
BRANCH_RAILS = ("  ├──→ ", "  │    ", "  +←── ")
FIRST_PARALLEL_RAILS = ("  ├──→ ", "  │    ", "  │ ╭─ ")
LAST_PARALLEL_RAILS = ("  ├─│→ ", "  │ │  ", "  +←┴─ ")
Row = tuple[Text, str, str]  # a drawing, a shape and a count


def report(architecture: Architecture) -> Report:
    def sections(screen: Screen) -> list[Slide]:
        return [_stack(architecture, stack, screen) for stack in architecture.stacks]

    def draw(screen: Screen) -> Lines:
        return stacked(sections(screen), screen) + screen.caption(_letters(architecture))

    return Report(
        f"{architecture.name}. {_letters(architecture)}",
        draw,
        lambda: architecture.data,
        slides=sections,
    )


def _letters(architecture: Architecture) -> str:
    most = f"up to {architecture.config.context:,}"
    if len(architecture.stacks) > 1:
        return f"S and T count the source's and the translation's tokens, {most} each."
    return f"T counts the text's tokens, {most}."


def _stack(architecture: Architecture, stack: StackLayout, screen: Screen) -> Slide:
    config, width = architecture.config, min(screen.width, WIDEST)
    tokens = "S" if stack.name == "encoder" and config.encoder_layers else "T"

    def box(part: Part, left: str = "") -> Row:
        dark, light = COLOURS[part.kind]
        style = filled(dark if screen.palette is DARK else light) if screen.palette else Style()
        name = f" {part.name}".ljust(NAME) if screen.palette else f"[{part.name:<{NAME - 2}}]"
        count = f"{part.parameters:,}" if part.parameters else ""
        return Text.assemble((left, theme.ACCENT), (name, style)), part.shape, count

    def plain(left: str, words: str, right: str = "") -> Row:
        return Text.assemble((left, theme.ACCENT), (words, theme.MUTED)), "", right

    block: list[Row] = []
    for sublayer in stack.block:
        rails = BRANCH_RAILS
        if config.parallel_blocks:
            rails = LAST_PARALLEL_RAILS if sublayer is stack.block[-1] else FIRST_PARALLEL_RAILS
        first, *middle, last = sublayer.parts
        block.append(plain(rails[1], sublayer.name))
        block += [box(first, rails[0]), *(box(x, rails[1]) for x in middle), box(last, rails[2])]
        block += [box(sublayer.norm_after, " ")] if sublayer.norm_after else []
    before = [plain("  ↓", f" token ids, {tokens}", "parameters")]
    before += [box(part, " ") for part in stack.before]
    before.append(plain("  │", f" residual stream, {tokens} × {config.width:,}"))
    after = [*(box(part, " ") for part in stack.after), plain("  ↓", f" {stack.output}")]
    each = f"{stack.block_parameters:,} in each" if width >= 60 else ""
    lines = [
        *(_line(row, " ", width) for row in before),
        _edge("╭", f" {plural(stack.layers, 'block')} ", each and f" {each} ", "╮", width),
        *(_line(row, "│", width) for row in block),
        _edge("╰", "", "", "╯", width),
        *(_line(row, " ", width) for row in after),
    ]
    return Slide(_title(architecture, stack), lines)


def _title(architecture: Architecture, stack: StackLayout) -> str:
    total = f"{amount(architecture.parameters)} parameters"
    if len(architecture.stacks) > 1:
        return f"{architecture.name}: the {stack.name}, {total} in all"
    kind = "an encoder" if stack.name == "encoder" else "a decoder"
    return f"{architecture.name}: {kind}, {total}"


def _line(row: Row, side: str, width: int) -> Text:
    """A narrow screen loses the counts first, and then the ends of the shapes."""
    drawing, shape, count = row
    count_width = COUNT if width >= 70 else 0
    if shape:
        drawing = fitted(drawing, BRANCH + NAME + 1) + shape
    middle = fitted(drawing, width - 3 - count_width)
    right = fitted(Text(count if count_width else "", theme.MUTED), count_width + 1, right=True)
    line = Text.assemble((side, theme.MUTED), middle, right[1:], " ", (side, theme.MUTED))
    line.rstrip()
    return line


def _edge(start: str, left: str, right: str, end: str, width: int) -> Text:
    """The top or bottom of the frame around the block, which the residual stream crosses."""
    rule = "─" * (width - 8 - len(left) - len(right))
    pieces = [(f"{start}──", theme.MUTED), ("│", theme.ACCENT), ("──", theme.MUTED), (left, "bold")]
    return Text.assemble(*pieces, (f"{rule}{right}─{end}", theme.MUTED))
