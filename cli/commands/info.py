"""`tfm info`: what a model is made of and how its training went, or how several models differ."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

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

EXAMPLES = options.examples(
    "tfm info book",
    "tfm info book no-positions one-head",
    'tfm info book --prompt "Once upon a time"',
    "tfm info openai-community/gpt2 --diagram",
    "tfm info book --view gradients",
    "tfm info experiment -o curves.png",
)


def command(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="A run, an experiment, a Hugging Face folder or a hub name. Several are compared.",
            show_default=False,
        ),
    ],
    view: Annotated[
        Literal["overview", "gradients"],
        typer.Option(
            metavar="NAME",
            help="gradients draws the size of each layer's gradient and output through training.",
        ),
    ] = "overview",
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
    if view == "gradients" and (prompt is not None or diagram or len(models) > 1):
        raise UsageError("--view gradients draws one run or experiment. Give only its name.")
    destination = Destination(output, as_json, force, theme)
    destination.check(models)

    from tfm.cli.output.show import show_report
    from tfm.model.storage.summary import summarise
    from tfm.model.training.experiments.stored import is_experiment

    if len(models) == 1 and prompt is None and not diagram and is_experiment(Path(models[0])):
        _experiment(Path(models[0]), view, destination)
        return
    summaries = [summarise(model, note) for model in models]
    if view == "gradients":
        from tfm.cli.views.info.gradients import run_report

        show_report(run_report(summaries[0]), destination)
    elif diagram:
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

    baseline = _baseline(summary)
    draw = partial(draw_info, summary, baseline, wrap=console().is_terminal)
    columns = list(dict.fromkeys(key for row in summary.metrics for key in row))
    log: list[list[Any]] = [
        columns,
        *([row.get(key) for key in columns] for row in summary.metrics),
    ]
    data = partial(_document, summary, baseline)
    report = Report(summary.name, draw, data, table=(lambda: log) if columns else None)
    show_report(report, destination, next_command(summary), "Next:")


def _experiment(folder: Path, view: str, destination: Destination) -> None:
    from tfm.cli.output.show import show_report
    from tfm.cli.views.experiment import report
    from tfm.cli.views.info.gradients import experiment_report
    from tfm.model.training.experiments.results import read_results

    results = read_results(folder)
    drawn = experiment_report(results) if view == "gradients" else report(results)
    next_command = [] if results.is_finished else ["train", "--resume", str(folder)]
    show_report(drawn, destination, next_command, "Next:")


def _diagram(summary: "Summary") -> "Report":
    from tfm.cli.views.diagram import report
    from tfm.model.inspection.architecture import describe_architecture

    drawn = report(describe_architecture(summary.name, summary.config))
    return dataclasses.replace(drawn, data=lambda: _document(summary, None) | drawn.data())


def _comparison(summaries: "list[Summary]") -> "Report":
    from tfm.cli.views.info.comparison import as_table, draw_comparison, slides
    from tfm.cli.views.report import Report
    from tfm.model.training.comparison import compare

    found = compare(summaries)
    data = {"models": [_document(summary, None) for summary in summaries]}
    return Report(
        ", ".join(summary.name for summary in summaries),
        partial(draw_comparison, found),
        lambda: data | {"differences": found.differences, "warnings": found.warnings},
        slides=partial(slides, found),
        table=partial(as_table, found),
    )


def _samples(summary: "Summary", prompt: str, device: str) -> "Report":
    from tfm.model.storage.snapshots import require_snapshots

    require_snapshots(summary.folder, summary.name)  # before the slow import of torch

    from tfm.cli.views.info.samples import report
    from tfm.model.inference.settings import Sampling
    from tfm.model.inspection.history import sample_snapshots

    return report(sample_snapshots(summary.name, prompt, Sampling(), device, note))


def _baseline(summary: "Summary") -> "Baseline | None":
    """What compressors need for the validation text, if the model could compress it too."""
    from tfm.model.storage import layout
    from tfm.model.storage.compression import compression_baseline
    from tfm.model.storage.record import BITS_PER_BYTE
    from tfm.model.storage.tokens import read_tokens

    record, is_decoder = summary.record, summary.config.architecture == "decoder"
    if not (record and is_decoder and record.monitor == BITS_PER_BYTE and not record.data.noun):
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
        "objective": summary.record and summary.record.objective,
        "metric": summary.record and summary.record.monitor.name,
        "score": summary.score,
        "diverged_at": summary.diverged_at,
        "sees_future": summary.sees_future,
        "code": summary.code
        and {"functions": summary.code.functions, "edited": summary.code.edited},
        "compressors": baseline and dataclasses.asdict(baseline),
        "metrics": summary.metrics,
        "snapshots": summary.snapshots,
    }
