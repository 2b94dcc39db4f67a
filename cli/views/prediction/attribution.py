"""The attribution view: the parts for and against the answer, and what one head looked at."""

import dataclasses

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.prediction import parts
from tfm.cli.views.prediction.parts import goal, signed
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Lines, Screen, label, paragraphs
from tfm.cli.views.shading import shaded_text
from tfm.model.inspection.forward import takes_the_mean
from tfm.model.inspection.prediction.attribution import CONSTANTS, Effects, why_no_exact_split
from tfm.model.inspection.prediction.averages import Averages


def slides(effects: Effects, screen: Screen) -> list[Slide]:
    return [
        with_sum(strongest_parts(effects, 6, screen), effects, screen),
        _grid(effects, screen),
        looked_at(effects, screen),
        _neurons(effects, screen),
    ]


def matrices(effects: Effects) -> list[Matrix]:
    def row(name: str, values: dict[str, float]) -> Matrix:
        return Matrix(
            name, np.array([list(values.values())]), ["logits"], list(values), signed=True
        )

    found, mean = effects.attention, effects.parts.mean
    attention = Matrix(
        f"attention of {found.head}", found.weights[None], ["weight"], found.keys.labels
    )
    if effects.neurons is None:
        return [row("ablation", {parts.part_name(head): x for head, x in mean.items()}), attention]
    return [
        *parts.head_matrices(effects.cases[0].model.config, "attribution", effects.parts),
        row("other parts", {x: mean[x] for x in ("embedding", *CONSTANTS) if x in mean}),
        row("neurons", {f"neuron {name}": x for name, x in effects.neurons.mean.items()}),
        attention,
    ]


def strongest_parts(effects: Effects, count: int, screen: Screen) -> Slide:
    cases, whole = effects.cases, parts.mean_score(effects.cases)
    mean = {name: x for name, x in effects.parts.mean.items() if name not in CONSTANTS}
    lines = parts.for_and_against(Averages(mean, effects.parts.spread), whole, count, screen)
    best = max(mean, key=lambda name: mean[name])
    name, detail = parts.in_a_sentence(best), parts.of_all(cases)
    note = parts.spread_note(effects.parts)
    if reason := why_no_exact_split(cases[0].model.config):
        title = f"Switching off {name} costs {goal(cases)} most"
        if mean[best] <= parts.MATTERS * abs(whole):
            title = f"None of {len(mean)} heads tested is needed for {goal(cases)}"
        caption = f"Logits lost, of {signed(whole)}, when one head is switched off."
        why = f"This model {reason}, so no exact split exists. Patching with --compare works."
        return Slide(title, lines, detail, caption=caption, note=f"{note} {why}".strip())
    title = f"{parts.capitalised(name)} pushes hardest for {goal(cases)}"
    of = "logit difference" if cases[0].versus else "logit, above the average"
    return Slide(
        title if mean[best] > 0 else f"No part pushes for {goal(cases)}",
        lines,
        detail,
        caption=f"Each part's direct share of the {of}.",
        note=note,
    )


def with_sum(slide: Slide, effects: Effects, screen: Screen) -> Slide:
    """Show that the parts add up, if they do."""
    if effects.neurons is None:
        return slide
    mean = effects.parts.mean
    totals = {
        "heads": sum(mean[name] for name in effects.ranked_heads),
        "MLPs": sum(x for name, x in mean.items() if name.startswith("mlp.")),
    } | {name: mean[name] for name in ("embedding", *CONSTANTS) if name in mean}
    terms = [Text.assemble((f"{name} ", theme.MUTED), signed(x)) for name, x in totals.items()]
    total = screen.flow([*terms, Text(f"= {signed(sum(totals.values()))}", "bold")])
    return dataclasses.replace(slide, lines=paragraphs(slide.lines, total))


def looked_at(effects: Effects, screen: Screen, bars: int = 4, words: int = 60) -> Slide:
    keys, weights = effects.attention.keys, effects.attention.weights
    prompt = effects.cases[0].prompt
    own = [prompt.place] if keys is prompt.tokens else []  # not in a translator's source
    if takes_the_mean(effects.cases[0].model.config):
        own = []
    # A head with nothing to do parks its attention on the first token or on a marker.
    sinks = {*keys.markers, 0} if own and len(keys) > 1 else set(keys.markers)
    ranked = np.argsort(-weights).tolist()
    best = next((i for i in ranked if i not in sinks and weights[i] >= 0.1), ranked[0])
    how = "looks at" if best == ranked[0] else "rests on a sink, and looks at"
    how += " its own token," if best in own else ""
    listed = [i for i in ranked[:bars] if i == ranked[0] or weights[i] >= 0.005]
    rows = [(label(keys.title([i])), f"{weights[i]:.0%}", weights[i], theme.ACCENT) for i in listed]
    shown, scale = keys.words_around(best, words), screen.weight_scale(weights)
    text: Lines = shaded_text(keys, weights, scale, screen, chosen=own, words=shown)
    name = parts.capitalised(parts.in_a_sentence(effects.attention.head))
    return Slide(
        f'{name} {how} "{label(keys.title([best]))}" ({weights[best]:.0%})',
        paragraphs(text, screen.bars(rows, 36)),
        parts.of_first(effects.cases),
        caption="Its attention at the place of the prediction.",
        note="--head shows another head.",
    )


def _grid(effects: Effects, screen: Screen) -> Slide:
    cases, config = effects.cases, effects.cases[0].model.config
    matrix = parts.head_matrix(config, "attribution", effects.parts.mean)
    scale = parts.scale_for(matrix.values, parts.mean_score(cases))
    digits = 2 if scale.top < 1 else 1 if scale.top < 10 else 0

    def number(value: float) -> str:
        return signed(value, digits).lstrip("+").replace("0.", "." if digits == 2 else "0.")

    by_layer = np.nansum(matrix.values.reshape(config.layers, -1), axis=1)  # a translator: two rows
    best = f"Layer {by_layer.argmax()} adds most" if by_layer.max() > 0 else "No layer adds"
    return Slide(
        f"{best} to {goal(cases)}",
        parts.head_grid(matrix, scale, number, screen),
        parts.of_all(cases),
        caption="Logits that each part adds directly. MLP: the feed-forward network.",
        note="A head that works through later heads shows nothing here; patching finds those.",
    )


def _neurons(effects: Effects, screen: Screen) -> Slide:
    neurons, cases, whole = effects.neurons, effects.cases, parts.mean_score(effects.cases)
    assert neurons is not None
    best = max(neurons.mean, key=lambda name: neurons.mean[name])
    title = (
        f"Of the MLPs' neurons, {best} adds most: {signed(neurons.mean[best])} of {signed(whole)}"
    )
    return Slide(
        title if neurons.mean[best] > 0 else f"No neuron adds to {goal(cases)}",
        parts.for_and_against(neurons, whole, 5, screen, name=lambda name: f"neuron {name}"),
        parts.of_all(cases),
        caption="Logits that one neuron adds directly. Its name is LAYER.INDEX.",
        note=f"--neuron {best} --input CORPUS shows what excites it.",
    )
