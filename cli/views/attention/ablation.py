"""What a model loses when some heads are switched off: first one answer, then the loss."""

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Lines, Screen, bar, label, paragraphs
from tfm.model.inspection.attention.ablation import Ablation, Outcome

MOST_NAMED = 3  # heads in the headline; more are counted


def matrices(ablation: Ablation) -> list[Matrix]:
    outcomes = [ablation.intact, ablation.ablated, *ablation.controls]
    losses = np.array([[x.loss, x.repeat_loss] for x in outcomes], dtype=np.float32)  # None: NaN
    names = [" ".join(map(str, outcome.heads)) or "intact" for outcome in outcomes]
    return [Matrix("ablation", losses, names, ["loss", "repeat_loss"], ~np.isnan(losses))]


def slides(ablation: Ablation, screen: Screen) -> list[Slide]:
    outcomes = [ablation.intact, ablation.ablated, *ablation.controls]
    names = ["nothing", "chosen"] + ["random"] * len(ablation.controls)
    colours = [theme.ACCENT, theme.SECOND] + [theme.MUTED] * len(ablation.controls)
    columns = {"loss": "loss on the text", "repeat_loss": "on a repeat"}
    if screen.width < 60:
        columns = {"loss": "text", "repeat_loss": "repeat"}
    columns = {k: v for k, v in columns.items() if getattr(ablation.intact, k) is not None}
    rows = []
    for name, outcome in zip(names, outcomes, strict=True):
        style = f"bold {theme.SECOND}" if outcome is ablation.ablated else ""
        losses = [_loss(getattr(outcome, k), getattr(ablation.intact, k), name) for k in columns]
        heads = " ".join(map(str, outcome.heads))
        rows.append(
            [Text(name, style), *(Text(x, style) for x in losses), Text(heads, theme.MUTED)]
        )
    table = screen.table(["off", *columns.values(), "heads"], rows)
    guesses = [_guesses(n, o, screen) for n, o in zip(names[:3], outcomes, strict=False)]
    repeat = (
        "The repeat is the second copy of a run of random tokens. "
        if "repeat_loss" in columns
        else ""
    )
    controls = "Random heads come from the same layers."
    if not ablation.controls:
        controls = "These layers have too few other heads to draw random ones from."
    heads_off = ablation.ablated.heads
    off = (
        " ".join(map(str, heads_off)) if len(heads_off) <= MOST_NAMED else f"{len(heads_off)} heads"
    )
    before, after = (_chance(x.answer_probability) for x in outcomes[:2])
    chances = [
        (f"{name} off", _chance(x.answer_probability), x.answer_probability, colour)
        for name, x, colour in zip(names, outcomes, colours, strict=True)
    ]
    answer = Slide(
        f"With {off} off, '{label(ablation.answer)}' goes from {before} to {after}",
        paragraphs(screen.bars(chances, 30), screen.beside(guesses, 2)),
        f"as the prediction {label(ablation.place, 60)}",
    )
    if not columns:
        return [answer, Slide("", [], note=controls)]
    how = "A head is switched off by zeroing its output. Loss is in nats a token; lower is better."
    return [answer, Slide("The loss", table, text=f"{how} {repeat}{controls}")]


def _chance(probability: float) -> str:
    """Near 0% and 100% it has more digits, since a small change is all that there can be."""
    if 0.985 <= probability < 0.9995:
        return f"{probability:.1%}"
    if probability >= 0.095 or probability < 1e-5:
        return f"{probability:.0%}"
    return f"{100 * probability:.2g}%"


def _loss(loss: float, intact: float, name: str) -> str:
    return f"{loss:.2f}" + (f" {loss - intact:+z.2f}" if name != "nothing" else "")


def _guesses(name: str, outcome: Outcome, screen: Screen) -> Lines:
    rows = [[Text(label(token, 10)), Text(f"{p:.2f}"), bar(p, 6)] for token, p in outcome.top]
    return [Text(f"likeliest, {name} off", theme.MUTED), *screen.table([], rows)]
