"""The text itself, shaded by what one word attends to, with the largest weights as bars."""

from collections.abc import Sequence

import numpy as np
from rich.cells import cell_len
from rich.style import Style
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.attention_map import MEASURES
from tfm.cli.views.heatmap import legend
from tfm.cli.views.ramps import Scale
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, bar, label, paragraphs
from tfm.model.inspection.links import Link, attention_of
from tfm.model.inspection.record import AttentionRecord
from tfm.model.inspection.tokens import Span, Tokens

BARS = 4
MAX_WORDS = 150  # more are windowed around the chosen word
MAX_OCCURRENCES = 6


def draw_text(
    record: AttentionRecord,
    panels: Sequence[tuple[str, str, np.ndarray]],
    spans: Sequence[Span],
    screen: Screen,
    reverse: bool = False,
) -> Lines:
    """For each panel (a title, a note and a map), each occurrence of the chosen word."""
    shown = spans[:MAX_OCCURRENCES] if screen.pool else spans
    sinks = [] if reverse else record.sinks
    blocks = []
    for title, note, matrix in panels:
        weights = [attention_of(matrix, span, reverse=reverse) for span in shown]
        scale = screen.weight_scale(np.delete(np.array(weights), sinks, axis=1))
        parts = [
            _occurrence(record, span, row, scale, screen, reverse)
            for span, row in zip(shown, weights, strict=True)
        ]
        key = legend(scale, screen, shades=False)
        blocks.append(screen.heading(title, note) + paragraphs(*parts) + key)
    captions = [
        "Shading shows the weight." if screen.palette else "Weights from 0.05 follow their word.",
        "Bars are whole words." * (len(record.columns.words) < len(record.columns)),
        "Unshaded words are masked." * (record.kind == "decoder" and screen.palette is not None),
        "A sink stays off the scale; its bar is its true weight." * bool(sinks),
        f"Only the first {len(shown)} of {len(spans)} occurrences are shown; WORD#N picks another."
        * (len(shown) < len(spans)),
        MEASURES[record.measure],
    ]
    return paragraphs(*blocks, screen.caption(" ".join(filter(None, captions))))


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
        start = min(max(0, tokens.word_at(centre) - MAX_WORDS * 3 // 4), len(words) - MAX_WORDS)
        words = words[start : start + MAX_WORDS]
        note = screen.caption(
            f"A window: positions {words[0][0]} to {words[-1][-1]} of {len(tokens)}. "
            "The bars cover all."
        )
    lines = [Text("  ")]
    for word in words:
        text = Text()
        for part in _whole_characters(tokens, word):
            weight = _total(weights, part, reverse)
            spelling = "".join(tokens.spellings[i] for i in part)
            style = Style(color=theme.MUTED)
            if part[0] in sinks:
                style = Style(color=theme.SECOND)
            elif not np.isnan(weight):
                style = screen.fill(weight, scale)
            if part[0] in chosen:
                style += Style(bold=True, underline=True)
            text.append(visible(spelling).replace("<|endoftext|>", "<eot>"), style)
        if screen.palette is None:
            text = _annotated(text, _total(np.nan_to_num(weights), word, reverse), word, chosen)
        _append(lines, text, min(screen.width, 100))
    return lines + note


def _whole_characters(tokens: Tokens, word: Span) -> list[Span]:
    """A word's tokens, with those that end inside a character joined to the next."""
    parts: list[Span] = [[]]
    for position in word:
        parts[-1].append(position)
        if tokens.spellings[position].strip():
            parts.append([])
    return [part for part in parts if part]


def _annotated(text: Text, weight: float, word: Span, chosen: Span) -> Text:
    plain = text.plain
    if set(word) & set(chosen):
        body = plain.lstrip(" ")
        plain = f"{plain[: len(plain) - len(body)]}*{body}*"
    return Text(plain + (f"({weight:.2f})" if weight >= 0.05 else ""))


def _append(lines: Lines, word: Text, width: int) -> None:
    if lines[-1].cell_len + word.cell_len > width and lines[-1].plain.strip():
        lines.append(Text("  "))
    if lines[-1].cell_len + word.cell_len <= width:
        lines[-1].append_text(word)
        return
    for i, character in enumerate(word.plain):  # a word longer than a line
        if cell_len(lines[-1].plain + character) > width:
            lines.append(Text("  "))
        lines[-1].append_text(word[i : i + 1])


def _total(weights: np.ndarray, span: Span, reverse: bool) -> float:
    """As keys a word's tokens add up. As queries each has a whole row, so they are averaged."""
    return float(weights[span].mean() if reverse else weights[span].sum())


def _bars(
    tokens: Tokens, weights: np.ndarray, sinks: list[int], screen: Screen, reverse: bool
) -> Lines:
    words = [rest for word in tokens.words if (rest := [i for i in word if i not in sinks])]
    ranked = sorted(words, key=lambda word: -_total(weights, word, reverse))
    top = ranked[:1] + [w for w in ranked[1:BARS] if _total(weights, w, reverse) >= 0.01]
    rows = []
    for word in top + [[sink] for sink in sinks[:3] if weights[sink] >= 0.005]:
        weight, sunk = _total(weights, word, reverse), word[0] in sinks
        colour = theme.SECOND if sunk else theme.ACCENT
        rows.append(
            [
                Text("  " + label(tokens.title(word), 14), colour if sunk else ""),
                Text(f"{weight:.2f}"),
                Text(
                    bar(weight, min(40, screen.width - 30)).plain.rstrip() + " sink" * sunk, colour
                ),
            ]
        )
    return screen.table([], rows, right=">")


def draw_ranking(
    record: AttentionRecord, rankings: Sequence[Sequence[Link]], screen: Screen
) -> Lines:
    """For each pair of words, the heads that link them most."""
    blocks = []
    for links in rankings[:MAX_OCCURRENCES]:
        query, key = links[0].query, links[0].key
        title = f"{label(record.rows.name(query))} → {label(record.columns.name(key))}"
        if not record.allowed[query[-1], key[0]]:
            why = "No head can make this link: the mask hides later tokens."
            blocks.append(screen.heading(title) + screen.narrowed(36).caption(why))
            continue
        rows = [
            [Text(str(x.head), "bold"), Text(f"{x.weight:.2f}"), bar(x.weight, 20)]
            for x in links[:5]
        ]
        median = float(np.median([link.weight for link in links]))
        rows.append([Text("median", theme.MUTED), Text(f"{median:.2f}", theme.MUTED), Text()])
        blocks.append(screen.heading(title) + screen.table([], rows, right=">"))
    caution = "One head was searched. Leave out --head to rank them all."
    if len(record.weights) > 1:
        caution = (
            f"{len(record.weights)} heads were searched. Among many, some link any two words by "
            "chance, so try other sentences before you trust one."
        )
    if len(rankings) > MAX_OCCURRENCES:
        caution += f" Only {MAX_OCCURRENCES} of {len(rankings)} pairs are shown; WORD#N picks one."
    caution = f"{caution} {MEASURES[record.measure]}".strip()
    return paragraphs(screen.beside(blocks), screen.caption(caution))
