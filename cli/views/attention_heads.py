"""Scores for every head, and what happens when some heads are switched off."""

from collections.abc import Sequence

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Matrix, cells, framed, legend, numbered
from tfm.cli.views.ramps import Scale
from tfm.cli.views.screen import Lines, Screen, bar, label, paragraphs
from tfm.model.inspection.ablation import Ablation, Outcome
from tfm.model.inspection.heads import Head
from tfm.model.inspection.induction import CLEAR
from tfm.model.inspection.patterns import Scores

MAX_TABLE_ROWS = 32
KINDS = {"induction": "Induction", "previous": "Previous token", "duplicate": "Duplicate token"}
MEANINGS = {
    "induction": "weight on what followed the earlier copy",
    "previous": "on the token before",
    "duplicate": "on the earlier copy",
    "entropy": "spread, in bits",
    "distance": "how far it looks, in tokens",
    "sink": "share on special tokens and a decoder's first",
    "alignment": "one source token for each target token",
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
    sources = {"On random tokens given twice": KINDS.keys(), "On the text": MEANINGS.keys() - KINDS}
    captions = [
        f"{source}: " + "; ".join(f"{n}, {MEANINGS[n]}" for n in scores if n in names) + "."
        for source, names in sources.items()
        if names & scores.keys()
    ]
    if grids:
        captions.append("In each grid, layers run down and heads across.")
    key = legend(Scale(), screen) if grids else []
    return paragraphs(
        screen.beside(leaders),
        _table(scores, listed, screen) if listed else [],
        screen.beside(grids, gap=1),
        key + screen.caption(" ".join(captions)),
    )


def _leaders(name: str, scores: dict[Head, float]) -> Lines:
    ranked = sorted(scores, key=lambda head: -scores[head])
    clear = [head for head in ranked if scores[head] >= CLEAR]
    lines = [Text(f"{KINDS[name]} heads", theme.HEADING)]
    for head in clear[:6]:
        figures = (f"{head!s:>5}", f"bold {theme.ACCENT}"), f" {scores[head]:.2f} "
        lines.append(Text.assemble(*figures, bar(scores[head], 12)))
    if not clear:
        lines.append(Text(f"none reaches {CLEAR}"))
    if len(clear) > 6:
        lines.append(Text(f"and {len(clear) - 6} more", theme.MUTED))
    elif len(ranked) > len(clear):
        best = ranked[len(clear)]
        lines.append(
            Text(f"{'next' if clear else 'best'}: {best} at {scores[best]:.2f}", theme.MUTED)
        )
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
    detail = f"scale × {scale.top:g}" * (scale.top != 1) + f" first {shown}" * (shown < heads)
    margin = 1 + len(matrix.rows[-1])
    return screen.heading(name, detail) + framed([Text(ticks)], matrix.rows, body, margin)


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
    return f"{loss:.2f}" + (f" {loss - intact:+.2f}" if name != "nothing" else "")


def _guesses(name: str, outcome: Outcome, screen: Screen) -> Lines:
    rows = [[Text(label(token, 10)), Text(f"{p:.2f}"), bar(p, 6)] for token, p in outcome.top]
    return [Text(f"{name} off", theme.MUTED), *screen.table([], rows)]
