"""From the user's files to an objective, and from there to the run's token files."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from tfm.model.data.split import Splitter
from tfm.model.objectives import choose
from tfm.model.objectives.objective import Objective
from tfm.model.objectives.preparation import Preparation, Prepared
from tfm.model.storage import layout
from tfm.model.storage.locate import load_tokenizer
from tfm.model.storage.record import Record
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import source_checksum, tokens_checksum
from tfm.model.training.scaling import Budget, choose_vocab_size
from tfm.model.training.settings import Settings, given
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.pairs import AlignedFiles
from tfm.tokenizer.readers.fields import show_fields

_READ_PER_SECOND = 400_000  # characters for each second of the budget; tokenizing takes a fifth


def prepare_data(
    files: Sequence[Path],
    folder: Path,
    settings: Settings,
    budget: Budget,
    base: Model | None,
    notify: Notify,
) -> tuple[type[Objective], Prepared]:
    objective, corpus = _open_training_data(files, settings, base, notify)
    valid = _open_validation_data(objective, corpus, settings, notify)
    tokenizer = base.tokenizer if base else None
    if settings.data.tokenizer:
        tokenizer = load_tokenizer(settings.data.tokenizer, notify)
    most_characters = math.inf
    if budget.seconds is not None:
        # Twice what a small model could train on, at 4 characters a token, if there is time.
        usable = 8 * budget.small_model_tokens()
        most_characters = max(4e6, min(usable, _READ_PER_SECOND * budget.seconds))
    job = Preparation(
        folder,
        corpus,
        valid,
        settings.objective,
        Splitter(notify, most_characters, valid_is_given=valid is not None),
        notify,
        lambda characters: choose_vocab_size(characters, budget.for_data(objective, characters)),
        base,
        tokenizer,
        settings.model.vocab_size,
        settings.model.context,
    )
    prepared, match = objective.prepare(job), corpus.match
    sources = {
        str(path.resolve()): source_checksum(path, folder.parent)
        for path in [*files, *settings.data.paths]
        if path.is_file() or path.is_dir()  # a pipe can be read only once
    }
    return objective, prepared.with_facts(
        held_out=valid is None,
        copies=job.splitter.copies,
        fields={role: show_fields(names) for role, names in match.used.items()} if match else {},
        left_out=show_fields(match.left_out) if match and match.left_out else "",
        sources=sources,
        checksum=tokens_checksum(folder),
    )


def copy_data(run: Path, folder: Path) -> tuple[type[Objective], Prepared]:
    """Take over what was prepared for another run."""
    config = layout.read_config(run)
    record = Record.of(run, config)
    own = shutil.ignore_patterns(Path(layout.PRIVATE).name, Path(layout.DATA_LIST).name)
    shutil.copytree(run / layout.DATA, folder / layout.DATA, ignore=own)
    prepared = Prepared(layout.read_tokenizer(run, config), record.data, config.chat_template)
    return choose.objective_named(record.objective), prepared


def _open_training_data(
    files: Sequence[Path], settings: Settings, base: Model | None, notify: Notify
) -> tuple[type[Objective], Corpus]:
    data, reading = settings.data, settings.reading
    objectives = choose.candidates(
        not files, settings.objective.objective, settings.objective.reward
    )
    able = choose.fitting(objectives, base.config, training=True) if base else objectives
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
            lists=_when_to_read_lines(able, settings),
            layouts=choose.layouts_of([*able, *objectives]),
            exclude=[data.valid],
        )
    model = (base.name, base.config) if base else None
    objective = choose.choose(corpus, objectives, model, training=True)
    changed = [name for name, value in settings.values().items() if value]
    choose.check_flags(objective, [*changed, *given(settings.objective)])
    return objective, corpus


def _when_to_read_lines(
    objectives: choose.Objectives, settings: Settings
) -> Literal["never", "detect", "always"]:
    """When a plain file is read as a list, with an item on each line, and not as running text."""
    if not any(each.takes("lines") and not each.takes("text") for each in objectives):
        return "never"  # it would not change what is learned
    if settings.objective.answer_after or not any(each.takes("text") for each in objectives):
        return "always"
    return "detect"


def _open_validation_data(
    objective: type[Objective], corpus: Corpus, settings: Settings, notify: Notify
) -> Corpus | None:
    """The user's own, or the validation split that lies beside the training data."""
    data, reading = settings.data, settings.reading
    if data.valid_source and data.valid_target:
        return AlignedFiles(data.valid_source, data.valid_target, reading, notify)
    if data.valid is None:
        valid = corpus.other_split("valid")
    else:
        lists: Any = "always" if corpus.kind == "lines" else "never"
        layouts = choose.layouts_of([objective, *choose.candidates(corpus.kind == "pairs")])
        valid = Corpus([data.valid], reading, notify, lists=lists, layouts=layouts, split="valid")
    if valid and not objective.takes(valid.kind):
        raise TfmError(
            f"{valid.name} is not {objective.learns_from}, unlike the training data. "
            "Give the same kind of data, or leave out --valid."
        )
    return valid
