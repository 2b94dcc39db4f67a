"""The keyboard-driven explorer. It draws the same views as the command, from recorded numbers."""

from collections.abc import Sequence
from typing import Any, ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Static

from tfm.cli.explain import reports
from tfm.cli.explain.cursor import Cursor
from tfm.cli.explain.settings import VIEWS, Focus
from tfm.cli.views import paste, theme
from tfm.cli.views.ramps import DARK, Palette
from tfm.cli.views.screen import MIN_WIDTH, Lines, Screen, paragraphs
from tfm.tokenizer.common.errors import TfmError

# Keys, and the method of the cursor that they call, with its arguments.
MOVES: Sequence[tuple[str, str, tuple[Any, ...]]] = [
    ("left", "move_sideways", (-1,)),
    ("right", "move_sideways", (1,)),
    ("up", "move_layer", (-1,)),
    ("down", "move_layer", (1,)),
    ("left_square_bracket,comma", "move_head", (-1,)),
    ("right_square_bracket,full_stop", "move_head", (1,)),
    ("tab", "next_view", (1,)),
    ("shift+tab", "next_view", (-1,)),
    *((str(number), "open", (view,)) for number, view in enumerate(VIEWS, 1)),
    ("enter", "open", ("map",)),
    ("b", "best_head", ()),
    ("m", "next_measure", ()),
    ("k", "next_kind", ()),
    ("r", "toggle", ("reverse",)),
    ("w", "toggle", ("words",)),
    ("s", "toggle", ("simple",)),
]
HELP = {
    "← →": "word (or head, if there is no word)",
    "↑ ↓": "layer",
    "[ ]": "head (also , and .)",
    "1-7 tab": "view",
    "enter": "this head's map",
    "b": "best head for this word",
    "r": "reverse: who looks at it",
    "w": "merge tokens into words",
    "m": "raw, norm or rollout",
    "k": "cross, encoder or decoder",
    "s": "simple or full lesson",
    "pgup pgdn": "scroll (also space)",
    "?": "this help",
    "q": "leave, and print the command",
}


class Explorer(App[Focus]):
    """Returns the focus that was showing when the user left."""

    ENABLE_COMMAND_PALETTE = False
    CSS = """
    #tabs { dock: top; height: 1; }
    #status { dock: bottom; height: 1; }
    #page { margin-top: 1; scrollbar-size-vertical: 1; scrollbar-gutter: stable; }
    Static { text-wrap: nowrap; text-overflow: ellipsis; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(move[0], f"move({i})", priority=True) for i, move in enumerate(MOVES)),
        Binding("pagedown,space", "scroll(1)", priority=True),
        Binding("pageup", "scroll(-1)", priority=True),
        Binding("question_mark,h", "help", priority=True),
        Binding("escape", "back", priority=True),
        Binding("q,ctrl+c,ctrl+q", "leave", priority=True),
    ]

    def __init__(self, cursor: Cursor, palette: Palette | None) -> None:
        super().__init__()
        self.cursor, self.palette, self.helping = cursor, palette, False
        self.lines: Lines = []

    def compose(self) -> ComposeResult:
        yield Static(id="tabs")
        yield VerticalScroll(Static(id="view"), id="page")
        yield Static(id="status")

    def on_mount(self) -> None:
        palette = self.palette or DARK
        self.theme = "textual-dark" if palette is DARK else "textual-light"
        self.screen.styles.background, self.screen.styles.color = palette.page, palette.ink
        self.redraw()

    def on_resize(self) -> None:
        self.call_after_refresh(self.redraw)

    def action_move(self, index: int) -> None:
        _, move, arguments = MOVES[index]
        before = self.cursor.view
        getattr(self.cursor, move)(*arguments)
        self.helping = False
        self.redraw()
        if self.cursor.view != before:
            self.query_one(VerticalScroll).scroll_home(animate=False)

    def action_scroll(self, pages: int) -> None:
        page = self.query_one(VerticalScroll)
        page.scroll_relative(y=pages * (page.size.height - 2), animate=False)

    def action_help(self) -> None:
        self.helping = not self.helping
        self.redraw()

    async def action_back(self) -> None:
        if self.helping:
            self.action_help()
        else:
            self.action_leave()

    def action_leave(self) -> None:
        self.exit(self.cursor.focus())

    def redraw(self) -> None:
        screen = Screen(max(MIN_WIDTH - 1, self.size.width - 1), self.palette, self.size.height)
        focus = self.cursor.focus()
        try:
            self.lines = (
                _help(screen)
                if self.helping
                else reports.build(self.cursor.study, focus).draw(screen)
            )
        except TfmError as error:
            self.lines = screen.prose(str(error), theme.ERROR)
        self.query_one("#view", Static).update(Text("\n").join(self.lines))
        self.query_one("#tabs", Static).update(self._tabs(screen.width))
        flags = " ".join(map(paste.quote, focus.arguments()))
        hint = "←→↑↓[] move  ? help  q leave  " if screen.width >= 70 else "? help  "
        status = Text.assemble((hint, theme.MUTED), (flags, theme.ACCENT))
        self.query_one("#status", Static).update(status)

    def _tabs(self, width: int) -> Text:
        tabs = Text()
        for number, view in enumerate(VIEWS, 1):
            here = view == self.cursor.view
            name = f" {number} {view} " if here or width >= 76 else f" {number} "
            tabs.append(name, f"bold reverse {theme.ACCENT}" if here else theme.MUTED)
        return tabs


def _help(screen: Screen) -> Lines:
    rows = [[Text(keys, f"bold {theme.ACCENT}"), Text(what)] for keys, what in HELP.items()]
    return paragraphs(screen.heading("Keys"), screen.table([], rows, right=">"))
