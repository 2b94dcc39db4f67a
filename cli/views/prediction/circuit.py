"""The circuit view: its heads by layer and role, and how faithful they are on unseen prompts."""

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import plural
from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.prediction.parts import FOR, for_and_against, head_matrix, signed_percent
from tfm.cli.views.prediction.patching import two_texts
from tfm.cli.views.ramps import Scale
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Lines, Screen, fitted, paragraphs
from tfm.model.inspection.heads import AttentionLayer, attention_layers, head_names
from tfm.model.inspection.prediction.averages import Averages
from tfm.model.inspection.prediction.circuit import RANDOM_SETS, Circuit, Member
from tfm.model.inspection.prediction.roles import MEANINGS

FAITHFUL = 0.2  # within this of 1
FEW_PROMPTS = 10  # held out; fewer give a faithfulness that is mostly luck


def slides(circuit: Circuit, screen: Screen) -> list[Slide]:
    total, tested = len(head_names(circuit.config)), len(circuit.held_out)
    key = (
        "Orange heads help, and blue ones hinder."
        if screen.palette
        else "A head in brackets hinders."
    )
    diagram = Slide(
        f"{len(circuit.members)} of {total} heads {_verdict(circuit)}",
        _diagram(circuit, screen),
        caption=f"Information flows from left to right. {key}",
        note="A role names where a head looks at the tokens where it matters.",
    )
    few = ", which is too few to trust" if tested < FEW_PROMPTS else ""
    test = Slide(
        f"On unseen prompts they keep {circuit.faithfulness:.0%} of the difference",
        paragraphs(two_texts(circuit.held_out[0], screen), _faithfulness(circuit, total, screen)),
        caption="Every other head takes the output that it has on the comparison.",
        note=f"Found on {plural(len(circuit.searched), 'prompt')}, and tested on {tested} "
        f"more{few}. The random figure is the mean of {RANDOM_SETS} sets. Embeddings and MLPs "
        "always run.",
    )
    effects = {member.head: member.effect for member in circuit.members}
    strongest = max(effects, key=lambda name: effects[name])
    missed = Slide(
        f"Without {strongest}, the circuit loses {effects[strongest]:.0%}",
        for_and_against(Averages(effects, {}), 1, 8, screen, signed_percent),
        caption="Faithfulness lost when that one head is patched away too.",
    )
    return [diagram, test, missed]


def matrices(circuit: Circuit) -> list[Matrix]:
    effects = {member.head: member.effect for member in circuit.members}
    everyone = dict.fromkeys(head_names(circuit.config), np.nan)
    return [head_matrix(circuit.config, "circuit", everyone | effects)]


def _verdict(circuit: Circuit) -> str:
    if abs(circuit.faithfulness - 1) > FAITHFUL:
        return "fit the search, but not new prompts"
    if abs(circuit.random_faithfulness - 1) <= FAITHFUL:
        return "suffice, but so do as many random ones"
    return "does this task" if len(circuit.members) == 1 else "do this task"


def _diagram(circuit: Circuit, screen: Screen) -> Lines:
    """A row for each role and a column for each layer that has a head in the circuit."""
    layers = [x for x in attention_layers(circuit.config) if set(x.heads) & set(circuit.heads)]
    cell = 1 + max(map(len, circuit.heads)) + (0 if screen.palette else 2)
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
    circuit: Circuit, layers: list[AttentionLayer], margin: int, cell: int, screen: Screen
) -> Lines:
    scale = Scale.covering(np.array([member.effect for member in circuit.members]), signed=True)

    def gap(dotted: bool) -> Text:
        return Text(("·" if dotted else "").center(cell - 1) + " ", theme.MUTED)

    def chip(member: Member) -> Text:
        if screen.palette is None:
            return Text((f"({member.head})" if member.effect < 0 else member.head).center(cell))
        # Even a weak head gets enough colour to show its sign.
        shade = np.sign(member.effect) * (0.3 * scale.top + 0.7 * abs(member.effect))
        return Text.assemble((member.head.center(cell - 1), screen.fill(shade, scale)), " ")

    header = "".join(str(x.layer).center(cell - 1) + " " for x in layers)
    lines = [Text(f"{'layer':>{margin - 2}}  {header}".rstrip(), theme.MUTED)]
    for role, meaning in MEANINGS.items():
        members = [member for member in circuit.members if member.role.name == role]
        stacks = [[member for member in members if member.head in x.heads] for x in layers]
        if any(stacks):
            names = [Text(role, "bold")]
            if len(meaning) < margin:
                names.append(Text(meaning, theme.MUTED))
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
    return screen.bars(((name, f"{x:z.0%}", x / top, colour) for name, x, colour in shares), width)
