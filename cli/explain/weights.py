"""The views of attention weights: overview, map and text. Each chooses what the user did not."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from tfm.cli.explain.settings import Focus
from tfm.cli.explain.study import Report, Study
from tfm.cli.views.attention_map import draw_grid, draw_maps, head_matrix, head_name
from tfm.cli.views.attention_overview import LOOKS, draw_overview
from tfm.cli.views.attention_text import MAX_OCCURRENCES, draw_ranking, draw_text
from tfm.cli.views.facts import plural
from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.screen import label
from tfm.model.inspection import links, patterns
from tfm.model.inspection.heads import WHOLE_LAYER, Head
from tfm.model.inspection.measures import measured, merge_words
from tfm.model.inspection.record import AttentionRecord
from tfm.model.inspection.tokens import Span, Tokens
from tfm.tokenizer.common.errors import UsageError

LINKS = 4
MAX_LARGE_MAPS = 4  # a whole layer with more heads is drawn as thumbnails


def overview(study: Study, focus: Focus) -> Report:
    record = study.measured(study.kind(focus), focus.measure)
    roles, found = findings(study, focus)
    marked = next(iter(study.asked(focus)), None)
    following = Focus(view="map", kind=focus.kind)
    if found:
        word = record.rows.name(found[0].query)
        following = Focus(head=[str(found[0].head)], token=word, kind=focus.kind)
    data = {
        "roles": {str(head): role.name for head, role in roles.items()},
        "links": [_link(link) for link in found],
    }
    return Report(
        lambda screen: draw_overview(record, roles, found, screen, marked),
        _matrices(record),
        data | _derived(record),
        heads=[link.head for link in found[:1]],
        next=following,
        summary=True,
    )


def findings(study: Study, focus: Focus) -> tuple[dict[Head, patterns.Role], list[links.Link]]:
    def find() -> tuple[dict[Head, patterns.Role], list[links.Link]]:
        record = study.measured(study.kind(focus), focus.measure)
        roles = patterns.roles(record)
        return roles, links.informative_links(record, roles, LINKS)

    return study.once(("findings", study.kind(focus), focus.measure), find)


def maps(study: Study, focus: Focus) -> Report:
    record = _record(study, focus)
    window = checked_window(focus, len(record.rows))
    notes = _notes(record)
    chosen = bool(focus.head) or focus.layer is not None
    if record.measure == "rollout" and not chosen:
        notes = dict([notes.popitem()])
    elif record.kind == "cross" and not chosen and (focus.view is None or window or focus.words):
        notes = {patterns.best_aligned(record): f"aligns best of {len(record.weights)}"}
    elif window and not chosen:
        raise UsageError("A window needs a head to draw. Add --head, such as --head 0.0.")
    shown = record.only(notes) if len(notes) < len(record.weights) else record
    large = bool(focus.head or window) or len(notes) <= (MAX_LARGE_MAPS if chosen else 1)
    following = None
    if not large:
        roles = patterns.roles(record)
        notes = {head: role.name for head, role in roles.items()}
        first = next((x.head for x in links.informative_links(record, roles, 1)), min(notes))
        following = dataclasses.replace(focus, head=[str(first)], layer=None, view="map")
    elif record.kind == "cross" and not chosen:
        following = Focus(view="map")
    return Report(
        lambda screen: (
            draw_maps(shown, notes, screen, window) if large else draw_grid(shown, notes, screen)
        ),
        _matrices(record),
        {"shown": [str(head) for head in notes]} | _derived(record),
        heads=list(notes) if large else [],
        next=following,
    )


def text(study: Study, focus: Focus) -> Report:
    record = _record(study, focus)
    _check_sides(record, focus)
    if focus.token is not None and focus.to is not None:
        return _ranking(record, focus, record.rows.find(focus.token), record.columns.find(focus.to))
    reverse = focus.to is not None
    spans = record.columns.find(focus.to) if focus.to is not None else queries(record.rows, focus)
    notes = _notes(record)
    panels = []
    if record.measure == "rollout" and not study.asked(focus):
        notes = dict([notes.popitem()])
    elif not study.asked(focus):
        if any(span[0] in record.rows.blanks for span in spans):
            mean = np.asarray(sum(record.weights.values())) / len(record.weights)
            panels.append(("All heads", f"the mean of {len(record.weights)}", mean))
        best, *rest = links.heads_for_word(record, spans[:MAX_OCCURRENCES], reverse=reverse)
        then = f"; then {', '.join(map(str, rest[:3]))}" if rest else ""
        notes = {best: f"has the most telling link of {plural(len(record.weights), 'head')}{then}"}
    panels += [(head_name(head), note, record.weights[head]) for head, note in notes.items()]
    data = {"shown": [str(head) for head in notes], "positions": spans, "reverse": reverse}
    return Report(
        lambda screen: draw_text(record, panels, spans, screen, reverse),
        _matrices(record),
        data | _derived(record),
        heads=list(notes),
    )


def queries(tokens: Tokens, focus: Focus) -> list[Span]:
    """The word that was asked for; or else the blanks; or else the last word."""
    if focus.token is not None:
        return tokens.find(focus.token)
    words = [word for word in tokens.words if word[0] not in tokens.markers] or tokens.words
    spelled = [word for word in words if any(c.isalnum() for c in tokens.spell(word))]
    return [[blank] for blank in tokens.blanks] or (spelled or words)[-1:]


def checked_window(focus: Focus, length: int) -> range | None:
    window = focus.positions
    if window and window.start >= length:
        raise UsageError(f"The window starts past the text. Start it from 0 to {length - 1}.")
    return window


def _check_sides(record: AttentionRecord, focus: Focus) -> None:
    """Cross-attention's queries and keys are different texts, and are easily mixed up."""
    sides = (
        (focus.token, record.rows, record.columns, "source", "--to"),
        (focus.to, record.columns, record.rows, "translation", "--token"),
    )
    for word, own, other, side, flag in sides:
        if word is not None and word not in own and word in other:
            raise UsageError(
                f"'{word[:60]}' is in the {side}, and cross-attention runs from the translation "
                f"(--token) to the source (--to). Give it to {flag}."
            )


