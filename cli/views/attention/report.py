"""From an explanation to its report: the right view, under a heading, and what to look at next."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.attention import (
    ablation,
    comparison,
    embeddings,
    heads,
    history,
    maps,
    overview,
    positions,
    steps,
    text,
)
from tfm.cli.views.facts import plural
from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.report import Report, Slide, stacked
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, fitted, paragraphs
from tfm.model.inspection.attention import links
from tfm.model.inspection.attention.ablation import Ablation
from tfm.model.inspection.attention.embeddings import WordVectors
from tfm.model.inspection.attention.explain import AttentionExplanation, Result, leading_heads
from tfm.model.inspection.attention.findings import describe_heads
from tfm.model.inspection.attention.history import History
from tfm.model.inspection.attention.positions import PositionFacts
from tfm.model.inspection.attention.record import AttentionRecord
from tfm.model.inspection.attention.scores import HeadScores
from tfm.model.inspection.attention.settings import Focus
from tfm.model.inspection.attention.steps import Lesson
from tfm.model.inspection.attention.weights import (
    LEADING_HEADS,
    Maps,
    Overview,
    Ranking,
    WordAttention,
    overview_of,
)
from tfm.model.inspection.heads import count_layers
from tfm.model.inspection.tokens import Tokens

TALL = 30  # lines of a terminal that has room for more of the text
TITLE_CHARACTERS = 100  # of the text, in the title of a page or at the foot of a slide


def _weights(result: Overview | Maps | WordAttention | Ranking) -> list[Matrix]:
    return maps.matrices(result.record)


# For each kind of result: its sections, which are also its slides; and its numbers. A section
# without a title is small print, which only a terminal or a page shows.
VIEWS: dict[type, tuple[Callable[[Any, Screen], list[Slide]], Callable[[Any], list[Matrix]]]] = {
    Overview: (overview.sections, _weights),
    Maps: (maps.sections, _weights),
    WordAttention: (text.sections, _weights),
    Ranking: (text.ranking_sections, _weights),
    Lesson: (steps.sections, steps.matrices),
    HeadScores: (heads.sections, heads.matrices),
    PositionFacts: (positions.sections, positions.matrices),
    WordVectors: (embeddings.sections, embeddings.matrices),
    History: (history.sections, history.matrices),
    Ablation: (ablation.sections, ablation.matrices),
}


def report(explanation: AttentionExplanation) -> Report:
    first_matrix, first_row = _opening(explanation.result)
    return Report(
        _title(explanation),
        partial(_draw, explanation),
        lambda: explanation.data,
        partial(_matrices, explanation),
        partial(_slides, explanation),
        one_screen=explanation.view == "overview",
        first_matrix=first_matrix,
        first_row=first_row,
    )


def record_report(record: AttentionRecord) -> Report:
    """Bare weights from the API: a few heads as maps, or the overview of many."""
    few = len(record.weights) <= LEADING_HEADS
    result = (
        Maps(record, list(record.weights), describe_heads(record)) if few else overview_of(record)
    )
    sections = partial(VIEWS[type(result)][0], result)
    weights = {str(head): matrix for head, matrix in record.weights.items()}
    return Report(
        _spelled(record.columns, range(len(record.columns)))[:TITLE_CHARACTERS],
        lambda screen: stacked(sections(screen), screen),
        lambda: {"queries": record.queries, "keys": record.keys, "heads": weights},
        partial(maps.matrices, record),
        sections,
    )


def next_focus(explanation: AttentionExplanation) -> Focus | None:
    """What to suggest after this view."""
    focus, result = explanation.focus, explanation.result
    if explanation.ablation or explanation.comparison:
        return None
    match result:
        case Overview(findings=[first, *_]):
            return Focus(head=[str(first.head)], kind=focus.kind)
        case Overview() | Maps(best_aligned=True):
            return Focus(view="map", kind=focus.kind)
        case Maps() if result.thumbnails:
            head = next(iter(result.labelled or leading_heads(overview_of(result.record))), None)
            name = str(head or min(result.thumbnails))
            return dataclasses.replace(focus, head=[name], layer=None, view="map")
        case Ranking() if (best := _best_link(result)).weight > 0:
            return dataclasses.replace(focus, head=[str(best.head)], layer=None, to=None)
        case Lesson(head=None):
            return Focus(view="steps", kind=focus.kind)
        case History(shows_head=False):
            return dataclasses.replace(focus, head=[str(result.head)])
        case HeadScores() if clearest := result.clearest():
            return Focus(view="map", head=[str(clearest)], kind=focus.kind)
    return None


def _best_link(ranking: Ranking) -> links.Link:
    return max((ranked[0] for ranked in ranking.rankings), key=lambda link: link.weight)


def _opening(result: Result | None) -> tuple[str, int | None]:
    """The matrix and the row that a web page opens on: those asked for, or the most telling."""
    match result:
        case Lesson():
            return "weights", result.followed
        case WordVectors():
            return embeddings.matrices(result)[1].name, result.word
        case Ranking():
            best = _best_link(result)
            return maps.matrix_name(result.record, best.head), best.query[-1]
        case WordAttention():
            head, span = result.heads[0], result.spans[0]
            row = span[-1]
            if result.reverse:  # the query that looks at the word most, other than the word itself
                lookers = links.attention_of(result.record.weights[head], span, reverse=True)
                lookers[span if result.record.kind != "cross" else []] = 0
                row = int(lookers.argmax())
            return maps.matrix_name(result.record, head), row
        case Overview(findings=[first, *_]) if first.link:
            return maps.matrix_name(result.record, first.head), first.link.query[-1]
        case Maps(labelled=[head, *_], findings=found) if found and (cell := found[head].cell):
            return maps.matrix_name(result.record, head), cell[0]
        case Overview() | Maps():
            head = next(iter(leading_heads(result) or result.record.weights))
            return maps.matrix_name(result.record, head), links.telling_query(result.record, head)
    return "", None


def _parts(explanation: AttentionExplanation) -> list[Any]:
    return [part for part in (explanation.result, explanation.ablation) if part is not None]


def _sections(explanation: AttentionExplanation, screen: Screen) -> list[Slide]:
    sections = []
    for part in _parts(explanation):
        if isinstance(part, Overview):  # it is shortened to one screen unless it was asked for
            whole = explanation.focus.view is not None or screen.picture
            sections += overview.sections(part, screen, whole)
        else:
            sections += VIEWS[type(part)][0](part, screen)
    return sections


def _matrices(explanation: AttentionExplanation) -> list[Matrix]:
    def own(each: AttentionExplanation) -> list[Matrix]:
        return [matrix for part in _parts(each) for matrix in VIEWS[type(part)][1](part)]

    if explanation.comparison is None:
        return own(explanation)
    return [
        dataclasses.replace(matrix, name=f"{side} {matrix.name}")
        for side, each in (("first", explanation), ("second", explanation.comparison.other))
        for matrix in own(each)
    ]


def _draw(explanation: AttentionExplanation, screen: Screen) -> Lines:
    def page(each: AttentionExplanation, on: Screen) -> Lines:
        return paragraphs(_heading(each, on), stacked(_sections(each, on), on))

    if (compared := explanation.comparison) is None:
        return page(explanation, screen)
    screen = dataclasses.replace(screen, fixed_scale=True)
    half = comparison.half_of(screen, _longest(explanation, compared.other))
    first, second = (page(each, half or screen) for each in (explanation, compared.other))
    both = comparison.together(first, second, screen, beside=half is not None)
    return paragraphs(both, stacked([comparison.most_different(compared, screen)], screen))


def _slides(explanation: AttentionExplanation, screen: Screen) -> list[Slide]:
    def deck(each: AttentionExplanation, on: Screen) -> list[Slide]:
        return [slide for slide in _sections(each, on) if slide.title]

    if (compared := explanation.comparison) is None:
        return deck(explanation, screen)
    screen = dataclasses.replace(screen, fixed_scale=True)
    pair, slides = (explanation, compared.other), []
    half = explanation.view in ("map", "text") and comparison.half_of(screen, _longest(*pair))
    for both in zip(*(deck(each, half or screen) for each in pair), strict=False):
        named = list(zip(map(_title, pair), both, strict=True))
        if half:
            slides.append(comparison.side_by_side(named, half))
        else:
            slides += [dataclasses.replace(slide, detail=name) for name, slide in named]
    return [*slides, comparison.most_different(compared, screen)]


def _longest(*explanations: AttentionExplanation) -> int:
    return max(len(x.study.passage.sides(x.study.kind(x.focus))[1]) for x in explanations)


def _title(explanation: AttentionExplanation) -> str:
    name, tokens = explanation.study.model.name, explanation.study.passage.text
    textless = isinstance(explanation.result, History) and not explanation.result.shows_head
    if explanation.view == "positions" or textless:
        return name
    return f"{name}: {_spelled(tokens, range(len(tokens)))[:TITLE_CHARACTERS]}"


def _heading(explanation: AttentionExplanation, screen: Screen) -> Lines:
    study, focus = explanation.study, explanation.focus
    config, passage, kind = study.model.config, study.passage, study.kind(focus)
    size = f"{plural(count_layers(config, kind), 'layer')} × {plural(config.heads, 'head')}"
    which = {"cross": "cross-attention"}.get(kind, f"{kind} attention") if passage.written else kind
    lines = screen.heading(
        study.model.name, f"{which}, {size}, {plural(len(passage.text), 'token')}"
    )
    if explanation.view == "positions":  # which is the same for any text
        return screen.heading(study.model.name, f"a context of {config.context:,} tokens")
    if isinstance(explanation.result, History) and not explanation.result.shows_head:
        return screen.heading(study.model.name, f"{which}, {size}")
    known = len(passage.text) - passage.generated
    sentence = Text(_spelled(passage.text, range(known)))
    new = _spelled(passage.text, range(known, len(passage.text)), strip=False)
    if passage.written is not None:
        new = " → " + _spelled(passage.written, range(len(passage.written)))
    shown = screen.prose(Text.assemble(sentence, (new, theme.ACCENT)))
    # The text view spells it all out again, and the overview has to fit on one screen.
    brief = {"text": 1, "overview": 1 if screen.height < TALL else 2}
    most = 3 if new else brief.get(explanation.view, 3)
    if len(shown) > most:
        last = fitted(shown[most - 1] + " " + shown[most] + "…", screen.width)
        last.rstrip()
        shown = [*shown[: most - 1], last]
    generated = f"The model wrote the last {plural(passage.generated, 'token')}."
    return lines + shown + screen.caption(generated) * bool(passage.generated)


def _spelled(tokens: Tokens, part: range, strip: bool = True) -> str:
    """The text without the special tokens at its ends, unless others inside it show a layout."""
    own = [i for i in part if i not in tokens.markers]
    inner = range(own[0], own[-1] + 1) if own else []
    spelled = "".join(tokens.spellings[i] for i in (inner if len(inner) == len(own) else part))
    return visible(spelled.strip(" ") if strip else spelled)
