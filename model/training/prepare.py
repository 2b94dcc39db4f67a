"""From the user's files to an objective, and from there to the run's token files."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from tfm.model.data.split import Splitter
from tfm.model.objectives.objective import Objective
from tfm.model.objectives.support import choose
from tfm.model.objectives.support.opening import open_training, open_validation
from tfm.model.objectives.support.preparation import Preparation, Prepared
from tfm.model.storage import layout
from tfm.model.storage.locate import load_tokenizer
from tfm.model.storage.record import Record
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import source_checksum, tokens_checksum
from tfm.model.training.scaling import Budget, choose_vocab_size
from tfm.model.training.settings import Settings, given
from tfm.tokenizer.common.notices import Notify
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
    data, reading = settings.data, settings.reading
    objective, corpus = open_training(files, data, settings.objective, reading, base, notify)
    changed = [name for name, value in settings.values().items() if value]
    choose.check_flags(objective, [*changed, *given(settings.objective)])
    valid = open_validation(objective, corpus, data, notify)
    tokenizer = base.tokenizer if base else None
    if settings.data.tokenizer:
        tokenizer = load_tokenizer(settings.data.tokenizer, notify)
    most_characters = math.inf
    if budget.seconds is not None:
        # Twice what a small model could train on, if there is time.
        usable = 2 * budget.small_model_characters()
        most_characters = max(4e6, min(usable, _READ_PER_SECOND * budget.seconds))
    job = Preparation(
        folder,
        corpus,
        valid,
        settings.objective,
        Splitter(notify, most_characters, valid_is_given=valid is not None),
        notify,
        lambda size: choose_vocab_size(size, budget.with_softmax_for(objective, size)),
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