def _ranking(record: AttentionRecord, focus: Focus, starts: list[Span], ends: list[Span]) -> Report:
    pairs = [(query, key) for query in starts[:20] for key in ends[:20]]
    rankings = [links.rank_heads(record, query, key) for query, key in pairs]
    best = max((ranking[0] for ranking in rankings), key=lambda link: link.weight)
    data = {
        "searched": len(record.weights),
        "rankings": [[_link(link) for link in ranking] for ranking in rankings],
    }
    following = dataclasses.replace(focus, head=[str(best.head)], layer=None, to=None)
    return Report(
        lambda screen: draw_ranking(record, rankings, screen),
        _matrices(record),
        data | _derived(record),
        next=following if best.weight > 0 else None,
    )


def _record(study: Study, focus: Focus) -> AttentionRecord:
    """The heads that were asked for, or all, under the measure and merging that were asked for."""
    kind, asked = study.kind(focus), study.asked(focus)
    if not asked:
        record = study.measured(kind, focus.measure)
    elif focus.measure == "rollout":
        record = study.measured(kind, "rollout").only(Head(h.layer, WHOLE_LAYER) for h in asked)
    else:
        record = measured(study.record(kind, asked), focus.measure)
    return merge_words(record) if focus.words else record


def _notes(record: AttentionRecord) -> dict[Head, str]:
    if record.measure == "rollout":
        return dict.fromkeys(record.weights, "")
    roles = patterns.roles(record)
    if len(roles) > MAX_LARGE_MAPS:
        return {head: role.name for head, role in roles.items()}
    return {head: _note(record.only([head]), role) for head, role in roles.items()}


def _note(record: AttentionRecord, role: patterns.Role) -> str:
    habit = f"{'rests on' if role.name == 'sink' else 'looks at'} {LOOKS[role.name].meaning}"
    found = links.informative_links(record, {}, 1) if role.name in ("sink", "mixed") else []
    if not found or found[0].weight < patterns.HABIT:
        return habit
    query, key = record.rows.title(found[0].query), record.columns.title(found[0].key)
    return f"clearest link: {label(query)} → {label(key)}"


def _matrices(record: AttentionRecord) -> Callable[[], list[Matrix]]:
    prefix = "" if record.measure == "raw" else f"{record.measure} "
    return lambda: [
        dataclasses.replace(head_matrix(record, head), name=f"{prefix}{head}")
        for head in record.weights
    ]


def _derived(record: AttentionRecord) -> dict[str, Any]:
    """`heads` in the JSON is always raw, so any other form of the weights goes beside it."""
    if record.measure == "raw" and not record.merged:
        return {}
    weights = {str(head): matrix for head, matrix in record.weights.items()}
    labels = {"queries": record.queries, "keys": record.keys}
    return {
        "derived": {"measure": record.measure, "words": record.merged, **labels, "heads": weights}
    }


def _link(link: links.Link) -> dict[str, Any]:
    return {"head": str(link.head), "query": link.query, "key": link.key, "weight": link.weight}
