"""The table of views. A new way to look inside a model is a function, a drawing and a line here.

The terminal, the explorer, --json, slides, pages, CSV and notebooks all follow from that line.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfm.cli.views.attention import (
    ablation,
    embeddings,
    heads,
    history,
    maps,
    positions,
    steps,
    text,
)
from tfm.cli.views.attention import overview as attention_overview
from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.prediction import (
    attribution,
    circuit,
    lens,
    neuron,
    next_token,
    overview,
    patching,
    tracing,
    words,
)
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Lines, Screen
from tfm.model.inspection.attention.ablation import ablate_heads
from tfm.model.inspection.attention.embeddings import compare_words
from tfm.model.inspection.attention.history import head_history
from tfm.model.inspection.attention.positions import position_facts
from tfm.model.inspection.attention.scores import score_heads
from tfm.model.inspection.attention.steps import lesson
from tfm.model.inspection.attention.weights import head_maps, survey_heads, word_attention
from tfm.model.inspection.prediction.attribution import direct_attribution
from tfm.model.inspection.prediction.circuit import find_circuit
from tfm.model.inspection.prediction.lens import logit_lens
from tfm.model.inspection.prediction.neuron import neuron_examples
from tfm.model.inspection.prediction.next_token import next_distribution
from tfm.model.inspection.prediction.overview import survey_prediction
from tfm.model.inspection.prediction.patching import activation_patching
from tfm.model.inspection.prediction.tracing import causal_tracing
from tfm.model.inspection.prediction.words import word_effects
from tfm.model.inspection.view import Result, ViewInput


@dataclass(frozen=True)
class View:
    compute: Callable[[ViewInput, Any], Result]  # from the input and the command's settings
    slides: Callable[[Any, Screen], list[Slide]]  # of that result; a terminal stacks them
    matrices: Callable[[Any], list[Matrix]] = lambda result: []  # for CSV, NPZ and the web page
    first_on_page: Callable[[Any], tuple[str, int]] | None = None  # the matrix and row it opens on
    one_screen: Callable[[Any, Screen], Lines] | None = None  # for a terminal, in place of `slides`
    reads_prompts: bool = True  # False: it has no TEXT, and reads --input in its own way


ATTENTION_VIEWS = {
    "overview": View(survey_heads, attention_overview.slides, maps.matrices, maps.first_on_page),
    "map": View(head_maps, maps.slides, maps.matrices, maps.first_on_page),
    "text": View(word_attention, text.slides, maps.matrices, maps.first_on_page),
    "steps": View(lesson, steps.slides, steps.matrices, steps.first_on_page),
    "heads": View(score_heads, heads.slides, heads.matrices),
    "positions": View(position_facts, positions.slides, positions.matrices),
    "embeddings": View(
        compare_words, embeddings.slides, embeddings.matrices, embeddings.first_on_page
    ),
    "history": View(head_history, history.slides, history.matrices),
    "ablation": View(ablate_heads, ablation.slides, ablation.matrices),
}
PREDICTION_VIEWS = {
    "overview": View(
        survey_prediction, overview.slides, overview.matrices, one_screen=overview.one_screen
    ),
    "next": View(next_distribution, next_token.slides, next_token.matrices),
    "lens": View(logit_lens, lens.slides, lens.matrices),
    "attribution": View(direct_attribution, attribution.slides, attribution.matrices),
    "patching": View(activation_patching, patching.slides, patching.matrices),
    "circuit": View(find_circuit, circuit.slides, circuit.matrices),
    "words": View(word_effects, words.slides, words.matrices),
    "tracing": View(causal_tracing, tracing.slides, tracing.matrices),
    "neuron": View(neuron_examples, neuron.slides, neuron.matrices, reads_prompts=False),
}
VIEWS = {"explain-attention": ATTENTION_VIEWS, "explain-prediction": PREDICTION_VIEWS}
