"""`tfm info`: what a model is made of and how its training went, or how several models differ."""

import dataclasses
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfm.cli import options
from tfm.cli.console import console, note, warn
from tfm.cli.output.flags import Destination, OutputFile, ThemeName
from tfm.model.device import check_device_name
from tfm.tokenizer.common.errors import TfmError, UsageError

if TYPE_CHECKING:
    from tfm.cli.views.report import Report
    from tfm.model.storage.compression import Baseline
    from tfm.model.storage.summary import Summary
    from tfm.model.training.recipe import Record

EXAMPLES = options.examples(
    "tfm info book",
    "tfm info book no-positions one-head",
    'tfm info book --prompt "Once upon a time"',
    "tfm info openai-community/gpt2 --diagram",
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
    prompt: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="Show what each of a run's snapshots makes of this text."
        ),
    ] = None,
    diagram: Annotated[
        bool, typer.Option("--diagram", help="Draw the architecture, with shapes and counts.")
    ] = False,
    output: OutputFile = None,
    as_json: options.Json = False,
    force: options.Force = False,
    theme: ThemeName = "auto",
    device: options.Device = "auto",
) -> None:
    """Describe a model and how its training went, or compare several."""
    check_device_name(device)
    if prompt is not None and len(models) > 1:
        raise UsageError("--prompt follows one run through its snapshots. Name only one.")
    if diagram and (prompt is not None or len(models) > 1):
        raise UsageError("--diagram draws one model. Name only one, and leave out --prompt.")
    destination = Destination(output, as_json, force, theme)
    destination.check(models)

    from tfm.cli.output.show import show_report
    from tfm.model.storage.summary import summarise

    summaries = [summarise(model, note) for model in models]
    if diagram:
        show_report(_diagram(summaries[0]), destination)
    elif prompt is not None:
        show_report(_samples(summaries[0], prompt, device), destination)
    elif len(summaries) > 1:
        show_report(_comparison(summaries), destination)
    else:
        _describe(summaries[0], destination)


def _describe(summary: "Summary", destination: Destination) -> None:
    from tfm.cli.output.show import show_report
    from tfm.cli.views.info.page import draw_info, next_command
    from tfm.cli.views.report import Report
    from tfm.model.training.comparison import read_record

    record = read_record(summary)
    baseline = _baseline(summary, record)
    draw = partial(draw_info, summary, record, baseline, wrap=console().is_terminal)
    report = Report(summary.name, draw, partial(_document, summary, baseline))
    show_report(report, destination, next_command(summary, record), "Next:")


def _diagram(summary: "Summary") -> "Report":
    from tfm.cli.views.diagram import report
    from tfm.model.inspection.architecture import describe_architecture

    drawn = report(describe_architecture(summary.name, summary.config))
    return dataclasses.replace(drawn, data=lambda: _document(summary, None) | drawn.data())


def _comparison(summaries: "list[Summary]") -> "Report":
    from tfm.cli.views.info.comparison import draw_comparison, slides
    from tfm.cli.views.report import Report
    from tfm.model.training.comparison import compare

    found = compare(summaries)
    data = {"models": [_document(summary, None) for summary in summaries]}
    return Report(
        ", ".join(summary.name for summary in summaries),
        partial(draw_comparison, found),
        lambda: data | {"differences": found.differences, "warnings": found.warnings},
        slides=partial(slides, found),
    )


def _samples(summary: "Summary", prompt: str, device: str) -> "Report":
    from tfm.model.storage.snapshots import require_snapshots

    require_snapshots(summary.folder, summary.name)  # before the slow import of torch

    from tfm.cli.views.info.samples import report
    from tfm.model.inference.settings import Sampling
    from tfm.model.inspection.history import sample_snapshots

    return report(sample_snapshots(summary.name, prompt, Sampling(), device, note))


def _baseline(summary: "Summary", record: "Record | None") -> "Baseline | None":
    """What compressors need for the validation text, if the run learned running text."""
    from tfm.model.storage import layout
    from tfm.model.storage.compression import compression_baseline
    from tfm.model.storage.tokens import read_tokens

    if record is None or record.recipe.task != "causal" or record.data.format != "text":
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
