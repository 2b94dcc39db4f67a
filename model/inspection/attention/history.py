"""The heads of a run through its training: their scores at each snapshot, and when roles appear."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tfm.model.inspection.attention.patterns import Scores
from tfm.model.inspection.attention.record import AttentionRecord, raw_weights
from tfm.model.inspection.attention.scores import CLEAR, score_heads
from tfm.model.inspection.heads import Head, Kind, choose_kind
from tfm.model.inspection.history import each_snapshot, run_with_snapshots
from tfm.model.inspection.settings import AttentionSettings
from tfm.model.inspection.view import ViewInput
from tfm.model.storage.loading import load_model
from tfm.model.storage.locate import split_checkpoint
from tfm.model.storage.summary import Summary

# The scores that are a share of a head's attention, so that a high one gives the head a role.
ROLES = ("induction", "previous", "duplicate", "alignment", "sink")
ABSENT = 0.2  # up to here a head lacks the role; even attention scores under 0.1
PARTIAL = 0.3  # in a small model of real text, heads often share a role and none gets to CLEAR

Curves = dict[str, dict[Head, list[float]]]  # each score of each head, at each step


@dataclass(frozen=True)
class Onset:
    """A head takes up a role. Snapshots are counted by their place in the list of steps."""

    role: str
    head: Head
    before: int  # the last snapshot without the role
    at: int  # the first with it; 0 if the head had the role from the start
    clear: bool  # False if the score only ever reaches PARTIAL
    lasts: bool  # False if most of it is gone again at the end


@dataclass(frozen=True)
class History:
    run: Summary
    steps: list[int]
    curves: Curves
    onsets: list[Onset]  # the earliest first
    head: Head  # the one that was asked for, or else the one with the clearest role
    shows_head: bool  # there is a text to draw it on, or it was asked for
    records: Callable[[], list[AttentionRecord]]  # its weights on the text, at each step
    now: int | None  # the place in `steps` of RUN@STEP

    def strongest(self, role: str) -> Onset | None:
        """Of the heads that gain this role and keep it, the one that ends with the best score."""
        gained = [onset for onset in self.onsets if onset.role == role and onset.at and onset.lasts]
        return max(gained, key=lambda onset: self.curves[role][onset.head][-1], default=None)

    def data(self) -> dict[str, Any]:
        history = {
            name: {str(head): curve for head, curve in heads.items()}
            for name, heads in self.curves.items()
        }
        onsets = [
            {
                "role": onset.role,
                "head": str(onset.head),
                "after_step": self.steps[onset.before],
                "by_step": self.steps[onset.at],
                "clear": onset.clear,
                "lasts": onset.lasts,
            }
            for onset in self.onsets
        ]
        data = {"steps": self.steps, "history": history, "onsets": onsets}
        if not self.shows_head:
            return data
        maps = [record.weights[self.head] for record in self.records()]
        return data | {"filmstrip": {"head": str(self.head), "maps": maps}}


class Timeline:
    """One text, read by each snapshot of a run. It holds one snapshot's weights at a time."""

    def __init__(self, given: ViewInput) -> None:
        self.given, self.run = given, run_with_snapshots(given.model.name)
        self._device = str(given.model.network.device)

    @classmethod
    def of(cls, given: ViewInput) -> "Timeline":
        return given.once("timeline", lambda: cls(given))

    def at_step(self, step: int) -> ViewInput:
        """The same text and the same timeline, with the model of another step."""
        return self._input_of(f"{self.run.folder}@{step}")

    def next_to(self, given: ViewInput, direction: int) -> ViewInput:
        """The snapshot after `given`'s, or with -1 before it. Past either end is the run."""
        stops = [None, *self.scores(choose_kind(given.config, None))]  # only those that can be read
        now = split_checkpoint(given.model.name)[1]
        step = stops[(stops.index(now if now in stops else None) + direction) % len(stops)]
        return self._whole_run() if step is None else self.at_step(step)

    def _whole_run(self) -> ViewInput:
        if isinstance(split_checkpoint(self.given.model.name)[1], int):
            return self._input_of(str(self.run.folder))
        return self.given

    def _input_of(self, name: str) -> ViewInput:
        given = self.given.with_model(load_model(name, self._device))
        given.once("timeline", lambda: self)
        return given

    def scores(self, kind: Kind) -> dict[int, Scores]:
        def score() -> dict[int, Scores]:
            return {
                step: score_heads(self.given.with_model(model), AttentionSettings(kind=kind)).scores
                for step, model in each_snapshot(self.run, self._device, self.given.notify)
            }

        return self.given.once(("history", kind), score)

    def records(self, kind: Kind, head: Head) -> list[AttentionRecord]:
        def record() -> list[AttentionRecord]:
            return [
                raw_weights(self.at_step(step), kind).only([head]) for step in self.scores(kind)
            ]

        return self.given.once(("filmstrip", kind, head), record)


