"""The text itself, shaded by what one word attends to, with the largest weights as bars."""

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.attention.maps import MEASURES, head_name
from tfm.cli.views.facts import plural
from tfm.cli.views.heatmap import legend
from tfm.cli.views.ramps import Scale
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Lines, Screen, bar, label, paragraphs
from tfm.cli.views.shading import shaded_text
from tfm.model.inspection.attention.links import attention_of
from tfm.model.inspection.attention.record import AttentionRecord
from tfm.model.inspection.attention.weights import MAX_OCCURRENCES, Ranking, WordAttention
from tfm.model.inspection.tokens import Span, Tokens

BARS = 4
MAX_WORDS = 150  # more are windowed around the chosen word
ON_A_SLIDE = 2  # occurrences


def slides(result: WordAttention | Ranking, screen: Screen) -> list[Slide]:
    return _ranking(result, screen) if isinstance(result, Ranking) else _word(result, screen)


def _word(word: WordAttention, screen: Screen) -> list[Slide]:
    """For each head, each occurrence of the chosen word."""
    record, reverse = word.record, word.reverse
    shown = word.spans[:MAX_OCCURRENCES] if screen.pool else word.spans
    sinks = [] if reverse else record.sinks
    at_once = ON_A_SLIDE if screen.slide else len(shown)
    parts = []
    for title, note, matrix in _shown_heads(word):
        rows = [attention_of(matrix, span, reverse=reverse) for span in shown]
        scale = screen.weight_scale(np.delete(np.array(rows), sinks, axis=1))
        for start in range(0, len(shown), at_once):
            group = list(zip(shown, rows, strict=True))[start : start + at_once]
            blocks = [_occurrence(record, *each, scale, screen, reverse) for each in group]
            lines = paragraphs(*blocks) + legend(scale, screen, shades=False)
            claims = [_strongest(word, *each, sinks) for each in group]
            claim = f": {', '.join(claims)}" if screen.slide else ""
            parts.append(Slide(title + claim, lines, note))
    notes = [
        "Shading shows the weight." if screen.palette else "Weights from 0.05 follow their word."
    ]
    if len(record.columns.words) < len(record.columns):
        notes.append("Bars are whole words.")
    if record.kind == "decoder" and screen.palette:
        notes.append("Unshaded words are masked.")
    if sinks:
        notes.append("A sink stays off the scale; its bar is its true weight.")
    if len(shown) < len(word.spans):
        count = f"{len(shown)} of {len(word.spans)}"
        notes.append(f"Only the first {count} occurrences are shown; WORD#N picks another.")
    return [*parts, Slide("", screen.caption(*notes, MEASURES[record.measure]))]


def _shown_heads(word: WordAttention) -> list[tuple[str, str, np.ndarray]]:
    """A title, a note and a map for each head that is shown."""
    weights, note = word.record.weights, ""
    if word.runners_up is not None:
        note = f"the clearest link of {plural(1 + len(word.runners_up), 'head')}"
        note += f"; then {', '.join(map(str, word.runners_up[:3]))}" if word.runners_up else ""
    shown = [(head_name(head), note, weights[head]) for head in word.heads]
    if not word.with_mean:
        return shown
    mean = np.asarray(sum(weights.values())) / len(weights)
    return [("All heads", f"the mean of {len(weights)}", mean), *shown]


def _strongest(word: WordAttention, span: Span, weights: np.ndarray, sinks: list[int]) -> str:
    """The longest bar, in words. That may be a sink's."""
    rows, columns = word.record.rows, word.record.columns
    others = rows if word.reverse else columns
    bars = _ranked_words(others, weights, sinks, word.reverse) + [[sink] for sink in sinks]
    best = max(bars, key=lambda other: _total(weights, other, word.reverse))
    query, key = (best, span) if word.reverse else (span, best)
    weight = _total(weights, best, word.reverse)
    return f"'{label(rows.title(query))}' looks at '{label(columns.title(key))}' ({weight:.0%})"


