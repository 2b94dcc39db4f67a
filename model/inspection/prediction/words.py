"""Which words decided the answer, by integrated gradients (Sundararajan et al. 2017).

Start from a baseline, in which every word's embedding is one neutral vector, and move all of them
along a straight line to the real text. On the way, the score changes by

    ∫ (embedding − baseline) · gradient

for each token. So the tokens' effects add up to the text's score less the baseline's.
"""

import dataclasses
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tfm.model.inspection.forward import PromptBatch, frozen_with_kernels, in_passes, to_numpy
from tfm.model.inspection.heads import reading_stack
from tfm.model.inspection.prediction.answers import Candidate, answer_probabilities, likeliest
from tfm.model.inspection.prediction.averages import Averages, cases_of, measure_each
from tfm.model.inspection.prediction.case import Case, Term, read_case, row_scores
from tfm.model.inspection.prompt import Prompt
from tfm.model.inspection.settings import PredictionSettings, TextSettings
from tfm.model.inspection.tokens import Span, Tokens
from tfm.model.inspection.view import Progress, ViewInput, merged, no_progress
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError

TOLERANCE = 0.02  # of the change in the score: how far the effects' sum may be from it
ROUNDING = 1e-4  # in logits; float32 cannot be more exact than this
FIRST_STEPS = 9  # GPT-2 and BERT take about 30 in the end, so a finer start would waste some
MOST_STEPS = 1_000  # a score that has not settled by then is too rough to integrate
REMOVED = 3  # the most words that the check takes out
NEGLIGIBLE = 0.05  # of the top word's effect; a weaker word is not called a top word

# From places on the line, 0 to 1, to the score at each, and to each token's part of its slope.
Line = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Word:
    word: str
    effect: float  # in logits
    positions: Span


@dataclass(frozen=True)
class Removal:
    """What the model says when some words are really taken out of the text."""

    words: list[Word]
    score: float
    probability: float  # of the answer
    likeliest: Candidate

    def data(self) -> dict[str, Any]:
        return {
            "words": [x.word for x in self.words],
            "logit_difference": self.score,
            "answer_probability": self.probability,
            "likeliest": self.likeliest.token,
        }


@dataclass(frozen=True, eq=False)
class TextEffects:
    case: Case
    words: list[Word]  # in the order of the text
    baseline_score: float
    steps: int
    without_top: list[Removal]  # the word that is most for the answer, then two, then three
    without_weakest: Removal | None  # a control: as many of the words that have least effect

    @property
    def adds_up(self) -> bool:
        change = self.case.score - self.baseline_score
        return abs(sum(x.effect for x in self.words) - change) <= _allowed_error(change)

    def data(self) -> dict[str, Any]:
        return {
            "words": [dataclasses.asdict(word) for word in self.words],
            "baseline_logit_difference": self.baseline_score,
            "steps": self.steps,
            "without_top": [removal.data() for removal in self.without_top],
            "without_weakest": self.without_weakest and self.without_weakest.data(),
        }


@dataclass(frozen=True, eq=False)
class WordEffects:
    texts: list[TextEffects]
    baseline: str  # what stands in each word's place, in words

    @property
    def by_word(self) -> Averages:
        """Over all prompts, so that the means add up too. A prompt without the word counts as 0."""
        totals: list[dict[str, float]] = [{} for _ in self.texts]
        for total, text in zip(totals, self.texts, strict=True):
            for word in text.words:
                total[word.word] = total.get(word.word, 0) + word.effect
        return Averages.of(totals)

    def data(self) -> dict[str, Any]:
        if len(self.texts) == 1:
            return self.texts[0].data() | {"baseline": self.baseline}
        effects = self.by_word
        counts = Counter(word for text in self.texts for word in {x.word for x in text.words})
        words = [{"word": x, "effect": y, "prompts": counts[x]} for x, y in effects.mean.items()]
        baselines = [{"baseline_logit_difference": text.baseline_score} for text in self.texts]
        return merged(
            {"words": words, "spread": {"words": list(effects.spread.values())}},
            Averages.of(baselines).data(),
            {"baseline": self.baseline, "by_prompt": [text.data() for text in self.texts]},
        )


