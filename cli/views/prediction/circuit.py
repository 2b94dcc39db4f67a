"""The circuit view: its heads by layer and role, and how faithful they are on unseen prompts."""

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import plural
from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.prediction.panels import FOR, Panel, for_and_against, head_matrix, signed
from tfm.cli.views.prediction.patching import two_texts
from tfm.cli.views.ramps import Scale
from tfm.cli.views.screen import Lines, Screen, bar, fitted, paragraphs
from tfm.model.inspection.prediction.circuit import RANDOM_SETS, Circuit, Member
from tfm.model.inspection.prediction.explanation import Prediction
from tfm.model.inspection.prediction.heads import Sublayer, named_heads
from tfm.model.inspection.prediction.roles import MEANINGS

FAITHFUL = 0.2  # within this of 1
FEW_PROMPTS = 10  # held out; fewer give a faithfulness that is mostly luck


def panels(prediction: Prediction, screen: Screen) -> list[Panel]:
    circuit, total = prediction.circuit, len(named_heads(prediction.model.config))
    size, kept = len(circuit.members), circuit.faithfulness
    faithful = abs(kept - 1) <= FAITHFUL
    diagram = Panel(
        f"{size} of {total} heads do{'es' * (size == 1)} this task"
        if faithful
        else f"{size} of {total} heads fit the search, but not new prompts",
        _diagram(circuit, screen),
        "Information flows from left to right. Orange heads help, and blue ones hinder."
        if screen.palette
        else "Information flows from left to right. A head in brackets hinders.",
        "A role names where a head looks at the tokens where it matters.",
    )
    few = len(circuit.held_out) < FEW_PROMPTS
    test = Panel(
        f"On unseen prompts they keep {kept:.0%} of the difference",
        paragraphs(two_texts(circuit.held_out[0], screen), _faithfulness(circuit, total, screen)),
        "Every other head takes the output that it has on the comparison.",
        f"Found on {plural(len(circuit.searched), 'prompt')}, and tested on "
        f"{len(circuit.held_out)} more{', which is too few to trust' * few}. The random figure is "
        f"the mean of {RANDOM_SETS} sets. Embeddings and MLPs always run.",
    )
    effects = {str(member.head): member.effect for member in circuit.members}
    strongest = max(effects, key=lambda name: effects[name])
    missed = Panel(
        f"Without {strongest}, the circuit loses {effects[strongest]:.0%}",
        for_and_against(effects, 8, screen, lambda x: f"{signed(100 * x, 0)}%"),
        "Faithfulness lost when that one head is patched away too.",
    )
    return [diagram, test, missed]


def matrices(prediction: Prediction) -> list[Matrix]:
    effects = {str(member.head): member.effect for member in prediction.circuit.members}
    everyone = dict.fromkeys(named_heads(prediction.model.config), np.nan)
    return [head_matrix(prediction, "circuit", everyone | effects)]


def _diagram(circuit: Circuit, screen: Screen) -> Lines:
    """A row for each role and a column for each layer that has a head in the circuit."""
    layers = list(dict.fromkeys(member.head.sublayer for member in circuit.members))
    cell = 1 + max(map(len, circuit.heads)) + 2 * (screen.palette is None)
    margin = 2 + max(len(MEANINGS[member.role.name]) for member in circuit.members)
    if margin + cell * len(layers) > screen.width:  # the meanings go underneath
        margin = 1 + max(len(member.role.name) for member in circuit.members)
    across = max(1, (screen.width - margin) // cell)
    cell = max(cell, min(cell + 2, (screen.width - margin) // len(layers)))
    blocks = [
        _block(circuit, layers[i : i + across], margin, cell, screen)
        for i in range(0, len(layers), across)
    ]
    used = [x for x in MEANINGS if any(member.role.name == x for member in circuit.members)]
    rows = [[Text(x), Text(MEANINGS[x], theme.MUTED)] for x in used if len(MEANINGS[x]) >= margin]
    halves = rows[: (len(rows) + 1) // 2], rows[(len(rows) + 1) // 2 :]
    meanings = screen.beside((screen.table([], x) for x in halves if x), gap=2, spaced=False)
    return paragraphs(*blocks, meanings)


def _block(
    circuit: Circuit, layers: list[Sublayer], margin: int, cell: int, screen: Screen
) -> Lines:
    scale = Scale.covering(np.array([member.effect for member in circuit.members]), signed=True)

    def gap(dotted: bool) -> Text:
        return Text(("·" * dotted).center(cell - 1) + " ", theme.MUTED)

    def chip(member: Member) -> Text:
        if screen.palette is None:
            return Text(
                (f"({member.head})" if member.effect < 0 else str(member.head)).center(cell)
            )
        # Even a weak head gets enough colour to show its sign.
        shade = np.sign(member.effect) * (0.3 * scale.top + 0.7 * abs(member.effect))
        return Text.assemble((str(member.head).center(cell - 1), screen.fill(shade, scale)), " ")

    header = "".join(str(x.layer).center(cell - 1) + " " for x in layers)
    lines = [Text(f"{'layer':>{margin - 2}}  {header}".rstrip(), theme.MUTED)]
    for role, meaning in MEANINGS.items():
        members = [member for member in circuit.members if member.role.name == role]
        stacks = [[member for member in members if member.head.sublayer == x] for x in layers]
        if any(stacks):
            names = [Text(role, "bold"), *[Text(meaning, theme.MUTED)] * (len(meaning) < margin)]
            for i in range(max(len(names), *map(len, stacks))):
                row = [chip(x[i]) if i < len(x) else gap(i == 0) for x in stacks]
                name = names[i] if i < len(names) else Text()
                lines.append(Text.assemble(fitted(name, margin), *row))
    return lines


def _faithfulness(circuit: Circuit, total: int, screen: Screen) -> Lines:
    size, width = len(circuit.members), min(40, screen.width - 30)
    shares = [
        (f"all {total} heads", 1.0, theme.MUTED),
        (f"the circuit's {size}", circuit.faithfulness, FOR),
        (f"{size} at random", circuit.random_faithfulness, theme.MUTED),
        ("no heads", circuit.empty_faithfulness, theme.MUTED),
    ]
    top = max(share for _, share, _ in shares)
    rows = [
        [Text(name), Text(f"{signed(100 * x, 0).lstrip('+')}%"), bar(x / top, width, colour)]
        for name, x, colour in shares
    ]
    return screen.table([], rows, right=">>")
