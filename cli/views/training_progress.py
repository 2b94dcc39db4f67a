"""Following a training's events: a live chart on a terminal, and plain lines anywhere else."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from rich.console import RenderableType
from rich.live import Live

from tfm.cli.console import console, show
from tfm.cli.views import theme
from tfm.cli.views import training as views
from tfm.cli.views.curves import loss_chart
from tfm.cli.views.safe import visible
from tfm.cli.views.training_plan import plan_view
from tfm.model.storage.layout import read_metrics
from tfm.model.training.events import Event, Events, Finished, Planned, Stepped, Stopping, Validated

_LINES = 10  # of plain progress
_MOST_POINTS = 600  # drawing must not slow down a long run

# Draws the run so far: from its rows of metrics, a height in lines, and the step it will end at.
Picture = Callable[[list[dict[str, Any]], int, float], RenderableType]


class Progress:
    def __init__(self, picture: Picture | None = None) -> None:
        """Without a `picture`, the monitor's curve is drawn."""
        self._picture = picture
        self.console = console(stderr=True)
        self._animated = self.console.is_terminal and not self.console.is_dumb_terminal
        self._history: list[dict[str, Any]] = []
        self._now: Stepped | None = None
        self._validated: Validated | None = None
        self._lines = 0
        self._waiting: list[str] = []
        self._live = Live(console=self.console, auto_refresh=False, transient=True)

    def follow(self, events: Events, summarise: bool = True) -> Finished:
        with self._on_a_terminal(self.console.status("Reading and tokenizing…")):
            plan = next(events)
        assert isinstance(plan, Planned)
        self.console.print(
            plan_view(plan, self._animated and not self.console.no_color), crop=False
        )
        self._plan, self._history = plan, plan.history
        with self._on_a_terminal(self._live):
            for event in events:
                # A terminal or a pipe that has closed must not keep the run from being saved.
                with contextlib.suppress(OSError, SystemExit):
                    self._update(event)
        assert isinstance(event, Finished)
        if self._animated and self._picture is None:
            self.console.print(self._chart(read_metrics(plan.folder)))
        self.console.print()
        if summarise:
            show(*views.summary_view(plan, event))
        return event

    def _chart(self, rows: list[dict[str, Any]], height: int = 9, end: float = 0) -> RenderableType:
        return loss_chart(rows, height, end, metric=self._plan.record.monitor)

    def _remember(self, step: int, split: str, metrics: dict[str, float]) -> None:
        self._history.append({"step": step} | {f"{split}_{k}": v for k, v in metrics.items()})

    def _on_a_terminal(self, drawing: AbstractContextManager[Any]) -> AbstractContextManager[Any]:
        return drawing if self._animated else contextlib.nullcontext()

    def _update(self, event: Event) -> None:
        if isinstance(event, Stopping):
            self.console.print("Saving. Another Ctrl-C quits without it.", style=theme.MUTED)
        elif isinstance(event, Stepped):
            self._now = event
            self._remember(event.step, "train", event.metrics)
        elif isinstance(event, Validated):
            self._validated = event
            self._remember(event.step, "valid", event.metrics)
            self._remember(event.step, "train", event.train_metrics)
        if self._now and self._animated:
            self._draw(self._now)
        elif self._now:
            self._print_line(self._now, event)

    def _draw(self, now: Stepped) -> None:
        if len(self._history) > _MOST_POINTS:
            rows = enumerate(self._history)
            self._history = [row for i, row in rows if i % 2 or "valid_loss" in row]
        crowded = self._validated and self._validated.samples and self.console.height < 30
        end = now.step / max(now.progress, 1e-3)
        picture = (self._picture or self._chart)(self._history, 5 if crowded else 9, end)
        self._live.update(views.live_view(self._plan, now, self._validated, picture), refresh=True)

    def _print_line(self, now: Stepped, event: Event) -> None:
        """A line for each validation, and one for each tenth of the run that has had none."""
        validated = event if isinstance(event, Validated) else None
        # A validation follows its step's report, so a plain line waits for the next event.
        lines = [] if validated else self._waiting
        self._waiting, tenth = [], int(now.progress * _LINES + 0.5)
        if validated:
            lines = [views.progress_line(self._plan, now, validated)]
            lines += [f"      {e.prompt} -> {e.output}" for e in validated.samples[:1]]
        elif tenth > self._lines:
            self._waiting = [views.progress_line(self._plan, now, None)]
        self._lines = tenth
        if lines:
            self.console.print("\n".join(map(visible, lines)), soft_wrap=True)
