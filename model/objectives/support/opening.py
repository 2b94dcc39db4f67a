"""Opening the user's files for training, as the objectives that could learn from them need."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from tfm.model.objectives.objective import Objective
from tfm.model.objectives.support.choose import Objectives, candidates, choose, fitting, layouts_of
from tfm.model.objectives.support.settings import DataSettings, ObjectiveSettings
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.pairs import AlignedFiles
from tfm.tokenizer.readers.settings import ReadSettings

Lists = Literal["never", "detect", "always"]


def open_training(
    files: Sequence[Path],
    data: DataSettings,
    options: ObjectiveSettings,
    reading: ReadSettings,
    base: Model | None,
    notify: Notify,
) -> tuple[type[Objective], Corpus]:
    """The training data, and the objective that learns from it."""
    objectives = candidates(not files, options.objective, options.reward)
    able = fitting(objectives, base.config, training=True) if base else objectives
    corpus: Corpus
    if data.source and data.target:
        for train, valid in ((data.source, data.valid_source), (data.target, data.valid_target)):
            if valid and train.exists() and valid.exists() and train.samefile(valid):
                raise UsageError(
                    f"{train} is both the training and the validation data, so the score would "
                    "flatter. Leave out --valid-source and --valid-target to hold a part out."
                )
        corpus = AlignedFiles(data.source, data.target, reading, notify)
    else:
        corpus = Corpus(
            [data.pairs] if data.pairs else files,
            reading,
            notify,
            lists=_when_to_read_lines(able, options),
            layouts=layouts_of([*able, *objectives]),
            exclude=[data.valid],
        )
    model = (base.name, base.config) if base else None
    return choose(corpus, objectives, model, training=True), corpus


def open_validation(
    objective: type[Objective], corpus: Corpus, data: DataSettings, notify: Notify
) -> Corpus | None:
    """The user's own, or the validation split that lies beside the training data."""
    reading = corpus.settings
    if data.valid_source and data.valid_target:
        return AlignedFiles(data.valid_source, data.valid_target, reading, notify)
    if data.valid is None:
        valid = corpus.other_split("valid")
    else:
        lists: Lists = "always" if corpus.kind == "lines" else "never"
        layouts = layouts_of([objective, *candidates(corpus.kind == "pairs")])
        valid = Corpus([data.valid], reading, notify, lists=lists, layouts=layouts, split="valid")
    if valid and not objective.takes(valid.kind):
        raise TfmError(
            f"{valid.name} is not {objective.learns_from}, unlike the training data. "
            "Give the same kind of data, or leave out --valid."
        )
    return valid


def _when_to_read_lines(objectives: Objectives, options: ObjectiveSettings) -> Lists:
    """When a plain file is read as a list, with an item on each line, and not as running text."""
    if not any(each.takes("lines") and not each.takes("text") for each in objectives):
        return "never"  # it would not change what is learned
    if options.answer_after or not any(each.takes("text") for each in objectives):
        return "always"
    return "detect"
