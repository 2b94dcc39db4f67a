"""Checks on what was asked for, made before anything slow happens."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from tfm.model.storage import layout
from tfm.model.storage.locate import split_checkpoint
from tfm.model.storage.overwrite import RUN, check_folder
from tfm.model.training.settings import PRESETS, Settings, given
from tfm.tokenizer.bpe import END_OF_TEXT, MASK, check_vocab_size
from tfm.tokenizer.common.errors import TfmError, UsageError


def check_new_run(files: Sequence[Path], folder: Path, settings: Settings, force: bool) -> Settings:
    """Returns the settings with their preset filled in."""
    _check_data(files, settings)
    run, model = settings.run, given(settings.model)
    _require(
        not run.lora or bool(run.start_from), "--lora adapts a trained model. Add --from MODEL."
    )
    if run.start_from:
        fixed = model.keys() - {"context", "dropout"}
        fixed |= {name for name in ("preset", "tokenizer") if name in settings.values()}
        _require(
            not fixed, f"--from brings its own model and tokenizer. Leave out {_flags(fixed)}."
        )
        same = Path(run.start_from.removesuffix("@last")).resolve() == folder.resolve()
        _require(not same, "A run cannot be fine-tuned into its own folder. Choose another -o.")
    if "vocab_size" in model:
        _require(not settings.data.tokenizer, "--tokenizer sets the vocabulary. Drop --vocab-size.")
        masked = run.objective == "masked"
        check_vocab_size(model["vocab_size"], (END_OF_TEXT, MASK) if masked else (END_OF_TEXT,))
    if run.preset:
        for_pairs = "encoder_layers" in PRESETS[run.preset]
        kind = "pairs (--pairs, or --source and --target)" if for_pairs else "text"
        _require(for_pairs != bool(files), f"--preset {run.preset} is for {kind}.")
    _check_extras(settings)
    check_output(files, folder, settings, force)
    return settings.over(PRESETS[run.preset]) if run.preset else settings


def check_output(files: Sequence[Path], folder: Path, settings: Settings, force: bool) -> None:
    data = [value for value in vars(settings.data).values() if isinstance(value, Path | str)]
    base = split_checkpoint(settings.run.start_from or "")[0]
    check_folder(folder, RUN, force, [*files, *data, base])


def check_resume(folder: Path, settings: Settings) -> None:
    changed = settings.values().keys() - given(settings.machine).keys()
    changed -= {"time", "steps", "accumulate"}
    _require(not changed, f"A resumed run keeps its settings. Leave out {_flags(changed)}.")
    _check_extras(settings)
    if not (folder.is_dir() and layout.is_run(folder)):
        raise TfmError(
            f"{folder} holds no run to resume. Check the path, or start one with: "
            f"tfm train FILE -o {folder}"
        )


def _check_data(files: Sequence[Path], settings: Settings) -> None:
    data = settings.data
    for one, other in (("source", "target"), ("valid_source", "valid_target")):
        both = (getattr(data, one) is None) == (getattr(data, other) is None)
        _require(both, f"{_flags({one, other})} go together. Give both.")
    kinds = "text files, --pairs FILE, or --source FILE --target FILE"
    count = sum(map(bool, (files, data.pairs, data.source)))
    _require(count > 0, f"There is nothing to train on. Give {kinds}.")
    _require(count < 2, f"There is more than one kind of data. Give only one of: {kinds}.")
    _require(not (data.valid and data.valid_source), "Give --valid or --valid-source, not both.")
    if files:
        _require(not data.valid_source, "--valid-source is for pairs. With text, use --valid.")
        _require(not settings.model.encoder_layers, "--encoder-layers is for pairs. Use --layers.")
    else:
        _require(not settings.run.objective, "--objective is for text. Leave it out with pairs.")
    if settings.learning.split_tokens:
        causal = bool(files) and settings.run.objective != "masked"
        _require(causal, "--split-tokens is for next-token training on text. Leave it out.")
    paths = [*files, *(value for value in vars(data).values() if isinstance(value, Path))]
    _require(paths.count(Path("-")) < 2, "Standard input can be read only once. Give a file.")
    if any(path == Path() for path in paths[len(files) :]):  # which is what "" turns into
        raise UsageError("A file's name is empty, or is the current folder. Name a file.")
    for path in paths:
        if path != Path("-") and not path.exists():
            raise TfmError(f"{path} does not exist. Check the path.")


def _check_extras(settings: Settings) -> None:
    if settings.machine.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise TfmError(
            "--tensorboard needs a package that is missing. Run: pip install tensorboard"
        )


def _flags(names: set[str]) -> str:
    flags = ("--from" if name == "start_from" else f"--{name.replace('_', '-')}" for name in names)
    return " and ".join(sorted(flags))


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)
