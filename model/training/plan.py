"""What happens before the first step: a new run is planned and written, or an old one checked."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import torch

from tfm.model.config import ModelConfig
from tfm.model.kernels.switch import kernels_enabled
from tfm.model.storage import layout
from tfm.model.storage.claim import staging
from tfm.model.storage.code import record_code, require_same_code
from tfm.model.storage.loading import describe_base, load_model
from tfm.model.storage.record import Record
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import SPLITS, read_tokens, source_checksum, tokens_checksum
from tfm.model.training.checkpoint import TrainState, read_state
from tfm.model.training.clock import Stopwatch
from tfm.model.training.distributed import ProcessGroup
from tfm.model.training.execution import matmul_speed, plan_execution, precision_for
from tfm.model.training.prepare import copy_data, prepare_data
from tfm.model.training.recipe import choose_recipe
from tfm.model.training.scaling import Budget, DataSize, choose_model
from tfm.model.training.settings import DEFAULT_SECONDS, Settings, given, parse_duration
from tfm.model.training.snapshots import check_disk_space
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify, ignore


def create_run(
    files: Sequence[Path],
    folder: Path,
    settings: Settings,
    group: ProcessGroup,
    stopwatch: Stopwatch,
    notify: Notify,
    data_from: Path | None = None,
) -> Model | None:
    """Write the token files, the tokenizer and config.json.

    Returns the model to be fine-tuned, if there is one, so that it is not loaded twice.
    """
    origin = settings.run.start_from
    base = load_model(origin, "cpu", notify) if origin else None
    if base and (settings.model.context or 0) > base.config.context:
        raise UsageError(f"{base.name} has a context of {base.config.context:,}. Lower --context.")
    budget = make_budget(settings, group, stopwatch)
    with staging(folder) as stage:
        if data_from is None:
            objective_class, prepared = prepare_data(files, stage, settings, budget, base, notify)
        else:
            objective_class, prepared = copy_data(data_from, stage)
        data, tokenizer = prepared.data, prepared.tokenizer
        tokens = len(read_tokens(stage, "train"))
        architecture = base.config.architecture if base else objective_class.architectures[0]
        size = DataSize(architecture, tokenizer.vocab_size, tokens, data.longest, data.context)
        budget = dataclasses.replace(budget, spent=stopwatch.read())
        budget = budget.with_softmax_for(objective_class, data.train_bytes, tokenizer.vocab_size)
        config = _tuned(base, settings) if base else choose_model(size, budget, settings)
        changes = {k: v for k, v in data.model.items() if k not in given(settings.model)}
        config = ModelConfig.from_dict(config.to_dict() | changes)
        batch_tokens = functools.partial(objective_class.batch_tokens, data=data)
        defaults = functools.partial(objective_class.defaults, data=data)
        recipe = choose_recipe(size, config, budget, settings, batch_tokens, defaults)
        _mention_windows(size, config, recipe.window, settings, notify)
        check_disk_space(folder, config, recipe.lora, settings.machine.snapshots or 0)
        execution = plan_execution(config, recipe, settings, group, ignore)

        record = Record(
            recipe,
            execution,
            data,
            settings.values(),
            objective_class.name,
            objective_class.metrics,
        )
        objective = objective_class(stage, record, tokenizer, settings.objective, ignore)
        blind, by_frequency = objective.guessing()
        record = dataclasses.replace(
            record, metrics=objective.metrics, blind_guess=blind, frequency_guess=by_frequency
        )
        del objective  # Windows cannot move its token files while they are open
        layout.write_description(
            stage,
            config,
            tokenizer,
            prepared.chat_template or (base.chat_template if base else None),
            record.to_dict(),
            base.family if base else None,
            describe_base(base) if base and recipe.lora else None,
        )
    record_code(folder, config)
    return base


def reopen_run(folder: Path, settings: Settings, notify: Notify) -> None:
    """Check that the run's data is as it was, and record any new budget."""
    config = layout.read_config(folder)
    record = Record.of(folder, config)
    require_same_code(folder, config.model, training=True)
    _check_data(folder, record, notify)
    _change_budget(folder, record, settings)
    record_code(folder, config.model)


