"""The tracing view: maps of where a restored state brings a fact back."""

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Matrix, grid, numbered
from tfm.cli.views.prediction import parts
from tfm.cli.views.prediction.parts import FOR, MATTERS, chance
from tfm.cli.views.ramps import Scale
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Screen, label
from tfm.model.inspection.prediction.tracing import POINTS, SAMPLES, Tracing
from tfm.model.inspection.prediction.tracing_facts import LAST_OF_SUBJECT

NAMES = {"residual": "the residual stream", "mlp": "the MLPs", "attention": "attention"}
MOST_ROWS = 16  # tokens in a map
PALEST_TOP = 0.2  # the colours reach at least this share, so that noise stays pale


def slides(tracing: Tracing, screen: Screen) -> list[Slide]:
    screen = screen.for_large_letters()
    if not tracing.needs_the_subject:
        return [_noise(tracing, screen)]
    found = [_noise(tracing, screen), *(_map(tracing, kind, screen) for kind in POINTS)]
    return found if len(tracing.traces) == 1 else [*found, _early_site(tracing, screen)]


def matrices(tracing: Tracing) -> list[Matrix]:
    corrupted = tracing.probabilities.mean["corrupted"]
    maps = {kind: corrupted + tracing.gains(kind) for kind in POINTS}
    if len(tracing.traces) > 1:
        maps |= {f"{kind} spread": tracing.spread(kind) for kind in POINTS}
    layers = [f"L{layer}" for layer in range(len(maps["residual"]))]
    return [Matrix(name, values, layers, tracing.columns) for name, values in maps.items()]


def _noise(tracing: Tracing, screen: Screen) -> Slide:
    chances, facts = tracing.probabilities, [trace.fact for trace in tracing.traces]
    answer, subject = parts.the_answer([fact.case for fact in facts]), "the subject"
    if len(facts) == 1:
        words = "".join(facts[0].case.prompt.text.spellings[i] for i in facts[0].subject)
        subject = f'"{label(words, 24)}"'
    rows = [
        parts.chance_bar("as written", [trace.clean for trace in tracing.traces]),
        parts.chance_bar("with noise", [trace.corrupted for trace in tracing.traces]),
    ]
    clean, corrupted = (chance(chances.mean[run]) for run in ("clean", "corrupted"))
    title = f"Noise on {subject} takes {answer} from {clean} to {corrupted}"
    if not tracing.needs_the_subject:
        caption = (
            "The noise takes too little away, so there is nothing to trace. Choose a fact that "
            "the model is surer of, or a subject that decides the answer."
        )
    else:
        caption = "Each map puts one clean state back, and shows how much of the answer returns."
    return Slide(
        title,
        screen.bars(rows, 24),
        f"mean of {len(facts)} facts" if len(facts) > 1 else "",
        caption=caption,
        note=f"Means of {SAMPLES} samples of noise. {parts.spread_note(chances)}".strip(),
    )


def _map(tracing: Tracing, kind: str, screen: Screen) -> Slide:
    shares, names = tracing.shares(kind), [label(name, 22) for name in tracing.columns]
    shown, subject, traced = list(range(len(names))), list[int](), len(names)
    if len(tracing.traces) == 1:
        fact = tracing.traces[0].fact
        ranked = sorted(fact.traced, key=lambda i: (i not in fact.subject, -shares[:, i].max()))
        shown, subject, traced = sorted(ranked[:MOST_ROWS]), fact.subject, len(fact.traced)
    rows = [label(names[i], 12) + "*" if i in subject else names[i] for i in shown]
    matrix = Matrix(kind, shares[:, shown].T, rows, numbered(len(shares)))  # as in the paper
    what = "after each layer"
    if kind != "residual":
        what = f"in {tracing.window} layers around each" if tracing.window > 1 else "in each layer"
    note = "* is the subject. " if subject and kind == "residual" else ""
    return Slide(
        _headline(tracing, kind),
        grid(matrix, _scale(tracing), screen, "layer"),
        caption=f"Percent of the lost probability that returns, with {NAMES[kind]} restored at "
        f"one token, {what}.",
        note=(note + parts.positions_that_fit(len(shown), traced)).strip(),
    )


def _telling_shares(tracing: Tracing, kind: str) -> np.ndarray:
    """Without the late residual stream, which in the end always restores everything."""
    shares = tracing.shares(kind)
    return shares[: max(1, len(shares) // 2)] if kind == "residual" else shares


def _scale(tracing: Tracing) -> Scale:
    """One for all three maps, so that they compare."""
    most = max(_telling_shares(tracing, kind).max() for kind in POINTS)
    return Scale.covering(np.clip([most], PALEST_TOP, 1))


def _headline(tracing: Tracing, kind: str) -> str:
    shares = _telling_shares(tracing, kind)
    layer, column = np.unravel_index(shares.argmax(), shares.shape)
    name, place = parts.capitalised(NAMES[kind]), f"the {tracing.columns[column]}"
    if len(tracing.traces) == 1:
        place = f'"{label(tracing.traces[0].fact.case.prompt.text.title([int(column)]))}"'
    if shares.max() < MATTERS:
        where = "in an early layer" if kind == "residual" else "at one token"
        return f"{name} {where}: less than {MATTERS:.0%} returns"
    if kind == "residual":
        return f"Early on, the stream restores most at {place}: {shares.max():.0%} in layer {layer}"
    verb = "restore" if kind == "mlp" else "restores"
    where = "around" if tracing.window > 1 else "in"
    return f"{name} {verb} most at {place}: {shares.max():.0%} {where} layer {layer}"


def _early_site(tracing: Tracing, screen: Screen) -> Slide:
    column, rows = tracing.columns.index(LAST_OF_SUBJECT), []
    for kind in POINTS:
        shares = tracing.shares(kind)[:, column]
        layer = int(shares.argmax())
        spread = tracing.spread(kind)[layer, column] / tracing.lost
        figure = Text.assemble(f"{shares[layer]:z.0%}", (f" ±{spread:.0%}", theme.MUTED))
        name = f"{NAMES[kind].removeprefix('the ')}, layer {layer}"
        rows.append((name, figure, shares[layer], FOR))
    verdict = "appears" if tracing.has_early_site else "does not appear"
    return Slide(
        f"The paper's early site {verdict} in these {len(tracing.traces)} facts",
        screen.bars(rows, 20),
        caption="The most that the subject's last token restores. Meng et al. found that it "
        "does so early, and through the MLPs more than through attention.",
    )
