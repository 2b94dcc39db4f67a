"""A classifier's confusion matrix, and the errors that it was most sure of."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import cells
from tfm.cli.views.ramps import Scale
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, fitted, label, paragraphs
from tfm.model.evaluation.scores import Scores
from tfm.tokenizer.tokenizer import Tokenizer

_MOST_CLASSES = 14  # of more, those that are most often mistaken for each other are drawn
_LONGEST_NAME = 32
_ERRORS_SHOWN = 5


def confusion(screen: Screen, scores: Scores, tokenizer: Tokenizer) -> Lines:
    counts, labels = np.array(scores["confusion"]), scores["labels"]
    errors = _errors(screen, scores["errors"])
    return paragraphs(_matrix(screen, counts, labels), errors)


def most_confused(counts: np.ndarray, most: int) -> list[int]:
    """The classes of the commonest mistakes, with those that are mixed up next to each other.

    >>> most_confused(np.array([[9, 0, 1], [0, 9, 4], [0, 3, 9]]), most=2)
    [1, 2]
    """
    mistakes = np.triu(counts + counts.T, k=1)
    chosen: list[int] = []
    for place in np.argsort(-mistakes, axis=None, kind="stable")[: np.count_nonzero(mistakes)]:
        pair = divmod(int(place), len(counts))
        new = [number for number in pair if number not in chosen]
        if len(chosen) + len(new) > most:
            break
        partners = [chosen.index(number) + 1 for number in pair if number in chosen]
        at = partners[0] if partners else len(chosen)
        chosen[at:at] = new
    return chosen or list(range(most))


def _matrix(screen: Screen, counts: np.ndarray, labels: Sequence[str]) -> Lines:
    cell = max(3, len(str(counts.max())) + 1)
    # The rest of a line is for a class's name, the column of other classes, and its recall.
    fitting = min(_MOST_CLASSES, max(2, (screen.width - 38) // cell))
    is_whole = len(labels) <= fitting
    shown = list(range(len(labels))) if is_whole else most_confused(counts, fitting)
    sizes, part = counts.sum(axis=1)[shown], counts[np.ix_(shown, shown)]
    names = [label(labels[number], _LONGEST_NAME) for number in shown]

    # Columns have their classes' names if all fit, and otherwise the numbers of their rows.
    longest = max(Text(name).cell_len for name in names)
    named = [max(cell, Text(name).cell_len + 2) for name in names]
    if is_whole and longest + sum(named) + 10 <= screen.width:
        heads, widths = list(names), named
    else:
        heads, widths = [str(row + 1) for row in range(len(shown))], [cell] * len(shown)
        names = [f"{head:>2} {name}" for head, name in zip(heads, names, strict=True)]
    if not is_whole:
        part = np.column_stack([part, sizes - part.sum(axis=1)])
        heads, widths = [*heads, "rest"], [*widths, max(cell, 6)]
    margin = min(max(Text(name).cell_len for name in names), screen.width - sum(widths) - 9)

    padding = " " if screen.palette else ""  # as `cells` pads its numbers
    header = Text(" " * (margin + 1), theme.MUTED)
    for head, width in zip(heads, widths, strict=True):
        header += fitted(Text(head + padding), width, right=True)
    lines = [header + "  recall"]
    for row, (name, size) in enumerate(zip(names, sizes, strict=True)):
        recall = f"{part[row, row] / size:.0%}" if size else "-"
        # The square root gives a few mistakes a colour that can be seen beside the diagonal's.
        scale = Scale(top=max(1, size) ** 0.5)
        (numbers,) = cells(part[row : row + 1] ** 0.5, scale, screen, widths, _count)
        lines.append(Text.assemble(fitted(Text(name), margin), " ", numbers, recall.rjust(8)))

    detail = "each row is a true label, and each column what the model said"
    caption = ""
    if not is_whole:
        caption = f"{len(shown)} of the {len(labels):,} classes"
        if counts.trace() < counts.sum():
            caption += ": those most often mixed up"
        caption += ". --json has them all."
    return [*screen.heading("Confusion", detail), *lines, *screen.caption(caption)]


def _count(root: float) -> str:
    return str(round(root**2)) if root else "·"


def _errors(screen: Screen, errors: Sequence[dict[str, Any]]) -> Lines:
    if not errors:
        return []
    lines = screen.heading("Most confident errors", "check these rows: often the label is wrong")
    for error in errors[:_ERRORS_SHOWN]:
        text = Text(visible(" ".join(error["text"][:500].split())))
        text.truncate(screen.width - 6, overflow="ellipsis")
        verdict = Text.assemble(
            (label(error["predicted"], _LONGEST_NAME), theme.ACCENT),
            (", but labelled ", theme.MUTED),
            (label(error["label"], _LONGEST_NAME), theme.SECOND),
            (f" ({visible(error['where'].rpartition(', ')[2])})", theme.MUTED),
        )
        lines.append(Text.assemble(f"{error['probability']:4.0%}  ", text))
        lines += [Text(" " * 6) + line for line in screen.narrowed(screen.width - 6).prose(verdict)]
    return lines