def word_effects(given: ViewInput, settings: PredictionSettings) -> WordEffects:
    cases = cases_of(given, settings)
    name, baseline = baseline_of(given.model)

    def measure(case: Case) -> TextEffects:
        progress = given.progress if len(cases) == 1 else no_progress
        words, baseline_score, steps = integrated_gradients(case, baseline, progress)
        return TextEffects(case, words, baseline_score, steps, *_removals(case, words))

    texts = measure_each(given, cases, measure)
    if rough := sum(not text.adds_up for text in texts):
        where = f" in {rough} of {len(texts)} prompts" if len(texts) > 1 else ""
        given.notify(
            f"After {MOST_STEPS:,} steps the effects still do not add up within {TOLERANCE:.0%}"
            f"{where}, so do not trust their sizes. A shorter text may be smoother."
        )
    return WordEffects(texts, name)


def deciding_words(model: Model, text: str, pair: str | None = None, count: int = 3) -> list[Word]:
    """The words that are most for a classifier's likeliest label, the strongest first."""
    if model.config.output_head != "classifier":
        raise UsageError(
            f"{model.name} is no classifier, so it has no deciding words. Try tfm "
            "explain-prediction with --view words."
        )
    if not text.strip() or not model.tokenizer.encode(text):
        return []
    with torch.inference_mode(False), torch.no_grad():
        case = read_case(frozen_with_kernels(model), text, TextSettings(pair=pair))
        if not _word_spans(case.prompt):
            return []
        words, _, _ = integrated_gradients(case, baseline_of(model)[1])
    return _most_for(words)[:count]


def baseline_of(model: Model) -> tuple[str, Tensor]:
    """The neutral embedding, after its name.

    Zeros are the usual choice, but a norm blows up whatever is near zero, so the score jumps there.
    The mean embedding suits GPT-2 and BERT. In T5 it is nearly as bad as zeros, and in SmolLM2 it
    gives the credit to words like "of". So pretrained models with RMSNorm get a special token.
    """
    config, specials = model.config, model.tokenizer.specials
    table, scale = model.network.embedding.tokens.weight.detach(), config.embedding_scale
    token, is_pretrained = None, not model.training  # which holds the settings of tfm's training
    if config.architecture == "encoder-decoder":
        token = specials.bos
    elif config.architecture == "decoder" and config.norm == "rms" and is_pretrained:
        token = specials.eos
    if token is None:
        return "the mean of all token embeddings", table.mean(dim=0) * scale
    return f"the token {model.tokenizer.labels([token])[0]}", table[token] * scale


