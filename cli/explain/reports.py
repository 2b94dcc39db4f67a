"""From a focus to its report; two reports side by side; and the title above them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from tfm.cli.explain import lessons, weights
from tfm.cli.explain.settings import Focus, View
from tfm.cli.explain.study import Report, Study
from tfm.cli.views import theme
from tfm.cli.views.facts import plural
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, bar, fitted, paragraphs
from tfm.model.inspection.heads import Head, count_layers
from tfm.model.inspection.patterns import differences
from tfm.model.inspection.tokens import Tokens
from tfm.tokenizer.common.errors import UsageError

BUILDERS = {
    "overview": weights.overview,
    "map": weights.maps,
    "text": weights.text,
    "steps": lessons.steps,
    "heads": lessons.heads,
    "positions": lessons.positions,
    "embeddings": lessons.embeddings,
}
SIDE_BY_SIDE = 36  # the narrowest half of the screen that a view is drawn in
TALL = 30  # lines


def view_of(study: Study, focus: Focus) -> View:
    """With no flag to go by: a translation's alignment, a blank's attention, or the overview."""
    if focus.implied_view is not None:
        return focus.implied_view
    if study.kind(focus) == "cross":
        return "map"
    return "text" if study.passage.text.blanks else "overview"


def build(study: Study, focus: Focus) -> Report:
    report = BUILDERS[view_of(study, focus)](study, focus)
    return _titled(report, study, focus)


def with_ablation(study: Study, focus: Focus, off: Sequence[Head]) -> Report:
    """The ablation alone or, if a view was asked for, under that view of the intact model."""
    ablation = lessons.ablation(study, focus, off)
    if focus.implied_view is None:
        if focus.measure != "raw":
            raise UsageError("--measure does nothing to --ablate. Leave it out, or add a --view.")
        ablation.data["view"] = "ablation"
        return _titled(ablation, study, focus)
    view = build(study, focus)
    return Report(
        lambda screen: paragraphs(view.draw(screen), ablation.draw(screen)),
        lambda: view.matrices() + ablation.matrices(),
        view.data | ablation.data,
    )


def compared(first: Study, second: Study, focus: Focus) -> Report:
    """The same view of the same heads, on one scale. Left to itself, the head that differs most."""
    kind = first.kind(focus)
    if second.kind(focus) != kind:
        raise UsageError("These models have different kinds of attention. Compare two of a kind.")
    asked, given = first.asked(focus), focus
    moved = differences(first.record(kind, asked), second.record(kind, asked))
    ranked = sorted(moved, key=lambda head: -moved[head])
    if focus.implied_view is None:
        focus = dataclasses.replace(focus, view="map", head=[str(ranked[0])])
    elif not asked and focus.measure != "rollout" and focus.implied_view in ("map", "text"):
        chosen = build(first, focus).heads
        focus = dataclasses.replace(focus, head=[str(head) for head in chosen] or None)
    reports = [build(first, focus), _second_report(second, focus)]
    cellwise = first.record(kind, asked).allowed.shape == second.record(kind, asked).allowed.shape

    def draw(screen: Screen) -> Lines:
        screen = dataclasses.replace(screen, fixed_scale=True)
        longest = max(len(study.passage.sides(kind)[1]) for study in (first, second))
        half = (screen.width - 3) // 2
        each = screen.narrowed(half) if half >= max(SIDE_BY_SIDE, 18 + 2 * longest) else screen
        blocks = [report.draw(each) for report in reports]
        footer = _shared_ending(*blocks)
        blocks = [block[: len(block) - len(footer)] for block in blocks]
        both = screen.beside(blocks) if each is not screen else paragraphs(*blocks)
        return paragraphs(both + footer, _most_different(ranked, moved, cellwise, screen))

    view = {"view": view_of(first, focus)}
    data = view | {
        "compared": document(second, given, reports[1]) | view,
        "differences": {str(head): moved[head] for head in ranked},
    }
    return Report(
        draw,
        lambda: [
            dataclasses.replace(matrix, name=f"{side} {matrix.name}")
            for side, report in zip(("first", "second"), reports, strict=True)
            for matrix in report.matrices()
        ],
        reports[0].data | data,
    )


def document(study: Study, focus: Focus, report: Report) -> dict[str, Any]:
    """What --json prints. `heads` holds raw weights, whatever the view and the measure."""
    kind = study.kind(focus)
    record = study.record(kind, [] if focus.view == "embeddings" else study.asked(focus))
    return {
        "version": 1,
        "model": study.model.name,
        "view": view_of(study, focus),
        "kind": kind,
        "queries": record.queries,
        "keys": record.keys,
        "generated": study.passage.generated,
        "sinks": record.sinks,
        "heads": {str(head): matrix for head, matrix in record.weights.items()},
    } | report.data


def _second_report(study: Study, focus: Focus) -> Report:
    try:
        return build(study, focus)
    except UsageError as error:  # the first had the word or the head, so say which lacks it
        raise UsageError(f"In the second of the two compared: {error}") from None


def _titled(report: Report, study: Study, focus: Focus) -> Report:
    def draw(screen: Screen) -> Lines:
        return paragraphs(_title(study, focus, screen), report.draw(screen))

    return dataclasses.replace(report, draw=draw)


def _title(study: Study, focus: Focus, screen: Screen) -> Lines:
    config, passage, kind = study.model.config, study.passage, study.kind(focus)
    size = f"{plural(count_layers(config, kind), 'layer')} × {plural(config.heads, 'head')}"
    which = f"{kind} attention" if passage.written else kind
    lines = screen.heading(
        study.model.name, f"{which}, {size}, {plural(len(passage.text), 'token')}"
    )
    if focus.view == "positions":  # which is the same for any text
        return screen.heading(study.model.name, f"a context of {config.context:,} tokens")
    known = len(passage.text) - passage.generated
    sentence = Text(_spelled(passage.text, range(known)))
    new = _spelled(passage.text, range(known, len(passage.text)), strip=False)
    if passage.written is not None:
        new = " → " + _spelled(passage.written, range(len(passage.written)))
    text = screen.prose(Text.assemble(sentence, (new, theme.ACCENT)))
    # The text view spells it all out again, and the overview has to fit on one screen.
    brief = {"text": 1, "overview": 1 if screen.height < TALL else 2}
    most = 3 if new else brief.get(view_of(study, focus), 3)
    if len(text) > most:
        text = [*text[: most - 1], fitted(text[most - 1] + " " + text[most] + "…", screen.width)]
        text[-1].rstrip()
    generated = f"The model wrote the last {plural(passage.generated, 'token')}."
    return lines + text + screen.caption(generated) * bool(passage.generated)


def _spelled(tokens: Tokens, positions: range, strip: bool = True) -> str:
    text = "".join(tokens.spellings[i] for i in positions if i not in tokens.markers)
    return visible(text.strip(" ") if strip else text)


def _shared_ending(first: Lines, second: Lines) -> Lines:
    """The last paragraph, if it is the same in both: their legend and caption."""
    start = max(i for i, line in enumerate(first) if not line)
    return first[start:] if first[start:] == second[start - len(first) :] else []


def _most_different(
    ranked: Sequence[Head], moved: dict[Head, float], cellwise: bool, screen: Screen
) -> Lines:
    if cellwise and not moved[ranked[0]]:
        return screen.heading("No head differs", "the two have exactly the same attention")
    rows = [
        [Text(str(head), f"bold {theme.ACCENT}"), Text(f"{moved[head]:.2f}"), bar(moved[head], 20)]
        for head in ranked[:5]
    ]
    how = (
        "the share of attention that moves"
        if cellwise
        else "the lengths differ, so this is the largest change in a habit or the sink"
    )
    return screen.heading("Heads that differ most", how) + screen.table([], rows, right=">")
