"""The attribution view: who pushed for and against the answer, and what one head looked at."""

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.prediction.panels import (
    Panel,
    for_and_against,
    goal,
    head_grid,
    head_matrix,
    in_a_sentence,
    part_name,
    signed,
)
from tfm.cli.views.ramps import Scale
from tfm.cli.views.screen import Lines, Screen, bar, label, paragraphs
from tfm.cli.views.shading import shaded_text
from tfm.model.inspection.prediction.attribution import why_no_exact_split
from tfm.model.inspection.prediction.explanation import Look, Prediction


def panels(prediction: Prediction, screen: Screen) -> list[Panel]:
    matrix = head_matrix(prediction, "attribution", prediction.attribution)
    scale = Scale.covering(matrix.values, signed=True)
    digits = 2 if scale.top < 1 else 1 if scale.top < 10 else 0

    def number(value: float) -> str:
        return signed(value, digits).lstrip("+").replace("0.", "." if digits == 2 else "0.")

    # A translator has two rows to a layer.
    by_layer = np.nansum(matrix.values.reshape(prediction.model.config.layers, -1), axis=1)
    grid = Panel(
        f"Layer {by_layer.argmax()} adds most to {goal(prediction)}",
        head_grid(matrix, scale, number, screen),
        "Logits that each part adds directly. MLP: the feed-forward network.",
        "A head that works through later heads shows nothing here; patching finds those.",
    )
    return [pushers(prediction, 6, screen), grid, looked_at(prediction, screen)]


def matrices(prediction: Prediction) -> list[Matrix]:
    look = prediction.look()
    attention = Matrix(
        f"attention of {look.head}", look.weights[None], ["weight"], look.keys.labels
    )
    if not prediction.splits_exactly:
        effects = np.array([list(prediction.effects.values())])
        heads = list(map(part_name, prediction.effects))
        return [Matrix("ablation", effects, ["logits"], heads, signed=True), attention]
    others = [[prediction.attribution["embedding"], prediction.attribution["bias"]]]
    return [
        head_matrix(prediction, "attribution", prediction.attribution),
        Matrix("other parts", np.array(others), ["logits"], ["embedding", "bias"], signed=True),
        attention,
    ]


def pushers(prediction: Prediction, count: int, screen: Screen, summed: bool = True) -> Panel:
    parts = {name: value for name, value in prediction.effects.items() if name != "bias"}
    strongest = max(parts, key=lambda name: parts[name])
    name = in_a_sentence(strongest)
    name, lines = name[0].upper() + name[1:], for_and_against(parts, count, screen)
    if not prediction.splits_exactly:
        return Panel(
            f"Switching off {in_a_sentence(strongest)} costs {goal(prediction)} most"
            if parts[strongest] > 0
            else f"No single head is needed for {goal(prediction)}",
            lines,
            "Logits lost when one head is switched off.",
            f"This model {why_no_exact_split(prediction.model.config)}, so no exact split exists. "
            "Patching with --compare works.",
        )
    whole = "logit difference" if prediction.versus else "logit, above the average"
    return Panel(
        f"{name} pushes hardest for {goal(prediction)}"
        if parts[strongest] > 0
        else f"No part pushes for {goal(prediction)}",
        paragraphs(lines, _sum(prediction, screen) * summed),
        f"Each part's direct share of the {whole}.",
    )


def looked_at(prediction: Prediction, screen: Screen, bars: int = 4, words: int = 60) -> Panel:
    look, prompt = prediction.look(), prediction.case.prompt
    # A head with nothing to do parks its attention on the first token or on a marker.
    parked = {*look.keys.markers, *([0] * (look.keys is prompt.tokens and len(look.keys) > 1))}
    ranked = np.argsort(-look.weights).tolist()
    best = next((i for i in ranked if i not in parked and look.weights[i] >= 0.1), ranked[0])
    how = "looks at" if best == ranked[0] else "rests on a sink, and looks at"
    name = in_a_sentence(look.head)
    own = " its own token," * (look.keys is prompt.tokens and best == prompt.place)
    rows = [
        [Text(_key(look, i)), Text(f"{look.weights[i]:.0%}"), bar(float(look.weights[i]), 36)]
        for i in ranked[:bars]
        if i == ranked[0] or look.weights[i] >= 0.005
    ]
    first = max(0, min(look.keys.word_at(best) - words // 2, len(look.keys.words) - words))
    text = shaded_text(
        look.keys,
        look.weights,
        screen.weight_scale(look.weights),
        screen,
        chosen=[prompt.place] * (look.keys is prompt.tokens),
        words=look.keys.words[first : first + words],
    )
    return Panel(
        f'{name[0].upper()}{name[1:]} {how}{own} "{_key(look, best)}" ({look.weights[best]:.0%})',
        paragraphs(text, screen.table([], rows, right=">>")),
        "Its attention at the place of the prediction.",
        "--head shows another head.",
    )


def _key(look: Look, position: int) -> str:
    return label(look.keys.title([position]))


def _sum(prediction: Prediction, screen: Screen) -> Lines:
    parts = prediction.attribution
    totals = {
        "heads": sum(parts[name] for name in prediction.ranked_heads),
        "MLPs": sum(value for name, value in parts.items() if name.startswith("mlp.")),
        "embedding": parts["embedding"],
        "biases": parts["bias"],
    }
    terms = [Text.assemble((f"{name} ", theme.MUTED), signed(x)) for name, x in totals.items()]
    return screen.flow([*terms, Text(f"= {signed(prediction.logit_difference)}", "bold")])
