"""Several models side by side: the settings that differ, and what makes their scores unfair.

No torch, so that looking at runs is quick.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tfm.model.storage import layout
from tfm.model.storage.summary import Summary
from tfm.model.storage.tokens import read_tokens
from tfm.model.training.recipe import Record
from tfm.tokenizer.common.errors import TfmError

# Runs whose counts of tokens differ by less than this have read the same amount. Batches of pairs
# and of lists vary a little in size.
_SAME_AMOUNT = 0.05


@dataclass(frozen=True)
class Comparison:
    summaries: Sequence[Summary]
    records: Sequence[Record | None]  # None for a model that tfm did not train
    differences: dict[str, list[Any]]  # each setting that differs, with its value in each model
    warnings: list[str]


def compare(summaries: Sequence[Summary]) -> Comparison:
    summaries = [_until_its_snapshot(summary) for summary in summaries]
    records = [read_record(summary) for summary in summaries]
    settings = [_settings(*pair) for pair in zip(summaries, records, strict=True)]
    differences = {
        name: [own.get(name) for own in settings]
        for name in dict.fromkeys(name for own in settings for name in own)
        # A pretrained model has no training settings, which is not a difference in them.
        if len({repr(own[name]) for own in settings if name in own}) > 1
    }
    # These two only repeat what heads and width say, unless a model sets them apart.
    configs = [summary.config for summary in summaries]
    if all(config.kv_heads == config.heads for config in configs):
        differences.pop("kv_heads", None)
    if all(config.heads * config.head_width == config.width for config in configs):
        differences.pop("head_width", None)
    runs = [(s, record) for s, record in zip(summaries, records, strict=True) if record]
    return Comparison(summaries, records, differences, _warnings(runs) if len(runs) > 1 else [])


def read_record(summary: Summary) -> Record | None:
    """How the model was trained, if tfm trained it."""
    folder = summary.folder
    return Record.of(folder, layout.read_config(folder)) if summary.training else None


def _until_its_snapshot(summary: Summary) -> Summary:
    """RUN@STEP is compared as it was at that step."""
    if (step := summary.snapshot) is None:
        return summary
    return dataclasses.replace(summary, metrics=[r for r in summary.metrics if r["step"] <= step])


def _settings(summary: Summary, record: Record | None) -> dict[str, Any]:
    settings = summary.config.to_dict()
    if record:
        settings |= dataclasses.asdict(record.recipe)
        del settings["expected_steps"]  # an estimate, and nothing that one can set
        if record.recipe.window == summary.config.context:
            del settings["window"]
        machine = record.execution
        settings |= {"device": machine.device, "precision": machine.precision}
        settings |= {"threads": machine.threads, "train_bytes": record.data.train_bytes}
    return settings


def _warnings(runs: Sequence[tuple[Summary, Record]]) -> list[str]:
    def differ(fact: Callable[[Summary, Record], Hashable]) -> bool:
        """None stands for a fact that is not known."""
        return len({fact(*run) for run in runs} - {None}) > 1

    warnings = []
    if differ(_task):
        warnings.append("They learned different tasks, so their scores cannot be compared.")
    elif differ(lambda _, record: record.data.valid_bytes) or differ(_validation_checksum):
        warnings.append(
            "They were scored on different validation text, so a lower score may only mean an "
            "easier text. Score each on one file with tfm evaluate."
        )
    if differ(_vocabulary):
        warnings.append(
            "Their tokenizers differ. Bits per byte allows for that, but a step covers more text "
            "in one than in another. To share one, train with --tokenizer RUN."
        )
    read = [_tokens_read(summary) for summary, _ in runs]
    has_snapshot = any(summary.snapshot is not None for summary, _ in runs)
    if differ(lambda _, record: (record.recipe.steps, record.recipe.seconds)):
        warnings.append(
            "Their budgets differ, and the longer training has the advantage. "
            "Give each the same --steps."
        )
    elif has_snapshot and differ(lambda summary, _: steps_taken(summary)):
        warnings.append("They are from different steps, so their budgets differ.")
    elif unfinished := [s.name for s, _ in runs if not (s.is_finished or has_snapshot)]:
        warnings.append(f"{unfinished[0]} has not used all of its budget yet.")
    elif runs[0][1].recipe.steps and min(read) < (1 - _SAME_AMOUNT) * max(read):
        warnings.append(
            f"They took as many steps, but read from {min(read):,} to {max(read):,} tokens, so "
            "their budgets differ. Give each the same --batch-tokens."
        )
    elif runs[0][1].recipe.seconds and differ(_machine):
        warnings.append(
            "They had the same time on different devices or threads, so their budgets differ. "
            "Give each the same --steps."
        )
    return warnings


def _task(summary: Summary, record: Record) -> Hashable:
    """Of a conversation, and with --answer-after, only the answers are scored."""
    return record.recipe.task, record.data.format == "conversations", record.data.answer_after


def steps_taken(summary: Summary) -> int:
    if summary.snapshot is not None:
        return summary.snapshot
    return int(summary.metrics[-1]["step"]) if summary.metrics else 0


def _tokens_read(summary: Summary) -> int:
    return int(summary.metrics[-1].get("tokens", 0)) if summary.metrics else 0


def _machine(summary: Summary, record: Record) -> Hashable:
    return record.execution.device, record.execution.threads, record.execution.ranks


def _vocabulary(summary: Summary, record: Record) -> tuple[bytes, ...]:
    """The bytes of each token. Special tokens part documents, and are not text."""
    tokenizer = layout.read_tokenizer(summary.folder, layout.read_config(summary.folder))
    ids = range(tokenizer.vocab_size)
    return tuple(b"" if id in tokenizer.special_ids else tokenizer.token_bytes(id) for id in ids)


def _validation_checksum(summary: Summary, record: Record) -> bytes | None:
    """Of the text and not of its ids, which depend on the tokenizer."""
    try:
        ids = read_tokens(summary.folder, "valid")
    except TfmError:  # a run is often shared without its text
        return None
    vocabulary, checksum = dict(enumerate(_vocabulary(summary, record))), hashlib.sha256()
    for start in range(0, len(ids), 2**20):
        checksum.update(b"".join(vocabulary.get(id, b"") for id in ids[start:][: 2**20].tolist()))
    return checksum.digest()
