"""Heads through training: their role scores under the loss curve, and one head's map as a film."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.attention.heads import MEANINGS
from tfm.cli.views.attention.maps import head_matrix
from tfm.cli.views.curves import COLOURS, Chart, Series, loss_chart, points_of
from tfm.cli.views.heatmap import Matrix, heat_map, legend, max_pool, pixels
from tfm.cli.views.ramps import Scale
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Lines, Screen, paragraphs, width_of
from tfm.model.inspection.attention.history import PARTIAL, ROLES, Curves, History, Onset
from tfm.model.inspection.attention.record import AttentionRecord
from tfm.model.inspection.attention.scores import CLEAR
from tfm.model.inspection.heads import Head

NAMES = {
    "induction": "induction",
    "previous": "previous-token",
    "duplicate": "duplicate-token",
    "alignment": "alignment",
    "sink": "sink",
}
NAMED_HEADS = 3  # in each chart; the others are grey
MOST_ONSETS = 6
MOST_FRAMES = 40  # slides for single steps
FRAME_WIDTHS = range(12, 25)  # of a filmstrip's frames: wide enough to see, and three to a line
# In characters, where the charts and the map of one step stand side by side.
CHARTS_WIDTH, SMALLEST_MAP, LARGEST_MAP = 42, 24, 56
LABELLED_LINES = 19  # the height of the charts beside the map
FAINT = "#5b6270"  # heads without a role, which must not draw the eye on a dark or a light page


def slides(history: History, screen: Screen) -> list[Slide]:
    if screen.slide:
        return _deck(history, screen)
    if history.now is not None:
        return [_frame(history, history.now, screen)]
    charts = _charts(history, screen, roles=len(ROLES))
    page = [Slide(_headline(history), paragraphs(charts, _story(history, screen)))]
    if history.shows_head:
        page.append(_filmstrip(history, screen))
    return page


def matrices(history: History) -> list[Matrix]:
    steps = [str(step) for step in history.steps]
    tables = [
        Matrix(name, np.array(list(heads.values()), np.float32), list(map(str, heads)), steps)
        for name, heads in history.curves.items()
    ]
    records = history.records() if history.shows_head else []
    return tables + [
        dataclasses.replace(
            head_matrix(record, history.head), name=f"{history.head} at step {step}"
        )
        for step, record in zip(steps, records, strict=False)
    ]


def stacked_charts(
    metrics: Sequence[dict[str, Any]],
    steps: Sequence[int],
    curves: Curves,
    roles: Sequence[str],
    end: float,
    heights: tuple[int, int] = (7, 5),
) -> list[Chart]:
    """The loss, and under it a chart for each role, all on the same axis of steps."""
    named = {role: _leaders(curves[role]) for role in roles}
    heads = dict.fromkeys(head for leaders in named.values() for head in leaders)
    colours = {head: COLOURS[(2 + i) % len(COLOURS)] for i, head in enumerate(heads)}
    loss = loss_chart(metrics, heights[0], end)
    charts = [dataclasses.replace(loss, title="Loss", detail="in bits per byte", top=None)]
    for role in roles:
        others = [head for head in curves[role] if head not in named[role]]
        series = [
            Series(
                "",
                list(zip(steps, curves[role][head], strict=True)),
                FAINT if head in others else colours[head],
                tag="" if head in others else f"head {head}",  # a bare 1.0 would read as a score
            )
            for head in [*others, *reversed(named[role])]
        ]
        title = f"{NAMES[role].capitalize()} score"
        charts.append(Chart(title, series, heights[1], end, 0, 1, ".1f", detail=MEANINGS[role]))
    room = max(len(f" head {head}") for heads in curves.values() for head in heads)
    return [dataclasses.replace(chart, tag_room=room) for chart in charts]


def _leaders(curves: dict[Head, list[float]]) -> list[Head]:
    ranked = sorted(curves, key=lambda head: -max(curves[head]))[:NAMED_HEADS]
    return [head for head in ranked if max(curves[head]) >= PARTIAL]


def _charted_roles(history: History) -> list[str]:
    """A role that no head comes near gets a line of words instead."""
    present = [role for role in ROLES if role in history.curves]
    taken = {onset.role for onset in history.onsets if onset.at or onset.role != "sink"}
    if len(taken) > 2:  # too many charts, and the sink's says least
        taken.discard("sink")
    return [role for role in present if role in taken] or present[:2]


def _charts(history: History, screen: Screen, roles: int, now: int | None = None) -> Lines:
    """At most `roles` charts of scores. The upright line is at `now`, or else at an onset."""
    steps, shown = history.steps, _charted_roles(history)[:roles]
    main = _main_onset(history)
    onsets = (main, *map(history.strongest, shown))
    moments = [None if onset is None else steps[onset.at] for onset in onsets]
    if now is not None:
        moments = [steps[now]] * len(moments)
    early = main is None or steps[main.at] < steps[-1] / 4  # so a linear axis would squeeze it
    heights = (5, 5) if screen.slide or now is not None else (7, 5)
    heights = (3, 5) if now is not None and screen.height < 28 and not screen.slide else heights
    heights = (7, 9) if len(shown) == 1 else heights
    charts = stacked_charts(history.run.metrics, steps, history.curves, shown, steps[-1], heights)
    lines = []
    for chart, moment in zip(charts, moments, strict=True):
        marks = [] if moment is None else [moment]
        ruled = now is None or chart is charts[-1]  # a single step has to fit on one screen
        lines += dataclasses.replace(chart, stretched=early, marks=marks, ruled=ruled).lines(screen)
    return lines


def _main_onset(history: History) -> Onset | None:
    strongest = filter(None, map(history.strongest, ROLES))
    return max(strongest, key=lambda onset: onset.clear, default=None)


def _kind_of_head(onset: Onset) -> str:
    name = NAMES[onset.role]
    return f"{'' if onset.clear else 'partly '}{'an' if name[0] in 'aeiou' else 'a'} {name} head"


def _headline(history: History) -> str:
    if (main := _main_onset(history)) is None:
        return f"No head gains a lasting role in these {history.steps[-1]:,} steps"
    return f"Head {main.head} is {_kind_of_head(main)} by step {history.steps[main.at]:,}"


def onset_in_words(history: History, onset: Onset) -> str:
    curve, steps = history.curves[onset.role][onset.head], history.steps
    kind = _kind_of_head(onset)
    ending = f"{'and ends at' if onset.lasts else 'but fades to'} {curve[-1]:.2f}"
    if not onset.at:
        return f"Head {onset.head} is {kind} from the start: it scores {curve[0]:.2f}, {ending}."
    return (
        f"Head {onset.head} becomes {kind} between steps {steps[onset.before]:,} and "
        f"{steps[onset.at]:,}: its score rises from {curve[onset.before]:.2f} to "
        f"{curve[onset.at]:.2f}, {ending}."
    )


def _loss_around(history: History, onset: Onset) -> tuple[float, float] | None:
    """The training loss just before an onset and at it, in bits per byte."""
    if not (points := points_of(history.run.metrics, "train_bits_per_byte")):
        return None
    steps = [history.steps[onset.before], history.steps[onset.at]]
    known_steps, losses = zip(*points, strict=True)
    before, after = np.interp(steps, known_steps, losses)
    return float(before), float(after)


def _story(history: History, screen: Screen) -> Lines:
    onsets = sorted(history.onsets, key=lambda onset: (not onset.at, ROLES.index(onset.role)))
    told = [onset for onset in history.onsets if onset in onsets[:MOST_ONSETS]]
    sentences = [onset_in_words(history, onset) for onset in told]
    if (main := _main_onset(history)) in told and (losses := _loss_around(history, main)):
        change = f" Meanwhile the loss goes from {losses[0]:.2f} to {losses[1]:.2f}."
        sentences[told.index(main)] += change
    for role in ROLES[:-1]:
        if role in history.curves and all(onset.role != role for onset in onsets):
            best = max(map(max, history.curves[role].values()))
            sentences.append(f"No {NAMES[role]} head forms: the best score is {best:.2f}.")
    more = (
        f"{len(onsets) - len(told)} more roles are in --json. " if len(onsets) > len(told) else ""
    )
    caption = (
        f"{more}Each line is a head, scored as by --view heads at {len(history.steps)} snapshots. "
        f"A role is clear from a score of {CLEAR} and partial from {PARTIAL}; a dotted line marks "
        "where the strongest head gets there."
    )
    if screen.slide:  # short lines get large letters
        return paragraphs(*(screen.narrowed(70).prose(sentence) for sentence in sentences))
    lines = [line for sentence in sentences for line in screen.prose(sentence, indent=2)]
    return lines + screen.caption(caption)


def _spread(total: int, most: int) -> list[int]:
    """Up to `most` places, evenly spaced from the first to the last."""
    return np.linspace(0, total - 1, min(total, most)).round().astype(int).tolist()


def _still(record: AttentionRecord, head: Head, scale: Scale, screen: Screen, side: int) -> Lines:
    """A map as a square picture of at most `side` characters across."""
    values = head_matrix(record, head).shown()
    if (longest := max(values.shape)) > side:
        values = max_pool(values, pooled := math.ceil(longest / side), pooled)
    else:
        values = values.repeat(side // longest, axis=0).repeat(side // longest, axis=1)
    return pixels(values, scale, screen)


def _film_scale(history: History, screen: Screen) -> Scale:
    return screen.weight_scale(np.array([r.weights[history.head].max() for r in history.records()]))


def _filmstrip(history: History, screen: Screen) -> Slide:
    records, head, scale = history.records(), history.head, _film_scale(history, screen)
    tokens = max(records[0].allowed.shape)
    fitting = [n for n in FRAME_WIDTHS if n % tokens == 0 and 2 * n + 2 <= screen.width]
    side = fitting[0] if fitting else min(FRAME_WIDTHS[-1], (screen.width - 2) // 2)
    width = max(9, _still(records[0], head, scale, screen, side)[-1].cell_len)
    count = 2 * ((screen.width + 2) // (width + 2))
    frames = [
        [
            Text(f"step {history.steps[i]:,}", theme.ACCENT),
            *_still(records[i], head, scale, screen, side),
        ]
        for i in _most_different_frames(records, head, count)
    ]
    caption = "Rows look at columns, and both run through the text."
    key = [legend(scale, screen), screen.caption(caption)]
    lines = paragraphs(screen.beside(frames, 2), screen.beside(key, 2, spaced=False))
    return Slide(f"Head {head} as it learns", lines)


def _most_different_frames(records: Sequence[AttentionRecord], head: Head, count: int) -> list[int]:
    """The first, the last, and those that are least like any frame chosen so far."""
    maps = [record.weights[head] for record in records]

    def distances(frame: int) -> np.ndarray:
        return np.array([np.abs(other - maps[frame]).sum() for other in maps])

    chosen = {0, len(maps) - 1}
    nearest = np.minimum(distances(0), distances(-1))
    while len(chosen) < count and nearest.max() > 0:
        chosen.add(frame := int(nearest.argmax()))
        nearest = np.minimum(nearest, distances(frame))
    return sorted(chosen)


def _frame(history: History, now: int, screen: Screen) -> Slide:
    """One step: the charts with a line at that step, beside the head's map as it then was."""
    head, roles = history.head, _charted_roles(history)
    role = max(roles, key=lambda role: max(history.curves[role][head]))
    title = f"Step {history.steps[now]:,}"
    detail = f"head {head}'s {NAMES[role]} score is {history.curves[role][head][now]:.2f}"
    if not history.shows_head:
        return Slide(title, _charts(history, screen, 2, now), detail)
    if screen.width < CHARTS_WIDTH + SMALLEST_MAP:
        lines = paragraphs(_map(history, now, screen), _charts(history, screen, 2, now))
        return Slide(title, lines, detail)
    picture = _map(history, now, screen.narrowed(min(screen.width - CHARTS_WIDTH, LARGEST_MAP)))
    whole = screen.narrowed(screen.width + 12) if screen.slide else screen  # its height limits it
    charts = _charts(history, whole.narrowed(whole.width - width_of(picture) - 3), 2, now)
    return Slide(title, whole.beside([charts, picture]), detail)


def _map(history: History, now: int, screen: Screen) -> Lines:
    """With the tokens' names if there is room for them."""
    record, scale = history.records()[now], _film_scale(history, screen)
    matrix = head_matrix(record, history.head)
    labelled = heat_map(matrix, scale, screen, range(len(matrix.columns))).lines
    if len(labelled) > LABELLED_LINES or 2 * len(matrix.columns) > screen.width:
        labelled = _still(
            record, history.head, scale, screen, min(screen.width, 2 * LABELLED_LINES)
        )
    caption = Text("Rows look at columns.", theme.MUTED)
    return [*labelled, caption]


def _deck(history: History, screen: Screen) -> list[Slide]:
    """The whole story, then a slide for each step, through which a web page's slider runs."""
    story = [
        Slide(_headline(history), _charts(history, screen, roles=2)),
        Slide("When the roles appear", _story(history, screen)),
    ]
    if not history.shows_head:
        return story
    frames = [_frame(history, i, screen) for i in _spread(len(history.steps), MOST_FRAMES)]
    return [*story, _filmstrip(history, screen), *frames]
