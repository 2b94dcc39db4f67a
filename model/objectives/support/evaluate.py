"""The way into scoring a model: open the test data, and find the objective that scores it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfm.model.config import ModelConfig
from tfm.model.data.choices import with_template_fields
from tfm.model.evaluation.as_trained import read_as_trained
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.scores import Scores
from tfm.model.evaluation.settings import PairFiles, Scoring, check_test_files
from tfm.model.objectives.objective import Objective
from tfm.model.objectives.support.choose import candidates, check_flags, choose, fitting, layouts_of
from tfm.model.storage.run import Model
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.pairs import AlignedFiles
from tfm.tokenizer.readers.settings import ReadSettings


def evaluate(
    model: Model,
    files: Sequence[Path],
    pair_files: PairFiles,
    scoring: Scoring,
    reading: ReadSettings,
    notify: Notify = ignore,
) -> Scores:
    objective, corpus = open_test(
        model.name, model.config, model.training, files, pair_files, scoring, reading, notify
    )
    return objective.evaluate(Evaluation(model, corpus, scoring, notify=notify))


def open_test(
    name: str,
    config: ModelConfig,
    training: dict[str, Any],
    files: Sequence[Path],
    pair_files: PairFiles,
    scoring: Scoring,
    reading: ReadSettings,
    notify: Notify,
) -> tuple[type[Objective], Corpus]:
    """This needs no weights, so a wrong file can be refused before they are loaded."""
    check_test_files(files, pair_files)
    objectives = candidates(are_pairs=not files, reward=scoring.reward)
    corpus: Corpus
    if pair_files.source and pair_files.target:
        corpus = AlignedFiles(pair_files.source, pair_files.target, reading, notify)
    else:
        layouts = layouts_of([*fitting(objectives, config, training=False), *objectives])
        layouts = with_template_fields(layouts, scoring.template)
        paths = [pair_files.pairs] if pair_files.pairs else files
        as_list = bool(files) and not any(objective.takes("text") for objective in objectives)
        corpus = read_as_trained(paths, reading, training, layouts, notify, as_list)
    objective = choose(corpus, objectives, (name, config), training=False)
    fields = dataclasses.fields(scoring)
    check_flags(objective, [f.name for f in fields if getattr(scoring, f.name) != f.default])
    corpus.announce_fields()
    if training.get("objective") == "rewards" and corpus.match and scoring.reward is None:
        notify(f"Scoring {objective.learns_from}. For the reward of its own answers, add --reward.")
    return objective, corpus
