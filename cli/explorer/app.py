"""The full-screen app. It draws whatever view its cursor points at, and hands keys to it."""

import sys
from typing import Any, ClassVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Static

from tfm.cli.console import console
from tfm.cli.explorer.cursor import Cursor, cursor_at
from tfm.cli.output.flags import Theme
from tfm.cli.output.show import terminal_palette
from tfm.cli.views import paste, theme
from tfm.cli.views.explanation import report
from tfm.cli.views.ramps import DARK, Palette
from tfm.cli.views.screen import MIN_WIDTH, Lines, Screen, paragraphs
from tfm.model.inspection.explanation import Explanation
from tfm.tokenizer.common.errors import TfmError


def explore(start: Explanation[Any], colours: Theme = "auto") -> Cursor:
    """Return when the user leaves, with the cursor on the last view that could be drawn."""
    explorer = Explorer(cursor_at(start), terminal_palette(console(), colours))
    explorer.run()
    if explorer.return_code:  # textual has printed the traceback
        sys.exit(explorer.return_code)
    explorer.cursor.view = explorer.working_view
    return explorer.cursor


class Explorer(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    #tabs { dock: top; height: 1; }
    #status { dock: bottom; height: 1; }
    #page { margin-top: 1; scrollbar-size-vertical: 1; scrollbar-gutter: stable; }
    Static { text-wrap: nowrap; text-overflow: ellipsis; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(n), f"open({n - 1})", priority=True) for n in range(1, 10)),
        Binding("tab", "turn(1)", priority=True),
        Binding("shift+tab", "turn(-1)", priority=True),
        Binding("pagedown,space", "scroll(1)", priority=True),
        Binding("pageup", "scroll(-1)", priority=True),
        Binding("question_mark,h", "help", priority=True),
        Binding("escape", "back", priority=True),
        Binding("q,ctrl+c,ctrl+q", "quit", priority=True),
    ]

    def __init__(self, cursor: Cursor, palette: Palette | None) -> None:
        super().__init__()
        self.cursor, self.palette, self.helping = cursor, palette, False
        self.lines: Lines = []
        self.drawn_view = self.working_view = cursor.view

    def compose(self) -> ComposeResult:
        yield Static(id="tabs")
        yield VerticalScroll(Static(id="view"), id="page", can_focus=False)
        yield Static(id="status")

    def on_mount(self) -> None:
        palette = self.palette or DARK
        self.theme = "textual-dark" if palette is DARK else "textual-light"
        self.screen.styles.background, self.screen.styles.color = palette.page, palette.ink
        self.redraw()

    def on_resize(self) -> None:
        self.call_after_refresh(self.redraw)

    def on_key(self, event: events.Key) -> None:
        if key := next((k for k in self.cursor.bindings() if event.key in k.keys.split(",")), None):
            key.action()
            self.helping = False
            self.redraw()

    def action_open(self, index: int) -> None:
        if index < len(self.cursor.views):
            self.cursor.view, self.helping = self.cursor.views[index], False
            self.redraw()

    def action_turn(self, step: int) -> None:
        views = self.cursor.views
        self.action_open((views.index(self.cursor.view) + step) % len(views))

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
            self.exit()

    def redraw(self) -> None:
        screen = Screen(max(MIN_WIDTH - 1, self.size.width - 1), self.palette, self.size.height)
        flags = ""
        try:
            flags = " ".join(map(paste.quote, self.cursor.settings().arguments()))
            if self.helping:
                self.lines = self._help(screen)
            else:
                self.lines = report(self.cursor.explanation()).draw(screen)
                self.working_view = self.cursor.view
        except TfmError as error:
            self.lines = screen.prose(str(error), theme.ERROR)
        self.query_one("#view", Static).update(Text("\n").join(self.lines))
        self.query_one("#tabs", Static).update(self._tabs(screen.width))
        hint = "←→↑↓ move  ? help  q leave  " if screen.width >= 70 else "? help  "
        status = Text.assemble((hint, theme.MUTED), (flags, theme.ACCENT))
        self.query_one("#status", Static).update(status)
        if self.cursor.view != self.drawn_view:
            self.drawn_view = self.cursor.view
            self.query_one(VerticalScroll).scroll_home(animate=False)

    def _tabs(self, width: int) -> Text:
        names = [f" {number} {view} " for number, view in enumerate(self.cursor.views, 1)]
        if sum(map(len, names)) > width:  # first remove the spaces, and only then the names
            names = [name.rstrip() for name in names]
        all_fit, tabs = sum(map(len, names)) <= width, Text()
        for name, view in zip(names, self.cursor.views, strict=True):
            if view == self.cursor.view:
                tabs.append(name.rstrip() + " ", f"bold reverse {theme.ACCENT}")
            else:
                tabs.append(name if all_fit else name[:3], theme.MUTED)
        return tabs

    def _help(self, screen: Screen) -> Lines:
        keys = {key.shown: key.help for key in self.cursor.bindings() if key.shown} | {
            f"1-{len(self.cursor.views)} tab": "view",
            "pgup pgdn": "scroll (also space)",
            "?": "this help",
            "q": "leave, and print the command",
        }
        rows = [[Text(shown, f"bold {theme.ACCENT}"), Text(what)] for shown, what in keys.items()]
        return paragraphs(screen.heading("Keys"), screen.table([], rows, right=">"))
