"""Scores for every head: the leaders of each known kind, then a table or a grid of all."""

from collections.abc import Sequence

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Matrix, cells, legend, numbered
from tfm.cli.views.ramps import Scale
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Lines, Screen, bar, paragraphs
from tfm.model.inspection.attention.patterns import Scores
from tfm.model.inspection.attention.scores import CLEAR, HeadScores
from tfm.model.inspection.heads import Head

MAX_TABLE_ROWS = 32
MAX_LEADERS = 8
KINDS = {"induction": "Induction", "previous": "Previous token", "duplicate": "Duplicate token"}
MEANINGS = {
    "induction": "weight on what followed the token's earlier copy",
    "previous": "weight on the token before",
    "duplicate": "weight on the earlier copy",
    "entropy": "how widely attention is spread, in bits",
    "distance": "how far it looks, in tokens",
    "sink": "weight on special tokens, and on a decoder's first token",
    "alignment": "how well each target token picks its own source token",
}


def score_matrix(name: str, scores: dict[Head, float]) -> Matrix:
    layers, heads = (1 + max(side) for side in zip(*scores, strict=True))
    values = np.array([[scores[Head(i, j)] for j in range(heads)] for i in range(layers)])
    return Matrix(name, values.astype(np.float32), numbered(layers), numbered(heads))


def matrices(heads: HeadScores) -> list[Matrix]:
    return [score_matrix(name, values) for name, values in heads.scores.items() if values]


def slides(heads: HeadScores, screen: Screen) -> list[Slide]:
    scores = {name: heads.scores[name] for name in MEANINGS if heads.scores.get(name)}
    everyone = list(scores["entropy"])
    small = len(everyone) <= (screen.height - 2 if screen.slide else MAX_TABLE_ROWS)
    listed = heads.chosen or (everyone if small else [])
    groups = {
        "on random tokens given twice": [name for name in scores if name in KINDS],
        "on this text": [name for name in scores if name not in KINDS],
    }
    parts = []
    if leaders := [_leaders(name, scores[name]) for name in KINDS if name in scores]:
        meanings = _meanings(list(KINDS), screen) if screen.slide else []
        lines = paragraphs(screen.beside(leaders, gap=2), meanings)
        parts.append(Slide("Heads of known kinds", lines, "found with random tokens given twice"))
    if listed:
        lines = _table(scores, listed, screen)
        parts.append(Slide("Scores", lines + _meanings(list(scores) if small else [], screen)))
    for where, names in groups.items():
        if names and not small:
            grids = screen.beside([_grid(name, scores[name], screen) for name in names], gap=1)
            relative = screen.caption(
                "as a share of each grid's range" if "entropy" in names else ""
            )
            key = screen.flow(legend(Scale(), screen) + relative)
            lines = grids + key + _meanings(names, screen)
            parts.append(Slide(f"Scores {where}", lines, "layers run down, and heads across"))
    return parts


def _meanings(names: Sequence[str], screen: Screen) -> Lines:
    sentences = (f"{name}: {MEANINGS[name]}" for name in names)
    return [line for text in sentences for line in screen.prose(text, theme.MUTED, indent=2)]


def _leaders(name: str, scores: dict[Head, float]) -> Lines:
    """The heads of this kind, if any, then in grey those that come nearest."""
    ranked = sorted(scores, key=lambda head: -scores[head])
    clear = sum(round(score, 2) >= CLEAR for score in scores.values())
    lines = [Text.assemble((f"{KINDS[name]} heads", theme.HEADING), f": {clear or 'none'}")]
    for place, head in enumerate(ranked[: min(max(3, clear + 1), MAX_LEADERS)]):
        colour = theme.ACCENT if place < clear else theme.MUTED
        if place == clear:
            lines.append(Text(f"under {CLEAR}:", theme.MUTED))
        score = (f" {scores[head]:.2f}", colour)
        lines.append(Text.assemble(f"head {head!s:<5} ", bar(scores[head], 9, colour), score))
    return lines


def _scale(name: str, scores: dict[Head, float]) -> Scale:
    is_share = name not in ("entropy", "distance")
    return Scale() if is_share else Scale.covering(np.array(list(scores.values())))


def _table(scores: Scores, heads: Sequence[Head], screen: Screen) -> Lines:
    wide = screen.width >= 7 + 11 * len(scores)
    width = 11 if wide else 5
    header = "".join((name if wide else name[:4]).rjust(width - 1) + " " for name in scores)
    lines = [Text(f" head {header}".rstrip(), theme.MUTED)]
    scales = {name: _scale(name, values) for name, values in scores.items()}
    for head in heads:
        line = Text.assemble((f"{head!s:>5} ", "bold"))
        for name, values in scores.items():
            digits = f"{values[head]:.2f}"[:4].rstrip(".")
            line.append(f"{digits:>{width - 1}} ", screen.fill(values[head], scales[name]))
        lines.append(line)
    return lines


def _grid(name: str, scores: dict[Head, float], screen: Screen) -> Lines:
    matrix, scale = score_matrix(name, scores), _scale(name, scores)
    heads = len(matrix.columns)
    width = 2 if 3 + 2 * heads <= screen.width else 1
    shown = min(heads, screen.width - 4)
    ticks = "".join(str(i).ljust(4 * width) for i in range(0, shown - 1, 4)).rstrip()
    body = cells(matrix.values[:, :shown], scale, screen, width)
    detail = f"0 to {scale.top:g}" + (f", first {shown}" if shown < heads else "")
    margin = len(matrix.rows[-1])
    rows = [
        Text.assemble((layer.rjust(margin), theme.MUTED), line)
        for layer, line in zip(matrix.rows, body, strict=True)
    ]
    return [*screen.heading(name, detail), Text(" " * margin + ticks, theme.MUTED), *rows]
