"""The next view: the distribution, what sampling does to it, and the text's own surprises."""

import math

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Matrix, legend
from tfm.cli.views.prediction.panels import (
    Panel,
    chance,
    for_and_against,
    for_large_letters,
    goal,
    likely_tokens,
    quoted,
    token_names,
    token_style,
)
from tfm.cli.views.ramps import Scale
from tfm.cli.views.screen import Screen, bar, label, paragraphs
from tfm.cli.views.shading import shaded_text
from tfm.model.inspection.prediction.explanation import Prediction
from tfm.model.inspection.prediction.next_token import Filtered, entropy

SAMPLED = 6  # rows of the sampling table
MOST_WORDS = 120  # of a shaded text


def panels(prediction: Prediction, screen: Screen) -> list[Panel]:
    if prediction.model.config.labels:
        labels = likely_tokens(prediction, 10, min(44, screen.width - 24), screen)
        return [Panel(headline(prediction), labels), *telling_words(prediction, screen)]
    bits = entropy(prediction.case.logits)
    doubt = f"as unsure as a fair choice among {2**bits:,.0f}" if bits > 0.6 else "little doubt"
    distribution = Panel(
        headline(prediction),
        likely_tokens(prediction, 10, min(44, screen.width - 24), screen),
        f"Entropy {bits:.1f} bits: {doubt}.",
    )
    return [distribution, _sampling(prediction, screen), *_surprise(prediction, screen)]


def matrices(prediction: Prediction) -> list[Matrix]:
    tokens = prediction.case.prompt.tokens
    if prediction.model.config.labels:
        effects = prediction.word_effects[None]
        return [Matrix("word effects", effects, ["logits"], tokens.labels, signed=True)]
    settings = prediction.sampling()
    table = [[x.probability for x in prediction.next], *(x.probabilities for x in settings)]
    names = [x.name for x in prediction.next]
    return [
        Matrix("next", np.array(table), ["as it is", *map(_setting, settings)], names),
        Matrix("surprise", prediction.surprise[None], ["bits"], tokens.labels, signed=True),
    ]


def headline(prediction: Prediction) -> str:
    best, answer = prediction.next[0], prediction.answer
    said = f"The model says {quoted(best)} ({chance(best.probability)})"
    return said if best == answer else f"{said}; {quoted(answer)} gets {chance(answer.probability)}"


def telling_words(prediction: Prediction, screen: Screen, bars: int = 4) -> list[Panel]:
    """For a classifier, the text shaded by what masking each word costs the label."""
    tokens, effects = prediction.case.prompt.text, prediction.word_effects
    words = [word for word in tokens.words if not np.isnan(effects[word[0]])]
    if not words:
        return []
    shown = tokens.words[: len(words) + len(tokens.markers)]
    totals, whole = {}, effects.copy()
    for word in words:
        totals[f'"{label(tokens.title(word))}"'] = whole[word] = float(effects[word].sum())
    best, scale = max(totals, key=lambda x: totals[x]), Scale.covering(whole, signed=True)
    text = shaded_text(tokens, whole, scale, screen, averaged=True, words=shown)
    return [
        Panel(
            f"Masking {best} costs {goal(prediction)} most"
            if totals[best] > 0
            else f"No one word is needed for {goal(prediction)}",
            paragraphs(text, for_and_against(totals, bars, screen) if bars else []),
            "Logits lost when one word is replaced by the mask token.",
        )
    ]


def _setting(x: Filtered) -> str:
    return f"{x.setting.replace('_', '-').replace('temperature', 'temp.')} {x.value:g}"


def _sampling(prediction: Prediction, screen: Screen) -> Panel:
    listed, settings = prediction.next[:SAMPLED], prediction.sampling()
    screen = for_large_letters(screen)
    everything = len(prediction.case.logits)
    plain = Filtered("", 1, [x.probability for x in listed], everything)
    names = token_names(listed)
    margin = max(8, *map(len, names.values()))
    width = (screen.width - margin) // (len(settings) + 1) - 8

    def cell(probability: float, style: str) -> Text:
        if probability < 1e-7 and style == theme.MUTED:
            probability = 0
        number = Text(chance(probability).rjust(5), style)
        return number + " " + bar(probability, min(width, 12), style) if width > 1 else number

    columns, rows = [plain, *settings], []
    for i, x in enumerate(listed):
        style = token_style(prediction, x.id)
        rows.append([Text(names[x.id], style), *(cell(c.probabilities[i], style) for c in columns)])
    rest = [cell(1 - sum(c.probabilities[:SAMPLED]), theme.MUTED) for c in columns]
    rows.append([Text("the rest", theme.MUTED), *rest])
    rows.append([Text("in play", theme.MUTED), *(Text(f"{c.kept:>5,}") for c in columns)])
    return Panel(
        "Sampling reshapes these chances before a token is drawn",
        screen.table(["", "as it is", *map(_setting, settings)], rows, right=">"),
        "Temperature sharpens or flattens. Top-k and top-p cut off the tail.",
        "Each column is one setting alone; try --temperature, --top-k and --top-p.",
    )


def _surprise(prediction: Prediction, screen: Screen) -> list[Panel]:
    prompt, bits = prediction.case.prompt, prediction.surprise
    if np.isnan(bits).all():
        return []
    tokens, scale = prompt.tokens, Scale(2 * math.ceil(max(4, np.nanmax(bits)) / 2))
    start = max(0, min(tokens.word_at(prompt.place), len(tokens.words) - 1) - MOST_WORDS // 2)
    words = tokens.words[min(start, max(0, len(tokens.words) - MOST_WORDS)) :][:MOST_WORDS]
    shown = [i for word in words for i in word if not np.isnan(bits[i])]
    ranked = sorted(shown, key=lambda i: -bits[i])[:5]
    rows = [
        [Text(label(tokens.labels[i])), Text(f"{bits[i]:.1f} bits"), bar(bits[i] / scale.top, 30)]
        for i in ranked
    ]
    text = shaded_text(tokens, bits, scale, screen, words=words)
    hidden = prediction.model.config.architecture == "encoder"
    how = "when it alone is hidden" if hidden else "given those before it"
    return [
        Panel(
            f'In the text, "{label(tokens.labels[ranked[0]])}" surprised the model most',
            paragraphs(
                text, legend(scale, screen, shades=False), screen.table([], rows, right=">>")
            ),
            "Each bit of surprise halves a token's probability.",
            f"A token's surprise is measured {how}; the mean is {np.nanmean(bits):.1f} bits.",
        )
    ]
