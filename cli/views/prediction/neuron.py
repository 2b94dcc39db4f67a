"""The neuron view: the passages that excite a neuron, how often it fires, and what it promotes."""

from collections import Counter
from functools import partial

import numpy as np
from rich.cells import cell_len
from rich.style import Style
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import plural
from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.prediction import parts
from tfm.cli.views.prediction.parts import chance, signed
from tfm.cli.views.ramps import Scale
from tfm.cli.views.report import Slide
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import PROSE_WIDTH, Screen, fitted, label
from tfm.model.inspection.prediction.averages import Averages
from tfm.model.inspection.prediction.neuron import Example, NeuronReport

SHOWN = 10  # examples
LISTED = 6  # tokens of each sign
FAINT = 0.15  # of the scale; a token below it is left unshaded, so that the peaks stand out


def slides(report: NeuronReport, screen: Screen) -> list[Slide]:
    screen = screen.for_large_letters()
    found = [_passages(report, report.examples, "highest", screen)]
    if report.gated:  # it is a product of two numbers, so values far below 0 matter too
        found.append(_passages(report, report.lowest, "lowest", screen))
    return [*found, _what_it_writes(report, screen)]


def matrices(report: NeuronReport) -> list[Matrix]:
    examples = [example.data() for example in report.examples]
    values = np.array([[x["activation"]] for x in examples])
    marked = [f"{x['token']} | {x['text']}" for x in examples]
    found = [Matrix("examples", values, marked, ["activation"], signed=True)]
    if written := report.promotes + report.suppresses[::-1]:
        effects, tokens = np.array([[effect] for _, effect in written]), [x for x, _ in written]
        found.append(Matrix("promotes", effects, tokens, ["effect"], signed=True))
    return found


def _passages(report: NeuronReport, examples: list[Example], end: str, screen: Screen) -> Slide:
    distinct = {(tuple(x.tokens.ids), x.position): x for x in examples}
    shown = list(distinct.values())[:SHOWN]
    scale = Scale.covering(np.concatenate([x.activations for x in shown]), signed=True)
    numbers = [signed(example.activation).lstrip("+") for example in shown]
    margin = max(map(len, numbers))
    room = min(screen.width, PROSE_WIDTH) - margin - 2
    lines = [
        Text.assemble(number.rjust(margin), "  ", _in_context(example, scale, room, screen))
        for number, example in zip(numbers, shown, strict=True)
    ]
    tokens = Counter(label(x.tokens.labels[x.position]) for x in shown)
    common = [f'"{token}"' for token, _ in tokens.most_common(3)]
    more = " and others" if len(tokens) > len(common) else ""
    title = f"Neuron {report.neuron.name} is {end} at {', '.join(common)}{more}"
    if end == "highest" and not report.fired:
        title = f"Neuron {report.neuron.name} never fires in this text"
    caption = (
        f"The {end} activations, each at the marked token. The neuron fires (is above 0) at "
        f"{chance(report.fired / report.tokens_read)} of {plural(report.tokens_read, 'token')}."
    )
    return Slide(title, lines, caption=caption)


def _in_context(example: Example, scale: Scale, room: int, screen: Screen) -> Text:
    """One line, with the example's token in the same column as every other example's."""

    def piece(position: int) -> Text:
        value, is_peak = example.activations[position], position == example.position
        text = visible(example.tokens.spellings[position]).replace("<|endoftext|>", "<eot>")
        if is_peak and not text:  # the token is a part of a character
            text = visible(example.tokens.labels[position])
        is_shaded = is_peak or value * np.sign(example.activation) >= FAINT * scale.top
        style = screen.fill(value, scale) if is_shaded else Style()
        if not is_peak:
            return Text.assemble((text, style))
        if screen.palette is None:
            return Text(f"[{text}]")
        return Text.assemble((text, style + Style(bold=True, underline=True)))

    before = Text().join(map(piece, range(example.position)))
    after = Text().join(map(piece, range(example.position, len(example.tokens))))
    left = room * 3 // 5
    starts = (i for i in range(len(before) + 1) if cell_len(before.plain[i:]) < left)
    if start := next(starts):
        before = Text.assemble(("…", theme.MUTED), before[start:])
    after.truncate(room - left, overflow="ellipsis")
    return Text.assemble(fitted(before, left, right=True), after)


def _what_it_writes(report: NeuronReport, screen: Screen) -> Slide:
    written = report.promotes[:LISTED] + report.suppresses[:LISTED]
    if not written:
        return Slide("", screen.caption("It has no direct effect on any token or label."))
    names = parts.token_names([token for token, _ in written])
    effects = {name: effect for name, (_, effect) in zip(names, written, strict=True)}
    verb = "promotes" if report.promotes else "suppresses"
    top = list(effects)[: min(3, len(report.promotes or report.suppresses))]
    how = "Its output weights, through the output head. Later layers may change the effect."
    if not report.direct:
        how = "What it adds to each logit in the first passage, found by setting it to 0 there."
    return Slide(
        f"When it fires, it {verb} " + ", ".join(f'"{name}"' for name in top),
        parts.for_and_against(
            Averages(effects, {}), 0, LISTED, screen, partial(signed, digits=3), str
        ),
        caption=how,
    )
