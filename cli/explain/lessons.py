"""The views that go beyond the weights: steps, heads, positions, embeddings and ablation."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tfm.cli.explain.settings import Focus
from tfm.cli.explain.study import Report, Study
from tfm.cli.explain.weights import checked_window
from tfm.cli.views.attention_embeddings import depth_name, draw_embeddings, similarity_matrices
from tfm.cli.views.attention_heads import draw_ablation, draw_scores, score_matrix
from tfm.cli.views.attention_positions import draw_positions
from tfm.cli.views.attention_steps import MAX_TOKENS, Steps, stage_matrices
from tfm.cli.views.heatmap import Matrix, numbered
from tfm.model.inspection.ablation import Outcome, ablate
from tfm.model.inspection.embeddings import nearest_tokens, word_vectors
from tfm.model.inspection.heads import Head, Kind
from tfm.model.inspection.induction import probe_scores
from tfm.model.inspection.patterns import statistics
from tfm.model.inspection.positions import TRIAL_POSITIONS, study_positions
from tfm.model.inspection.steps import full_lesson, simple_lesson
from tfm.model.inspection.tokens import Tokens


def steps(study: Study, focus: Focus) -> Report:
    head = None if focus.simple else next(iter(study.asked(focus)), Head(0, 0))
    kind = own_stack(study, focus) if head is None else study.kind(focus)
    seen, network = study.internals(kind), study.model.network
    lesson = simple_lesson(seen) if head is None else full_lesson(network, seen, kind, head)
    queries, keys = study.passage.entering(kind), study.passage.sides(kind)[1]
    window = checked_window(focus, len(queries))
    followed = min(len(queries), window.stop if window else MAX_TOKENS) - 1
    if focus.token is not None:
        followed = queries.find(focus.token)[0][-1]
    matrices = stage_matrices(lesson, queries, keys)
    data = {
        "steps": {name: matrix.shown() for name, matrix in matrices.items()},
        "check": {"agrees": lesson.agrees, "largest_difference": lesson.error},
    }
    config = study.model.config
    return Report(
        lambda screen: Steps(
            lesson, config, kind, head, queries, keys, followed, window, screen
        ).draw(),
        lambda: list(matrices.values()),
        data,
        next=Focus(view="steps", kind=focus.kind) if focus.simple else None,
    )


def heads(study: Study, focus: Focus) -> Report:
    kind, chosen = study.kind(focus), study.asked(focus)
    scores = study.once(
        (kind, "scores"),
        lambda: (
            probe_scores(study.model, study.passage, kind, study.seed)
            | statistics(study.record(kind))
        ),
    )
    named = {name: {str(h): x for h, x in values.items()} for name, values in scores.items()}
    kinds = ("previous", "alignment", "induction", "duplicate")
    clearest = max(((x, h) for k in kinds for h, x in scores.get(k, {}).items()), default=None)
    return Report(
        lambda screen: draw_scores(scores, chosen, screen),
        lambda: [score_matrix(name, values) for name, values in scores.items() if values],
        {"scores": named},
        next=Focus(view="map", head=[str(clearest[1])], kind=focus.kind) if clearest else None,
    )


def positions(study: Study, focus: Focus) -> Report:
    facts = study.once("positions", lambda: study_positions(study.model))
    places, dimensions = map(numbered, facts.vectors.shape)
    data = {
        "scheme": facts.scheme,
        "vectors": facts.vectors,
        "similarity": facts.similarity,
        "likeness": {"at": TRIAL_POSITIONS, **facts.likeness},
        "order": facts.order,
    }
    return Report(
        lambda screen: draw_positions(facts, screen),
        lambda: [
            Matrix("vectors", facts.vectors, places, dimensions, signed=True),
            Matrix("similarity", facts.similarity, places, places, signed=True),
        ],
        {"position_scheme": data},
    )


def embeddings(study: Study, focus: Focus) -> Report:
    kind = own_stack(study, focus)
    study.asked(dataclasses.replace(focus, kind=kind))  # checks the layer
    tokens = study.passage.entering(kind)
    words = tokens.merged()
    vectors = study.once((kind, "words"), lambda: word_vectors(study.internals(kind), tokens))
    depth = len(vectors) // 2 if focus.layer is None else focus.layer + 1
    word = _telling_word(words)
    if focus.token is not None:
        word = tokens.word_at(tokens.find(focus.token)[0][0])
    nearest = nearest_tokens(study.model, vectors[:, word], words.labels[word])
    window = checked_window(focus, len(words))
    matrices = similarity_matrices(vectors, words, depth)
    data = {
        "words": words.labels,
        "word": word,
        "layer": depth - 1,
        "cosine": {"input": matrices[0].values, "output": matrices[1].values},
        "dot": {"input": matrices[2].values, "output": matrices[3].values},
        "nearest": {depth_name(at): dict(found) for at, found in enumerate(nearest)},
    }
    return Report(
        lambda screen: draw_embeddings(vectors, words, word, depth, nearest, screen, window),
        lambda: matrices,
        {"embeddings": data},
    )


def ablation(study: Study, focus: Focus, off: Sequence[Head]) -> Report:
    result = ablate(study.model, study.passage, study.kind(focus), off, study.seed)
    outcomes = [result.intact, result.ablated, *result.controls]
    data = {
        "place": result.place,
        "intact": _outcome(result.intact),
        "ablated": _outcome(result.ablated),
        "controls": [_outcome(control) for control in result.controls],
    }
    losses = np.array([[x.loss, x.repeat_loss] for x in outcomes], dtype=np.float32)  # None: NaN
    names = [" ".join(map(str, outcome.heads)) or "intact" for outcome in outcomes]
    return Report(
        lambda screen: draw_ablation(result, screen),
        lambda: [Matrix("ablation", losses, names, ["loss", "repeat_loss"], ~np.isnan(losses))],
        {"ablation": data},
    )


def own_stack(study: Study, focus: Focus) -> Kind:
    """Cross-attention has no tokens of its own, so views of vectors take the source's."""
    kind = study.kind(focus)
    return "encoder" if kind == "cross" else kind


def _telling_word(words: Tokens) -> int:
    """The longest word that occurs twice, whose copies can be watched parting; or the longest."""
    counts = Counter(words.ids)

    def interest(i: int) -> tuple[bool, bool, int]:
        name = words.labels[i].strip()
        return name.isalpha(), counts[words.ids[i]] > 1 and i > 0, len(name)

    return max(range(len(words)), key=interest)


def _outcome(outcome: Outcome) -> dict[str, object]:
    return dataclasses.asdict(outcome) | {"heads": [str(head) for head in outcome.heads]}