def _occurrence(
    record: AttentionRecord,
    span: Span,
    weights: np.ndarray,
    scale: Scale,
    screen: Screen,
    reverse: bool,
) -> Lines:
    own, others = (record.columns, record.rows) if reverse else (record.rows, record.columns)
    sinks = [] if reverse else record.sinks
    allowed = attention_of(record.allowed, span, reverse=reverse) > 0
    name = (label(own.name(span), 24), f"bold {theme.ACCENT}")
    title = Text.assemble(name, " is looked at by" if reverse else " looks at")
    chosen = span if record.kind != "cross" else []
    shaded = np.where(allowed, weights, np.nan)
    sentence = _sentence(others, shaded, chosen, sinks, scale, screen, reverse)
    return screen.prose(title) + sentence + _bars(others, weights, sinks, screen, reverse)


def _sentence(
    tokens: Tokens,
    weights: np.ndarray,
    chosen: Span,
    sinks: list[int],
    scale: Scale,
    screen: Screen,
    reverse: bool,
) -> Lines:
    words, note = tokens.words, []
    if len(words) > MAX_WORDS and screen.pool:
        centre = chosen[0] if chosen else int(np.nanargmax(weights))
        words = tokens.words_around(centre, MAX_WORDS)
        note = screen.caption(
            f"A window: positions {words[0][0]} to {words[-1][-1]} of {len(tokens)}. "
            "The bars cover all."
        )
    shaded = shaded_text(
        tokens, weights, scale, screen, chosen=chosen, apart=sinks, averaged=reverse, words=words
    )
    return shaded + note


def _total(weights: np.ndarray, span: Span, reverse: bool) -> float:
    """As keys a word's tokens add up. As queries each has a whole row, so they are averaged."""
    return float(weights[span].mean() if reverse else weights[span].sum())


def _ranked_words(
    tokens: Tokens, weights: np.ndarray, sinks: list[int], reverse: bool
) -> list[Span]:
    words = [rest for word in tokens.words if (rest := [i for i in word if i not in sinks])]
    return sorted(words, key=lambda word: -_total(weights, word, reverse))


def _bars(
    tokens: Tokens, weights: np.ndarray, sinks: list[int], screen: Screen, reverse: bool
) -> Lines:
    ranked = _ranked_words(tokens, weights, sinks, reverse)
    top = ranked[:1] + [w for w in ranked[1:BARS] if _total(weights, w, reverse) >= 0.01]
    rows = []
    for word in top + [[sink] for sink in sinks[:3] if weights[sink] >= 0.005]:
        weight, sunk = _total(weights, word, reverse), word[0] in sinks
        colour = theme.SECOND if sunk else theme.ACCENT
        name = Text("  " + label(tokens.title(word), 14), colour if sunk else "")
        length = bar(weight, min(40, screen.width - 30)).plain.rstrip()
        rows.append(
            [name, Text(f"{weight:.2f}"), Text(f"{length} sink" if sunk else length, colour)]
        )
    return screen.table([], rows, right=">")


def _ranking(ranking: Ranking, screen: Screen) -> list[Slide]:
    """For each pair of words, the heads that link them most."""
    record, rankings, blocks = ranking.record, ranking.rankings, []
    for links in rankings[:MAX_OCCURRENCES]:
        query, key = links[0].query, links[0].key
        title = f"{label(record.rows.name(query))} → {label(record.columns.name(key))}"
        if not record.allowed[query[-1], key[0]]:
            why = "No head can make this link: the mask hides later tokens."
            blocks.append(screen.heading(title) + screen.narrowed(36).caption(why))
            continue
        rows = [(str(x.head), f"{x.weight:.2f}", x.weight, theme.ACCENT) for x in links[:5]]
        median = float(np.median([link.weight for link in links]))
        rows.append(("median", f"{median:.2f}", median, theme.MUTED))
        blocks.append(screen.heading(title) + screen.bars(rows, 20))
    caution = "One head was searched. Leave out --head to rank them all."
    if len(record.weights) > 1:
        caution = (
            f"{len(record.weights)} heads were searched. Among many, some link any two words by "
            "chance, so try other sentences before you trust one."
        )
    if len(rankings) > MAX_OCCURRENCES:
        caution += f" Only {MAX_OCCURRENCES} of {len(rankings)} pairs are shown; WORD#N picks one."
    lines = paragraphs(screen.beside(blocks), screen.caption(caution, MEASURES[record.measure]))
    return [Slide("Which heads link these words?", lines)]