def integrated_gradients(
    case: Case, baseline: Tensor, progress: Progress = no_progress
) -> tuple[list[Word], float, int]:
    """The words with their effects, the baseline's score, and the number of steps taken."""
    model, text, spans = case.model, case.prompt.text, _word_spans(case.prompt)
    if not spans:
        raise UsageError("The text has only blanks or special tokens. Give one with words in it.")
    moved = [position for span in spans for position in span]

    def line(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, slopes = np.zeros(len(places)), np.zeros((len(places), len(text)))
        for term in case.terms:
            columns = np.array(case.positions_in(term))[moved].tolist()
            batch = PromptBatch.of(model, [term.prompt])
            for rows in in_passes(range(len(places)), model.config, batch.tokens_run):
                score, slope = _slopes(batch, term, columns, baseline, places[rows])
                scores[rows] += score
                slopes[np.ix_(rows, moved)] += slope
                progress("Taking more steps from the baseline", rows[-1] + 1, len(places))
        return scores, slopes

    effects, baseline_score, steps = integrate(line)
    words = [Word(_name(text, span), float(effects[span].sum()), span) for span in spans]
    return words, baseline_score, steps


def integrate(line: Line) -> tuple[np.ndarray, float, int]:
    """Each token's integral from 0 to 1, the score at 0, and the number of steps taken.

    The score is flat for most of the way and then leaps, so even steps would mostly be wasted.
    This is Simpson's rule on panels of three steps. A panel's integral should equal the change of
    the score across it, and the panels that miss by most are cut in two. Their errors are added
    without signs, so that the sum cannot come right by luck.
    """
    places = np.linspace(0, 1, FIRST_STEPS)
    scores, slopes = line(places)
    while True:
        widths = np.diff(places[::2])[:, None]
        panels = widths * (slopes[:-2:2] + 4 * slopes[1::2] + slopes[2::2]) / 6
        errors = np.abs(panels.sum(axis=1) - np.diff(scores[::2]))
        if not np.isfinite(errors).all():
            raise UsageError("The model overflows near the baseline. Choose another --view.")
        if errors.sum() <= _allowed_error(scores[-1] - scores[0]) or len(places) >= MOST_STEPS:
            return panels.sum(axis=0), float(scores[0]), len(places)
        # Several panels are cut at once, because a larger batch costs less for each step.
        gaps = np.flatnonzero(np.repeat(errors >= errors.max() / 4, 2))
        new = (places[gaps] + places[gaps + 1]) / 2
        new_scores, new_slopes = line(new)
        places, scores = np.insert(places, gaps + 1, new), np.insert(scores, gaps + 1, new_scores)
        slopes = np.insert(slopes, gaps + 1, new_slopes, axis=0)


def _allowed_error(change: float) -> float:
    return max(TOLERANCE * abs(change), ROUNDING)


def _slopes(
    batch: PromptBatch, term: Term, columns: list[int], baseline: Tensor, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The term's score at each place on the line, and its slope as (places, columns)."""
    model, scores = batch.model, []
    point = f"{reading_stack(model.config)}.embedding.tokens"
    real = model.network.embedding.tokens(batch.text[0, columns]) * model.config.embedding_scale

    def move(embeddings: Tensor) -> Tensor:
        moved = embeddings.detach().clone()
        moved[:, columns] = baseline + real.new_tensor(places)[:, None, None] * (real - baseline)
        return moved

    def score(logits: Tensor) -> Tensor:
        scores.append(term.scores(logits))
        return scores[0]

    gradient = batch.repeated(len(places)).gradients([point], score, {point: move})[point]
    return to_numpy(scores[0]), to_numpy((gradient[:, columns] * (real - baseline)).sum(dim=-1))


def _word_spans(prompt: Prompt) -> list[Span]:
    """Special tokens, blanks and what precedes a user's message stay as they are."""
    text = prompt.text
    fixed = {*text.markers, *text.blanks, *range(text.preamble)}
    return [word for word in text.words if fixed.isdisjoint(word)]


def _name(text: Tokens, span: Span) -> str:
    return text.spell(span).strip() or text.spell(span)


def _most_for(words: Sequence[Word]) -> list[Word]:
    ranked = sorted((word for word in words if word.effect > 0), key=lambda word: -word.effect)
    return [word for word in ranked if word.effect >= NEGLIGIBLE * ranked[0].effect]


def _removals(case: Case, words: list[Word]) -> tuple[list[Removal], Removal | None]:
    """The text without more and more top words and, if enough are left, without the weakest."""
    model, top = case.model, _most_for(words)[: min(REMOVED, len(words) - 1)]
    # A decoder that loses its last word is asked another question, which would be no fair control.
    others = words[:-1] if model.config.architecture == "decoder" else words
    others = sorted((word for word in others if word not in top), key=lambda x: abs(x.effect))
    sets = [top[: count + 1] for count in range(len(top))]
    if 0 < len(top) <= len(others):
        sets.append(others[: len(top)])
    if not sets:
        return [], None
    # For each of the answer's terms, one batch with a row for each shortened text.
    shortened = [_without(case, some) for some in sets]
    terms = list(zip(*(x.terms for x in shortened), strict=True))
    logits = [PromptBatch.of(model, [term.prompt for term in row]).logits() for row in terms]
    scores = torch.stack(list(map(row_scores, terms, logits))).sum(dim=0)
    chances = [answer_probabilities(model, x) for x in logits]
    whole = torch.stack([chances[i][:, id] for i, id in enumerate(case.answer.ids)]).prod(dim=0)
    found = [
        Removal(some, float(scores[i]), float(whole[i]), likeliest(model, chances[0][i], 1)[0])
        for i, some in enumerate(sets)
    ]
    return found[: len(top)], found[-1] if len(found) > len(top) else None


def _without(case: Case, words: Sequence[Word]) -> Case:
    """Only the new case's terms are of use, since its logits are still the whole text's."""
    prompt, gone = case.prompt, {position for word in words for position in word.positions}
    kept = [position for position in range(len(prompt.text)) if position not in gone]
    shorter = dataclasses.replace(
        prompt,
        text=Tokens.of(case.model.tokenizer, [prompt.text.ids[i] for i in kept]),
        blank=None if prompt.blank is None else bisect_left(kept, prompt.blank),
        segments=None if prompt.segments is None else [prompt.segments[i] for i in kept],
    )
    return dataclasses.replace(case, prompt=shorter, compare=None)