def head_history(given: ViewInput, settings: AttentionSettings) -> History:
    kind, asked = settings.kind_in(given.config), settings.heads_in(given.config)
    timeline = Timeline.of(given)
    scores = timeline.scores(kind)
    steps, curves = list(scores), as_curves(list(scores.values()))
    onsets = find_onsets(curves)
    head = asked[0] if asked else _clearest(curves)
    step = split_checkpoint(given.model.name)[1]
    return History(
        timeline.run,
        steps,
        curves,
        onsets,
        head,
        shows_head=bool(asked) or given.text is not None,
        records=lambda: timeline.records(kind, head),
        now=steps.index(step) if isinstance(step, int) else None,
    )


def as_curves(snapshots: Sequence[Scores]) -> Curves:
    return {
        name: {head: [scores[name][head] for scores in snapshots] for head in heads}
        for name, heads in snapshots[0].items()
        if heads
    }


def find_onsets(curves: Mapping[str, Mapping[Head, Sequence[float]]]) -> list[Onset]:
    """Every head that gets a clear role. For a role that none gets, the head that comes nearest.

    >>> find_onsets({"induction": {Head(1, 0): [0.0, 0.1, 0.4, 0.9, 0.9]}})
    [Onset(role='induction', head=Head(layer=1, head=0), before=1, at=3, clear=True, lasts=True)]
    """
    onsets = []
    for role in [role for role in ROLES if role in curves]:
        peaks = {head: max(curve) for head, curve in curves[role].items()}
        if role == "sink":  # on a short text, chance alone carries this score up and down
            peaks = {head: curve[-1] for head, curve in curves[role].items() if curve[-1] >= CLEAR}
        best = max(peaks.values(), default=0)
        for head, peak in peaks.items():
            if peak >= CLEAR or peak == best >= PARTIAL:
                onsets.append(_onset(role, head, curves[role][head]))
    return sorted(onsets, key=lambda onset: (onset.at, onset.before, onset.head))


def _onset(role: str, head: Head, curve: Sequence[float]) -> Onset:
    clear = max(curve) >= CLEAR
    at = next(i for i, score in enumerate(curve) if score >= (CLEAR if clear else PARTIAL))
    floor = max(ABSENT, min(curve[: at + 1]))  # a curve that was never ABSENT rises from its lowest
    before = max((i for i in range(at) if curve[i] <= floor), default=0)
    return Onset(role, head, before, at, clear, lasts=curve[-1] >= max(curve) / 2)


def _clearest(curves: Curves) -> Head:
    """A head with a clear role, taking the roles in order; or else the one that comes nearest."""
    ends = [
        (min(curve[-1], CLEAR), -rank, curve[-1], head)
        for rank, role in enumerate(ROLES)
        for head, curve in curves.get(role, {}).items()
        if role != "sink" or curves.keys().isdisjoint(ROLES[:-1])  # a sink's map shows little
    ]
    return max(ends)[-1]
