"""Several models side by side: the settings that differ, and what makes their scores unfair.

No torch, so that looking at runs is quick.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tfm.model.storage import layout
from tfm.model.storage.record import Metric, Record
from tfm.model.storage.summary import Summary
from tfm.model.storage.tokens import read_tokens
from tfm.tokenizer.common.errors import TfmError

# Runs whose counts of tokens differ by less than this share have read the same amount. Batches of
# examples vary a little in size.
_SAME_AMOUNT = 0.05
_IDS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Comparison:
    summaries: Sequence[Summary]
    metric: Metric | None  # the first run's main metric
    differences: dict[str, list[Any]]  # each setting that differs, with its value in each model
    warnings: list[str]

    @property
    def scores(self) -> list[float | None]:
        """None for a model that has no stored score in this metric."""
        return [
            run.score if run.record and run.record.monitor == self.metric else None
            for run in self.summaries
        ]


def compare(summaries: Sequence[Summary]) -> Comparison:
    summaries = [_until_its_snapshot(summary) for summary in summaries]
    runs = [summary for summary in summaries if summary.record]
    metric = _record(runs[0]).monitor if runs else None
    warnings = _warnings(runs) if len(runs) > 1 else []
    return Comparison(summaries, metric, differences(summaries), warnings)


def differences(summaries: Sequence[Summary]) -> dict[str, list[Any]]:
    settings = [_settings(summary) for summary in summaries]
    found = {
        name: [own.get(name) for own in settings]
        for name in dict.fromkeys(name for own in settings for name in own)
        # A pretrained model has no training settings, which is not a difference in them.
        if len({repr(own[name]) for own in settings if name in own}) > 1
    }
    # These only repeat what other settings say, unless a model sets them apart.
    configs = [summary.config for summary in summaries]
    if all(config.kv_heads == config.heads for config in configs):
        found.pop("kv_heads", None)
    if all(config.heads * config.head_width == config.width for config in configs):
        found.pop("head_width", None)
    if all(config.qkv_bias == config.bias for config in configs):
        found.pop("qkv_bias", None)
    return found


def tasks_differ(runs: Sequence[Summary]) -> bool:
    def task(run: Summary) -> Hashable:
        record = _record(run)
        return record.objective, record.monitor, record.data.answer_after

    return _differ(runs, task)


def validation_differs(runs: Sequence[Summary]) -> bool:
    sizes_differ = _differ(runs, lambda run: _record(run).data.valid_bytes)
    return sizes_differ or _differ(runs, _validation_checksum)


def _until_its_snapshot(summary: Summary) -> Summary:
    """RUN@STEP is compared as it was at that step."""
    if (step := summary.snapshot) is None:
        return summary
    return dataclasses.replace(summary, metrics=[r for r in summary.metrics if r["step"] <= step])


def _settings(summary: Summary) -> dict[str, Any]:
    settings = summary.config.to_dict()
    if record := summary.record:
        settings |= {"objective": record.objective} | dataclasses.asdict(record.recipe)
        for name in ("expected_steps", "most_steps", "keep_last", "padded"):  # no flag sets these
            del settings[name]
        if record.recipe.window == summary.config.context:
            del settings["window"]
        machine = record.execution
        settings |= {"device": machine.device, "precision": machine.precision}
        settings |= {"threads": machine.threads, "train_bytes": record.data.train_bytes}
        code = summary.code
        settings["code"] = f"{code.describe()} ({code.checksum[:6]})" if code else "tfm's"
    return settings


def _warnings(runs: Sequence[Summary]) -> list[str]:
    warnings = [
        f"{run.name} can see the token that it is to predict, so its score means nothing."
        for run in runs
        if run.sees_future
    ]
    if tasks_differ(runs):
        warnings.append("They learned different tasks, so their scores cannot be compared.")
    elif validation_differs(runs):
        warnings.append(
            "They were scored on different validation text, so a better score may only mean an "
            "easier text. Score each on one file with tfm evaluate."
        )
    if _differ(runs, _vocabulary):
        warnings.append(
            "Their tokenizers differ, so a step covers more text in one than in another. "
            "To share one, train with --tokenizer RUN."
        )
    return warnings + _budget_warnings(runs)[:1]


def _budget_warnings(runs: Sequence[Summary]) -> list[str]:
    """The plainest reason comes first."""
    recipe, read, warnings = _record(runs[0]).recipe, [run.tokens for run in runs], []
    if _differ(runs, lambda run: (_record(run).recipe.steps, _record(run).recipe.seconds)):
        warnings.append(
            "Their budgets differ, and the longer training has the advantage. "
            "Give each the same --steps."
        )
    if any(run.snapshot is not None for run in runs):
        if _differ(runs, lambda run: run.steps):
            warnings.append("They are from different steps, so their budgets differ.")
    else:
        for run in runs:
            if run.diverged_at:
                warnings.append(f"{run.name} diverged at step {run.diverged_at:,}.")
            elif not run.is_finished:
                warnings.append(f"{run.name} has not used all of its budget yet.")
    if recipe.steps and min(read) < (1 - _SAME_AMOUNT) * max(read):
        warnings.append(
            f"They took as many steps, but read from {min(read):,} to {max(read):,} tokens, so "
            "their budgets differ. Give each the same --batch-tokens."
        )
    if recipe.seconds and _differ(runs, _machine):
        warnings.append(
            "They had the same time on different devices or threads, so their budgets differ. "
            "Give each the same --steps."
        )
    return warnings


def _differ(runs: Sequence[Summary], fact: Callable[[Summary], Hashable]) -> bool:
    """None stands for a fact that is not known."""
    return len({fact(run) for run in runs} - {None}) > 1


def _record(run: Summary) -> Record:
    assert run.record is not None
    return run.record


def _machine(run: Summary) -> Hashable:
    execution = _record(run).execution
    return execution.device, execution.threads, execution.ranks


def _vocabulary(run: Summary) -> tuple[bytes, ...]:
    """The bytes of each token. Special tokens separate documents, and are not text."""
    tokenizer = layout.read_tokenizer(run.folder, layout.read_config(run.folder))
    ids = range(tokenizer.vocab_size)
    return tuple(b"" if id in tokenizer.special_ids else tokenizer.token_bytes(id) for id in ids)


def _validation_checksum(run: Summary) -> bytes | None:
    """The checksum is of the text and not of its ids, which depend on the tokenizer."""
    try:
        ids = read_tokens(run.folder, "valid")
    except TfmError:  # a run is often shared without its text
        return None
    vocabulary, checksum = dict(enumerate(_vocabulary(run))), hashlib.sha256()
    for start in range(0, len(ids), _IDS_AT_ONCE):
        part = ids[start : start + _IDS_AT_ONCE].tolist()
        checksum.update(b"".join(vocabulary.get(id, b"") for id in part))
    return checksum.digest()
