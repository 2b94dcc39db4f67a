"""`tfm info`: what a model is made of and, for a run, how its training went."""

import dataclasses
from typing import TYPE_CHECKING, Any

from tfm.cli import options
from tfm.cli.console import note, warn, write_json
from tfm.tokenizer.common.errors import TfmError

if TYPE_CHECKING:
    from tfm.model.storage.compression import Baseline
    from tfm.model.storage.summary import Summary

EXAMPLES = options.examples(
    "tfm info book",
    "tfm info openai-community/gpt2",
    "tfm info book --json",
)


def command(model: options.Model, json: options.Json = False) -> None:
    """Describe a model: its layout and size, and for a run its loss curves and how good it is."""
    from tfm.model.storage.summary import summarise

    summary = summarise(model, note)
    record = None
    if summary.training:
        from tfm.model.storage import layout
        from tfm.model.training.record import Record

        record = Record.of(summary.folder, layout.read_config(summary.folder))
    baseline = _baseline(summary) if record and record.recipe.task == "causal" else None
    if json:
        write_json(_document(summary, baseline))
    else:
        from tfm.cli.views.info import show_info

        show_info(summary, record, baseline)


def _baseline(summary: "Summary") -> "Baseline | None":
    from tfm.model.storage import layout
    from tfm.model.storage.compression import compression_baseline
    from tfm.model.training.data.tokens import read_tokens

    folder = summary.folder
    tokenizer = layout.read_tokenizer(folder, layout.read_config(folder))
    try:
        train, valid = read_tokens(folder, "train"), read_tokens(folder, "valid")
    except TfmError as error:  # a run is often shared without its text
        warn(f"There is no comparison with a compressor. {error}")
        return None
    return compression_baseline(tokenizer, train, valid)


def _document(summary: "Summary", baseline: "Baseline | None") -> dict[str, Any]:
    from tfm.model.storage.summary import parameters_by_part

    config, parts = summary.config, parameters_by_part(summary.config)
    return {
        "name": summary.name,
        "path": str(summary.folder),
        "family": summary.family,
        "architecture": config.architecture,
        "context": config.context,
        "vocab_size": config.vocab_size,
        "parameters": sum(parts.values()),
        "parameters_by_part": parts,
        "has_chat_template": summary.has_chat_template,
        "model": config.to_dict(),
        "training": summary.training or None,
        "bits_per_byte": (summary.validation or {}).get("valid_bits_per_byte"),
        "compressors": baseline and dataclasses.asdict(baseline),
        "metrics": summary.metrics,
    }