def make_budget(settings: Settings, group: ProcessGroup, stopwatch: Stopwatch) -> Budget:
    run = settings.run
    timed, precision = run.steps is None, precision_for(settings, group)
    # A sampled softmax saves only time, and only through the CPU's kernel.
    may_save = timed and group.device.type == "cpu" and kernels_enabled() and not run.start_from
    sampled = settings.learning.sampled_softmax
    return Budget(
        seconds=(parse_duration(run.time) if run.time else DEFAULT_SECONDS) if timed else None,
        steps=run.steps,
        device=group.device.type,
        speed=matmul_speed(group.device, precision) if timed else 0.0,
        threads=torch.get_num_threads(),
        ranks=group.size,
        spent=stopwatch.read(),
        fixed_batch=settings.learning.batch_tokens,
        precision=precision,
        sampled_softmax=sampled if may_save else bool(sampled),
    )


def _tuned(base: Model, settings: Settings) -> ModelConfig:
    return dataclasses.replace(base.config, dropout=settings.model.dropout or 0.0)


def _mention_windows(
    sizes: DataSize, config: ModelConfig, window: int, settings: Settings, notify: Notify
) -> None:
    """Tell the user if running text is read in other windows than they would expect."""
    if sizes.longest:  # these are examples, which are read whole
        return
    left_open = not (settings.learning.short_context or settings.run.start_from)
    if config.positions != "rotary" and left_open and window > 64:
        notify(
            f"With --positions {config.positions}, all windows have {window:,} tokens, where RoPE "
            f"mostly gets shorter ones at first. To compare fairly, give both runs "
            f"--short-context {window}."
        )
    # A pretrained model may have short windows of its own, for which the text is not to blame.
    is_models_window = settings.run.start_from and window < sizes.tokens - 1
    expected = settings.model.context or (window if is_models_window else 128)
    if window < expected:
        notify(
            f"The training text has only {sizes.tokens - 1:,} tokens, "
            f"so it is read in shorter windows of {window:,}."
        )


def _check_data(folder: Path, record: Record, notify: Notify) -> None:
    for split in SPLITS:
        read_tokens(folder, split)
    if tokens_checksum(folder) != record.data.checksum:
        raise TfmError(
            f"The token files in {folder / layout.DATA} have changed since training began. "
            f"Restore them, or fine-tune on the text with --from {folder}."
        )
    for name, before in record.data.sources.items():
        if Path(name).exists() and source_checksum(Path(name), folder) != before:
            notify(
                f"{name} has changed since this run began. Training goes on with the run's own "
                f"copy of the old text. To learn the new text, start a run with --from {folder}."
            )


def _change_budget(folder: Path, record: Record, settings: Settings) -> None:
    """On resuming, --steps is the new total and --time is how much longer to go on."""
    state, run, recipe = read_state(folder), settings.run, record.recipe
    if state is None and (folder / layout.BEST).exists() and not (folder / layout.UNSAVED).exists():
        raise TfmError(f"{folder} has no {layout.LAST}. Train on from it with --from {folder}.")
    state = state or TrainState()
    if run.steps is not None:
        recipe = dataclasses.replace(recipe, steps=run.steps, seconds=None, most_steps=None)
    elif run.time is not None:
        seconds = state.seconds + parse_duration(run.time)
        recipe = dataclasses.replace(recipe, steps=None, seconds=seconds, most_steps=None)
    if state.progress_under(recipe) >= 1:
        raise UsageError(
            f"{folder} has finished, at step {state.step:,}. To train it further, add --time, "
            "or --steps with a larger total."
        )
    if settings.machine.stop_after and settings.machine.stop_after <= state.step:
        raise UsageError(f"{folder} is at step {state.step:,} already. Raise --stop-after.")
    if recipe != record.recipe:
        training = dataclasses.replace(record, recipe=recipe).to_dict()
        config = dataclasses.replace(layout.read_config(folder), training=training)
        layout.write_config(folder, config)
