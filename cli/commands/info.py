"""`tfm info`: what a model is made of and how its training went, or how several models differ."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfm.cli import options
from tfm.cli.console import note, warn, write_json
from tfm.tokenizer.common.errors import TfmError, UsageError

if TYPE_CHECKING:
    from tfm.model.storage.compression import Baseline
    from tfm.model.storage.summary import Summary
    from tfm.model.training.recipe import Record

EXAMPLES = options.examples(
    "tfm info book",
    "tfm info book no-positions one-head",
    "tfm info openai-community/gpt2",
    "tfm info book --json",
)


def command(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="A run, a Hugging Face folder or a hub name. Several are compared.",
            show_default=False,
        ),
    ],
    json: options.Json = False,
) -> None:
    """Describe a model and how its training went, or compare several."""
    from tfm.model.storage.summary import summarise

    summaries = [summarise(model, note) for model in models]
    if len(summaries) > 1:
        _compare(summaries, json)
    else:
        _describe(summaries[0], json)


def _describe(summary: "Summary", json: bool) -> None:
    from tfm.cli.views.info.page import draw_info, print_page
    from tfm.model.training.comparison import read_record

    record = read_record(summary)
    baseline = _baseline(summary, record)
    if json:
        write_json(_document(summary, baseline))
    else:
        print_page(lambda screen: draw_info(summary, record, baseline, screen))


def _compare(summaries: "list[Summary]", json: bool) -> None:
    from tfm.cli.views.info.comparison import MOST_MODELS, draw_comparison
    from tfm.cli.views.info.page import print_page
    from tfm.model.training.comparison import compare

    comparison = compare(summaries)
    if json:
        documents = [_document(summary, None) for summary in summaries]
        found = {"differences": comparison.differences, "warnings": comparison.warnings}
        write_json({"models": documents} | found)
    elif len(summaries) > MOST_MODELS:
        raise UsageError(f"A page has room for {MOST_MODELS} models. Name fewer, or add --json.")
    else:
        print_page(lambda screen: draw_comparison(comparison, screen))


def _baseline(summary: "Summary", record: "Record | None") -> "Baseline | None":
    """What compressors need for the validation text, if the run predicts all of that text."""
    from tfm.model.storage import layout
    from tfm.model.storage.compression import compression_baseline
    from tfm.model.storage.tokens import read_tokens

    if record is None or record.recipe.task != "causal":
        return None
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
        "snapshots": summary.snapshots,
    }
