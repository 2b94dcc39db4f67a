"""The next view: the distribution, what sampling does to it, and the text's own surprises."""

import math
from dataclasses import replace

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import plural
from tfm.cli.views.heatmap import Matrix, legend
from tfm.cli.views.prediction import parts
from tfm.cli.views.prediction.parts import chance, quoted, token_names, token_style
from tfm.cli.views.ramps import Scale
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Screen, bar, label, paragraphs
from tfm.cli.views.shading import shaded_text
from tfm.model.inspection.prediction.averages import Averages, mean_and_spread
from tfm.model.inspection.prediction.case import Case
from tfm.model.inspection.prediction.next_token import Filtered, Labels, NextToken

SAMPLED = 6  # rows of the sampling table
MOST_WORDS = 120  # of a shaded text


def slides(result: NextToken | Labels, screen: Screen) -> list[Slide]:
    first = distribution(result.cases, 10, min(44, screen.width - 24), screen)
    if isinstance(result, Labels):
        return [first, *masked_words(result, screen)]
    bits = result.entropy.mean["entropy"]
    doubt = f"as unsure as a fair choice among {2**bits:,.0f}" if bits > 0.6 else "little doubt"
    spread = f" ± {result.entropy.spread['entropy']:.1f}" if result.entropy.spread else ""
    caption = f"{first.caption} Entropy {bits:.1f}{spread} bits: {doubt}.".strip()
    return [replace(first, caption=caption), _sampling(result, screen), *_surprise(result, screen)]


def matrices(result: NextToken | Labels) -> list[Matrix]:
    case, labels = result.cases[0], result.cases[0].prompt.tokens.labels
    if isinstance(result, Labels):
        return [Matrix("word effects", result.word_effects[None], ["logits"], labels, signed=True)]
    table = [[x.probability for x in case.next], *(x.probabilities for x in result.sampling)]
    rows = ["as it is", *map(_setting, result.sampling)]
    return [
        Matrix("next", np.array(table), rows, [x.name for x in case.next]),
        Matrix("surprise", result.surprise[None], ["bits"], labels, signed=True),
    ]


def distribution(cases: list[Case], count: int, bar_width: int, screen: Screen) -> Slide:
    """The likeliest tokens. The answer and its rival are listed however unlikely they are."""
    if len(cases) > 1:
        return _histogram(cases, min(count, 5), bar_width, screen)
    (case,) = cases
    asked = [x for x in (case.answer, case.versus) if x is not None]
    extra = [x for x in asked if x not in case.next[: count - len(asked)]]
    listed = [x for x in case.next if x not in extra][: count - len(extra)] + extra
    listed.sort(key=lambda x: -x.probability)
    rows = []
    for x, name in zip(listed, token_names([x.name for x in listed]), strict=True):
        style = token_style(case, x)
        figure = Text(chance(x.probability), style)  # a full bar is certainty
        rows.append((Text(name, style), figure, x.probability, style or theme.MUTED))
    best, answer = case.next[0], case.answer
    title = f"The model says {quoted(best)} ({chance(best.probability)})"
    if best != answer:
        title += f"; {quoted(answer)} gets {chance(answer.probability)}"
    return Slide(title, screen.bars(rows, bar_width))


def _histogram(cases: list[Case], bins: int, bar_width: int, screen: Screen) -> Slide:
    probabilities = [case.answer.probability for case in cases]
    counts, edges = np.histogram(probabilities, bins, range=(0, 1))
    rows = [
        (f"{100 * low:.0f}-{high:.0%}", plural(count, "prompt"), count / len(cases), parts.FOR)
        for low, high, count in zip(edges, edges[1:], counts.tolist(), strict=False)
    ]
    mean, spread = mean_and_spread(probabilities)
    leads = sum(case.answer.id == case.next[0].id for case in cases)
    what = "Its first token" if any(len(x.answer.ids) > 1 for x in cases) else "It"
    return Slide(
        f"{parts.capitalised(parts.the_answer(cases))} gets {chance(mean)} ± {chance(spread)}",
        screen.bars(rows[::-1], bar_width),
        parts.of_all(cases),
        caption=f"{what} is the likeliest in {leads} of {len(cases)} prompts.",
    )


