"""What stands around a view of attention: the text, where a page opens, and what to try next."""

import dataclasses

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.attention import embeddings, maps, overview
from tfm.cli.views.facts import plural
from tfm.cli.views.report import NEXT, Report, Slide
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, fitted
from tfm.model.inspection.attention import links
from tfm.model.inspection.attention.embeddings import WordVectors
from tfm.model.inspection.attention.explanation import AttentionExplanation, leading_heads
from tfm.model.inspection.attention.findings import describe_heads
from tfm.model.inspection.attention.history import History
from tfm.model.inspection.attention.record import AttentionRecord
from tfm.model.inspection.attention.scores import HeadScores
from tfm.model.inspection.attention.settings import AttentionSettings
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


def record_report(record: AttentionRecord) -> Report:
    """Bare weights from the API: a few heads as maps, or the overview of many."""

    def slides(screen: Screen) -> list[Slide]:
        if len(record.weights) > LEADING_HEADS:
            return overview.slides(overview_of(record), screen)
        return maps.slides(Maps(record, list(record.weights), describe_heads(record)), screen)

    weights = {str(head): matrix for head, matrix in record.weights.items()}
    return Report.of_slides(
        _spelled(record.columns, range(len(record.columns)))[:TITLE_CHARACTERS],
        slides,
        lambda: {"queries": record.queries, "keys": record.keys, "heads": weights},
        matrices=lambda: maps.matrices(Maps(record, [], {})),
    )


def suggestion(explanation: AttentionExplanation) -> tuple[AttentionSettings | None, str]:
    """The view to try next, and the words that introduce it."""
    settings, result, replace = explanation.settings, explanation.result, dataclasses.replace
    if settings.ablate or settings.compares:
        return None, ""
    fresh = AttentionSettings(kind=settings.kind, seed=settings.seed)
    match result:
        case Overview(findings=[first, *_]):
            return replace(fresh, head=[str(first.head)]), NEXT
        case Overview() | Maps(best_aligned=True):
            return replace(fresh, view="map"), NEXT
        case Maps() if result.thumbnails:
            head = next(iter(result.labelled or leading_heads(overview_of(result.record))), None)
            name = str(head or min(result.thumbnails))
            return replace(settings, head=[name], layer=None, view="map"), NEXT
        case Ranking() if (best := _best_link(result)).weight > 0:
            return replace(settings, head=[str(best.head)], layer=None, to=None), NEXT
        case Lesson(head=None):
            return replace(fresh, view="steps"), NEXT
        case History(shows_head=False):
            return replace(settings, head=[str(result.head)]), NEXT
        case HeadScores() if clearest := result.clearest():
            return replace(fresh, head=[str(clearest)]), NEXT
    return None, ""


def _best_link(ranking: Ranking) -> links.Link:
    return max((ranked[0] for ranked in ranking.rankings), key=lambda link: link.weight)


def first_on_page(explanation: AttentionExplanation) -> tuple[str, int | None]:
    """The matrix and the row that a web page opens on: those asked for, or the clearest."""
    match result := explanation.result:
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
            return maps.matrix_name(result.record, head), links.informative_query(
                result.record, head
            )
    return "", None


def on_first_slide(explanation: AttentionExplanation, screen: Screen) -> Lines:
    return []  # the maps show the text


def title(explanation: AttentionExplanation) -> str:
    name, tokens = explanation.given.model.name, explanation.given.prompt.text
    textless = isinstance(explanation.result, History) and not explanation.result.shows_head
    if explanation.view == "positions" or textless:
        return name
    return f"{name}: {_spelled(tokens, range(len(tokens)))[:TITLE_CHARACTERS]}"


def heading(explanation: AttentionExplanation, screen: Screen) -> Lines:
    given = explanation.given
    config, prompt, kind = given.config, given.prompt, explanation.kind
    size = f"{plural(count_layers(config, kind), 'layer')} × {plural(config.heads, 'head')}"
    which = {"cross": "cross-attention"}.get(kind, f"{kind} attention") if prompt.written else kind
    lines = screen.heading(
        given.model.name, f"{which}, {size}, {plural(len(prompt.text), 'token')}"
    )
    if explanation.view == "positions":  # which is the same for any text
        return screen.heading(given.model.name, f"a context of {config.context:,} tokens")
    if isinstance(explanation.result, History) and not explanation.result.shows_head:
        return screen.heading(given.model.name, f"{which}, {size}")
    known = len(prompt.text) - prompt.generated
    sentence = Text(_spelled(prompt.text, range(known)))
    new = _spelled(prompt.text, range(known, len(prompt.text)), strip=False)
    if prompt.written is not None:
        new = " → " + _spelled(prompt.written, range(len(prompt.written)))
    shown = screen.prose(Text.assemble(sentence, (new, theme.ACCENT)))
    # The text view spells it all out again, and the overview has to fit on one screen.
    brief = {"text": 1, "overview": 1 if screen.height < TALL else 2}
    most = 3 if new else brief.get(explanation.view, 3)
    if len(shown) > most:
        last = fitted(shown[most - 1] + " " + shown[most] + "…", screen.width)
        last.rstrip()
        shown = [*shown[: most - 1], last]
    if prompt.generated:
        shown += screen.caption(f"The model wrote the last {plural(prompt.generated, 'token')}.")
    return lines + shown


def _spelled(tokens: Tokens, part: range, strip: bool = True) -> str:
    """The text without the special tokens at its ends, unless others inside it show a layout."""
    own = [i for i in part if i not in tokens.markers]
    inner = range(own[0], own[-1] + 1) if own else []
    spelled = "".join(tokens.spellings[i] for i in (inner if len(inner) == len(own) else part))
    return visible(spelled.strip(" ") if strip else spelled)
