"""A two-layer model learns to copy, by growing a previous-token head and an induction head.

The circuit is that of Olsson et al. (2022), "In-context learning and induction heads".
"""

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType

from tfm.cli.demos.data import CHARACTERS, repeating_lines
from tfm.cli.demos.tour import Tour, beside
from tfm.cli.views import theme
from tfm.cli.views.attention.history import onset_in_words, stacked_charts
from tfm.model.inspection.attention.ablation import ablate
from tfm.model.inspection.attention.history import PARTIAL, History, as_curves, head_history
from tfm.model.inspection.attention.patterns import Scores
from tfm.model.inspection.attention.scores import score_heads
from tfm.model.inspection.heads import Head
from tfm.model.inspection.settings import AttentionSettings
from tfm.model.inspection.view import ViewInput
from tfm.model.storage.loading import load_model
from tfm.model.storage.snapshots import kept_steps

CONTEXT = 48
ROWS = 24  # lines in a step
STEPS = 400  # the heads form at about step 110, and the rest makes them sharp
SETTINGS: dict[str, Any] = {
    "input_format": "lines",
    "vocab_size": 257,  # a token for each character
    "context": CONTEXT,
    "width": 64,
    "heads": 2,
    "ff_width": 64,  # copying needs no feed-forward network, so a small one saves time
    "tie_embeddings": False,  # with one table the heads form twice as late, and sometimes never
    "batch_tokens": ROWS * (CONTEXT + 1),
    "lr": 0.02,  # at 0.04 the model often settles for a weaker trick, and no head forms
    "weight_decay": 0.1,
    "average": 0,  # averaged weights would lag behind the sudden change
    "precision": "float32",  # bf16 would gain little at this size, and differs between machines
}
SNAPSHOTS = 31  # about 15 steps apart where the heads form
TEXT = "k7#qZ!k7#qZ!"
ROLES = ("previous", "induction")  # in the order that a token meets them


def induction_tour(tour: Tour) -> None:
    run, shallow = tour.run, beside(tour.run, "one-layer")
    tour.claim(shallow)
    text = tour.write("train.txt", repeating_lines(ROWS * STEPS, CONTEXT - 1, f"train {tour.seed}"))
    unseen = tour.write("unseen.txt", repeating_lines(100, CONTEXT - 1, "unseen"))
    tour.say(
        f"Each line of {text} repeats a few random characters, as in {TEXT}k7#. No line comes "
        "twice, so there is nothing to memorise. The only way to predict a character is to find "
        "the one before it earlier in the line, and copy what followed."
    )
    settings = {"valid": unseen} | SETTINGS | tour.budget(steps=STEPS)
    deep = settings | {"layers": 2, "snapshots": SNAPSHOTS}
    tour.train("Train two layers, and watch their heads", text, run, deep, LiveHeads(run))
    tour.step("See when the heads formed", "explain-attention", run, TEXT, "--view", "history")

    given = _on_text(run, tour.device)
    history = head_history(given, AttentionSettings())
    involved = {role: _heads_with(history, role) for role in ROLES}
    if heads := ",".join(map(str, involved["induction"])):
        purpose = "Switch the induction heads off"
        tour.step(purpose, "explain-attention", run, TEXT[:-1], "--ablate", heads)

    one_layer = settings | {"layers": 1, "snapshots": SNAPSHOTS}
    tour.train("Try the same with one layer", text, shallow, one_layer, LiveHeads(shallow))
    tour.step("Compare the two", "info", run, shallow)
    _conclude(tour, given, history, involved, _on_text(shallow, tour.device))
    tour.end(
        "Step through the training yourself, with ← and →",
        ["explain-attention", run, TEXT, "--view", "history", "-i"],
    )


@dataclass
class LiveHeads:
    """The loss, over the role scores of each snapshot that has been written so far."""

    run: Path
    scores: dict[int, Scores] = field(default_factory=dict)

    def __call__(self, metrics: list[dict[str, Any]], height: int, end: float) -> RenderableType:
        for step in kept_steps(self.run)[len(self.scores) :]:
            self.scores[step] = score_heads(
                _on_text(f"{self.run}@{step}", "cpu"), AttentionSettings()
            ).scores
        curves = as_curves(list(self.scores.values()))
        loss, *roles = stacked_charts(metrics, list(self.scores), curves, ROLES, end, (5, 5))
        return Group(dataclasses.replace(loss, bottom=0), *roles)  # with room for the drop to come


def _on_text(name: str | Path, device: str) -> ViewInput:
    return ViewInput(load_model(name, device), TEXT)


def _heads_with(history: History, role: str) -> list[Head]:
    """Partial ones too, since they can do the job when the strongest is switched off."""
    return [head for head, curve in history.curves[role].items() if curve[-1] >= PARTIAL]


def _copying_loss(given: ViewInput, off: list[Head]) -> float:
    """In nats a token, on the second copy of random tokens, with these heads switched off."""
    loss = ablate(given.model, given.prompt, "decoder", off).ablated.repeat_loss
    assert loss is not None
    return loss


def _conclude(
    tour: Tour,
    given: ViewInput,
    history: History,
    involved: dict[str, list[Head]],
    shallow: ViewInput,
) -> None:
    onsets = {role: onset for role in ROLES if (onset := history.strongest(role))}
    intact, one_layer = _copying_loss(given, []), _copying_loss(shallow, [])
    guessing = math.log(len(CHARACTERS))
    if "induction" not in onsets or not onsets["induction"].clear:
        best = max(curve[-1] for curve in history.curves["induction"].values())
        tour.say("No induction head formed this time.", f"bold {theme.WARNING}")
        tour.say(
            f"The best score after {history.steps[-1]:,} steps is {best:.2f}. The loss on copied "
            f"characters is {intact:.2f} nats, where guessing gives {guessing:.2f}. The change is "
            "sudden, and when it comes is partly luck: try more --steps, or another --seed."
        )
        return
    tour.say("An induction head formed.", f"bold {theme.GOOD}")
    tour.say(" ".join(onset_in_words(history, onsets[role]) for role in ROLES if role in onsets))
    losses = {"Two layers": intact}
    for role, name in (("induction", "induction"), ("previous", "previous-token")):
        if heads := involved[role]:
            losses[f"  without {name} {', '.join(map(str, heads))}"] = _copying_loss(given, heads)
    tour.bars(
        "Loss on copied characters",
        "in nats",
        losses | {"One layer": one_layer, "Guessing": guessing},
    )
    without = min(list(losses.values())[1:])
    halfway = (intact + guessing) / 2
    findings = [
        "A previous-token head writes into each token which one came before it. An induction head "
        "searches for that note, and copies the token that carries it.",
        "Switching them off undoes the copying."
        if without > halfway
        else "Switching them off does not undo the copying here, so other heads help too.",
        "One layer fails, because the second step must read what the first has written."
        if one_layer > halfway
        else "Unexpectedly, the one-layer model copies too, by some other means.",
    ]
    tour.say(" ".join(findings))
