"""Scores for every head, and what happens when some heads are switched off."""

from collections.abc import Sequence

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Matrix, cells, legend, numbered
from tfm.cli.views.ramps import Scale
from tfm.cli.views.screen import Lines, Screen, bar, label, paragraphs
from tfm.model.inspection.ablation import Ablation, Outcome
from tfm.model.inspection.heads import Head
from tfm.model.inspection.induction import CLEAR
from tfm.model.inspection.patterns import Scores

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


def draw_scores(scores: Scores, chosen: Sequence[Head], screen: Screen) -> Lines:
    scores = {name: scores[name] for name in MEANINGS if scores.get(name)}
    everyone = list(scores["entropy"])
    leaders = [_leaders(name, scores[name]) for name in KINDS if name in scores]
    small = len(everyone) <= MAX_TABLE_ROWS
    grids = [_grid(name, values, screen) for name, values in scores.items() if not small]
    listed = chosen or everyone * small
    meanings = [
        line
        for name in scores
        for line in screen.prose(f"{name}: {MEANINGS[name]}", theme.MUTED, indent=2)
    ]
    probed = "The first three are measured on random tokens given twice, the rest on the text. "
    caption = probed * bool(
        leaders
    ) + "Layers run down and heads across; the legend is a share of each grid's range." * bool(
        grids
    )
    return paragraphs(
        screen.beside(leaders, gap=2),
        _table(scores, listed, screen) if listed else [],
        screen.beside(grids, gap=1),
        (legend(Scale(), screen) if grids else [])
        + meanings
        + (screen.caption(caption.strip()) if caption else []),
    )


def _leaders(name: str, scores: dict[Head, float]) -> Lines:
    """The heads of this kind, if any, then in grey those that come nearest."""
    ranked = sorted(scores, key=lambda head: -scores[head])
    clear = sum(round(score, 2) >= CLEAR for score in scores.values())
    lines = [Text.assemble((f"{KINDS[name]} heads", theme.HEADING), f": {clear or 'none'}")]
    for place, head in enumerate(ranked[: min(max(3, clear + 1), MAX_LEADERS)]):
        colour = theme.ACCENT if place < clear else theme.MUTED
        if place == clear:
            lines.append(Text(f"  under {CLEAR}:", theme.MUTED))
        figures = f"{head!s:>5} {scores[head]:.2f} "
        lines.append(Text.assemble((figures, colour), bar(scores[head], 12, colour)))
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
    detail = f"0 to {scale.top:g}" + f", first {shown}" * (shown < heads)
    margin = len(matrix.rows[-1])
    rows = [
        Text.assemble((layer.rjust(margin), theme.MUTED), line)
        for layer, line in zip(matrix.rows, body, strict=True)
    ]
    return [*screen.heading(name, detail), Text(" " * margin + ticks, theme.MUTED), *rows]


def draw_ablation(ablation: Ablation, screen: Screen) -> Lines:
    outcomes = [ablation.intact, ablation.ablated, *ablation.controls]
    names = ["nothing", "chosen"] + ["random"] * len(ablation.controls)
    columns = {"loss": "loss on the text", "repeat_loss": "on a repeat"}
    if screen.width < 60:
        columns = {"loss": "text", "repeat_loss": "repeat"}
    columns = {k: v for k, v in columns.items() if getattr(ablation.intact, k) is not None}
    rows = []
    for name, outcome in zip(names, outcomes, strict=True):
        style = f"bold {theme.ACCENT}" if outcome is ablation.ablated else ""
        losses = [_loss(getattr(outcome, k), getattr(ablation.intact, k), name) for k in columns]
        heads = " ".join(map(str, outcome.heads))
        rows.append(
            [Text(name, style), *(Text(x, style) for x in losses), Text(heads, theme.MUTED)]
        )
    table = screen.table(["off", *columns.values(), "heads"], rows)
    guesses = [_guesses(n, o, screen) for n, o in zip(names[:3], outcomes, strict=False)]
    captions = [
        "A head is switched off by zeroing its output. Loss is in nats a token; lower is better.",
        "The repeat is the second copy of a run of random tokens." * ("repeat_loss" in columns),
        "Random heads come from the same layers."
        if ablation.controls
        else "These layers have too few other heads to draw random ones from.",
    ]
    return paragraphs(
        screen.heading("Switching heads off") + table,
        screen.heading("Top predictions", label(ablation.place, 60)) + screen.beside(guesses, 2),
        screen.caption(" ".join(filter(None, captions))),
    )


def _loss(loss: float, intact: float, name: str) -> str:
    return f"{loss:.2f}" + (f" {loss - intact:+z.2f}" if name != "nothing" else "")


def _guesses(name: str, outcome: Outcome, screen: Screen) -> Lines:
    rows = [[Text(label(token, 10)), Text(f"{p:.2f}"), bar(p, 6)] for token, p in outcome.top]
    return [Text(f"{name} off", theme.MUTED), *screen.table([], rows)]
