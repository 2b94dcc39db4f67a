"""The words view: the text, coloured by each word's effect on the answer, and a check of that."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import plural
from tfm.cli.views.heatmap import Matrix, legend
from tfm.cli.views.prediction import parts
from tfm.cli.views.prediction.parts import FOR, chance, quoted, signed
from tfm.cli.views.ramps import Scale
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Lines, Screen, bar, label, paragraphs
from tfm.cli.views.shading import shaded_text
from tfm.model.inspection.prediction.averages import Averages
from tfm.model.inspection.prediction.words import REMOVED, Removal, TextEffects, Word, WordEffects

LISTED = 5  # words of each sign
SHOWN_PROMPTS = 4  # of a file's
CHANGE = 0.1  # of the answer's probability; a headline calls a smaller change none


def slides(effects: WordEffects, screen: Screen) -> list[Slide]:
    screen, texts = screen.for_large_letters(), effects.texts
    cases = [text.case for text in texts]
    score, baseline = parts.mean_score(cases), float(np.mean([x.baseline_score for x in texts]))
    words = effects.by_word if len(texts) > 1 else _by_occurrence(texts[0])
    shown = texts[:SHOWN_PROMPTS]
    scale = Scale.covering(np.array([x.effect for text in shown for x in text.words]), signed=True)
    coloured = [line for text in shown for line in _coloured(text, scale, screen, len(texts) > 1)]
    total = sum(words.mean.values())
    first = Slide(
        _headline(words, parts.goal(cases)),
        paragraphs(
            coloured,
            legend(scale, screen, shades=False),
            parts.for_and_against(words, total, LISTED, screen, name=label),
        ),
        parts.of_all(cases),
        caption="Each word's effect in logits, by integrated gradients.",
        note=f"The effects add up to {signed(total)}: the text scores {signed(score)}, and the "
        f"baseline {signed(baseline)}. The baseline has {effects.baseline} in place of each word. "
        + parts.spread_note(words),
    )
    checked = [text for text in texts if text.without_top]
    if not checked:
        return [first]
    return [first, _check(checked[0], screen) if len(texts) == 1 else _check_all(checked, screen)]


def matrices(effects: WordEffects) -> list[Matrix]:
    if len(effects.texts) == 1:
        words = effects.texts[0].words
        names, rows = [x.word for x in words], {"effect": [x.effect for x in words]}
    else:
        mean, spread = effects.by_word.mean, effects.by_word.spread
        names, rows = list(mean), {"effect": [*mean.values()], "spread": [*spread.values()]}
    return [Matrix("words", np.array(list(rows.values())), list(rows), names, signed=True)]


def _by_occurrence(text: TextEffects) -> Averages:
    """A word that occurs twice is `the#1` and `the#2`."""
    names = [word.word for word in text.words]
    numbered = [
        f"{label(name, 12)}#{names[: i + 1].count(name)}" if names.count(name) > 1 else name
        for i, name in enumerate(names)
    ]
    return Averages({name: x.effect for name, x in zip(numbered, text.words, strict=True)}, {})


def _headline(words: Averages, goal: str) -> str:
    best = max(words.mean, key=lambda word: words.mean[word])
    if round(words.mean[best], 2) <= 0:
        return f"No word speaks for {goal}"
    if repeated := re.fullmatch(r"(.+)#([0-9]+)", best):
        return f'Occurrence {repeated[2]} of "{repeated[1]}" speaks most for {goal}'
    return f'The word "{label(best)}" speaks most for {goal}'


def _coloured(text: TextEffects, scale: Scale, screen: Screen, with_answer: bool) -> Lines:
    tokens = text.case.prompt.text
    effects = {word.positions[0]: word.effect for word in text.words}
    values = np.array([effects.get(span[0], np.nan) for span in tokens.words])
    words = tokens.merged()
    if with_answer:
        words = dataclasses.replace(
            words,
            ids=[*words.ids, -1],
            spellings=[*words.spellings, f" → {label(text.case.answer.name, 24)}"],
            words=[*words.words, [len(words)]],
        )
    shown = words.words[words.preamble :]
    return shaded_text(words, np.append(values, np.nan), scale, screen, words=shown)


def _check(text: TextEffects, screen: Screen) -> Slide:
    case, last = text.case, text.without_top[-1]

    def row(name: str, probability: float, likeliest: str) -> list[Text]:
        return [Text(name), Text(chance(probability)), bar(probability, 12, FOR), Text(likeliest)]

    def without(removal: Removal, why: str = "") -> list[Text]:
        cells = row(_listed(removal.words), removal.probability, label(removal.likeliest.name))
        return [Text.assemble(cells[0], (why, theme.MUTED)), *cells[1:]]

    rows = [row("nothing", case.answer.probability, label(case.next[0].name))]
    rows += map(without, text.without_top)
    if text.without_weakest is not None:
        rows.append(without(text.without_weakest, " (the weakest)"))
    top = "the top word" if len(last.words) == 1 else f"the top {len(last.words)} words"
    return Slide(
        f"Without {top}, {quoted(case.answer)} {_moves(case.answer.probability, last.probability)}",
        screen.table(["removed", quoted(case.answer), "", "likeliest"], rows, right=" >"),
        caption="A check: the words are really taken out, and the model runs again.",
    )


def _check_all(texts: Sequence[TextEffects], screen: Screen) -> Slide:
    """All rows have the same prompts, so that they compare."""
    texts = [text for text in texts if text.without_weakest] or texts
    each = {
        "as written": [text.case.answer.probability for text in texts],
        "less the top word": [text.without_top[0].probability for text in texts],
        f"less up to {REMOVED} top words": [text.without_top[-1].probability for text in texts],
        "less as many weakest": [x.without_weakest.probability for x in texts if x.without_weakest],
    }
    rows = [parts.chance_bar(name, chances) for name, chances in each.items() if chances]
    before, after = (float(np.mean(each[name])) for name in ("as written", "less the top word"))
    return Slide(
        f"Without each prompt's top word, the answer {_moves(before, after)}",
        screen.bars(rows, 12),
        f"mean of the {plural(len(texts), 'prompt')} with words enough",
        caption="A check: the words are really taken out, and the model runs again.",
    )


def _moves(before: float, after: float) -> str:
    """
    >>> _moves(0.5, 0.49), _moves(0.5, 0.1), _moves(2e-5, 3e-9)
    ('stays near 50%', 'falls from 50% to 10%', 'falls from 2.0e-05 to 3.0e-09')
    """
    start, end = chance(before), chance(after)
    if start == end == "<0.1%":  # as is usual for an answer of several tokens
        start, end = f"{before:.1e}", f"{after:.1e}"
    if abs(after - before) <= CHANGE * before or start == end:
        return f"stays near {start}"
    return f"{'falls' if after < before else 'rises'} from {start} to {end}"


def _listed(words: Sequence[Word]) -> str:
    return " ".join(f'"{label(word.word, 12)}"' for word in words)
