"""Following a training's events: a live chart on a terminal, and plain lines anywhere else."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from rich.live import Live

from tfm.cli.console import console, show
from tfm.cli.views import training as views
from tfm.cli.views.curves import loss_chart
from tfm.cli.views.safe import visible
from tfm.model.storage.layout import read_metrics
from tfm.model.training.events import Event, Finished, Planned, Stepped, Validated

_LINES = 20  # of plain progress


class Display:
    def __init__(self) -> None:
        self.console = console(stderr=True)
        self._animated = self.console.is_terminal and not self.console.is_dumb_terminal
        self._history: list[dict[str, Any]] = []
        self._now: Stepped | None = None
        self._validated: Validated | None = None
        self._lines = 0

    def follow(self, events: Iterator[Event], summarise: bool = True) -> Finished:
        with (
            self.console.status("Reading and tokenizing…")
            if self._animated
            else contextlib.nullcontext()
        ):
            plan = next(events)
        assert isinstance(plan, Planned)
        self.console.print(views.plan_view(plan), crop=False)
        self._history = plan.history
        live = Live(console=self.console, auto_refresh=False, transient=True)
        with live if self._animated else contextlib.nullcontext():
            for event in events:
                if not isinstance(event, Finished):
                    self._update(event, live)
        assert isinstance(event, Finished)
        if self._animated:
            self.console.print(loss_chart(read_metrics(plan.folder)))
        self.console.print()
        if summarise:
            show(*views.summary_view(plan, event))
        return event

    def _update(self, event: Event, live: Live) -> None:
        if isinstance(event, Stepped):
            self._now = event
            self._history.append({"step": event.step, "train_bits_per_byte": event.bits_per_byte})
        elif isinstance(event, Validated):
            self._validated = event
            self._history.append({"step": event.step, "valid_bits_per_byte": event.bits_per_byte})
        if len(self._history) > 600:  # drawing must not slow down a long run
            self._history = [
                r for i, r in enumerate(self._history) if i % 2 or "valid_bits_per_byte" in r
            ]
        if self._now is None:
            return
        if self._animated:
            height = (
                9
                if self.console.height >= 30 or not (self._validated and self._validated.examples)
                else 5
            )
            live.update(
                views.live_view(self._now, self._validated, self._history, height), refresh=True
            )
        else:
            self._print_line(self._now, event)

    def _print_line(self, now: Stepped, event: Event) -> None:
        validated = event if isinstance(event, Validated) else None
        if validated or self._lines < int(now.progress * _LINES) < _LINES:
            self._lines = int(now.progress * _LINES)
            self.console.print(views.progress_line(now, validated), soft_wrap=True)
        for example in validated.examples[:1] if validated else []:
            self.console.print(
                visible(f"      {example.prompt} -> {example.output}"), soft_wrap=True
            )


def as_json(end: Finished) -> dict[str, Any]:
    return dataclasses.asdict(end) | {"folder": str(end.folder), "overfitted": end.overfitted}