def masked_words(labels: Labels | None, screen: Screen, bars: int = 4) -> list[Slide]:
    """For a classifier, the text shaded by what masking each word costs the label."""
    if labels is None or np.isnan(labels.word_effects).all():
        return []
    case, effects = labels.cases[0], labels.word_effects
    tokens, goal = case.prompt.text, parts.goal([case])
    words = [word for word in tokens.words if not np.isnan(effects[word[0]])]
    totals, by_token = {}, effects.copy()
    for word in words:
        totals[f'"{label(tokens.title(word))}"'] = by_token[word] = float(effects[word].sum())
    best, scale = max(totals, key=lambda x: totals[x]), parts.scale_for(by_token, case.score)
    shown = tokens.words[: len(words) + len(tokens.markers)]
    lines = shaded_text(tokens, by_token, scale, screen, averaged=True, words=shown)
    if bars:
        lines = paragraphs(
            lines, parts.for_and_against(Averages(totals, {}), case.score, bars, screen)
        )
    matters = totals[best] > parts.MATTERS * abs(case.score)
    return [
        Slide(
            f"Masking {best} costs {goal} most" if matters else f"No one word is needed for {goal}",
            lines,
            parts.of_first(labels.cases),
            caption=f"Logits lost, of {parts.signed(case.score)}, when one word is masked.",
        )
    ]


def _setting(x: Filtered) -> str:
    return f"{x.setting.replace('_', '-').replace('temperature', 'temp.')} {x.value:g}"


def _sampling(result: NextToken, screen: Screen) -> Slide:
    case, screen = result.cases[0], screen.for_large_letters()
    listed, settings = case.next[:SAMPLED], result.sampling
    plain = Filtered("", 1, [x.probability for x in listed], len(case.logits))
    names = token_names([x.name for x in listed])
    margin = max(8, *map(len, names))
    width = (screen.width - margin) // (len(settings) + 1) - 8

    def cell(probability: float, style: str) -> Text:
        if probability < 1e-7 and style == theme.MUTED:
            probability = 0
        number = Text(chance(probability).rjust(5), style)
        return number + " " + bar(probability, min(width, 12), style) if width > 1 else number

    columns, rows = [plain, *settings], []
    for i, x in enumerate(listed):
        style = token_style(case, x)
        rows.append([Text(names[i], style), *(cell(c.probabilities[i], style) for c in columns)])
    rest = [cell(1 - sum(c.probabilities[:SAMPLED]), theme.MUTED) for c in columns]
    rows.append([Text("the rest", theme.MUTED), *rest])
    rows.append([Text("in play", theme.MUTED), *(Text(f"{c.kept:>5,}") for c in columns)])
    return Slide(
        "Sampling reshapes these chances before a token is drawn",
        screen.table(["", "as it is", *map(_setting, settings)], rows, right=">"),
        parts.of_first(result.cases),
        caption="Temperature sharpens or flattens. Top-k and top-p cut off the tail.",
        note="Each column is one setting alone; try --temperature, --top-k and --top-p.",
    )


def _surprise(result: NextToken, screen: Screen) -> list[Slide]:
    prompt, bits = result.cases[0].prompt, result.surprise
    if np.isnan(bits).all():
        return []
    tokens, scale = prompt.tokens, Scale(2 * math.ceil(max(4, np.nanmax(bits)) / 2))
    words = tokens.words_around(prompt.place, MOST_WORDS)
    shown = [i for word in words for i in word if not np.isnan(bits[i])]
    ranked = sorted(shown, key=lambda i: -bits[i])[:5]
    rows = [
        (label(tokens.labels[i]), f"{bits[i]:.1f} bits", bits[i] / scale.top, theme.ACCENT)
        for i in ranked
    ]
    text = shaded_text(tokens, bits, scale, screen, words=words)
    how = "given those before it" if prompt.blank is None else "when it alone is hidden"
    return [
        Slide(
            f'In the text, "{label(tokens.labels[ranked[0]])}" surprised the model most',
            paragraphs(text, legend(scale, screen, shades=False), screen.bars(rows, 30)),
            parts.of_first(result.cases),
            caption="Each bit of surprise halves a token's probability.",
            note=f"A token's surprise is measured {how}; the mean is {np.nanmean(bits):.1f} bits.",
        )
    ]
