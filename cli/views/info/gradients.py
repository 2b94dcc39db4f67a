"""`tfm info --view gradients`: how large each layer's gradient and output are, through training."""

import statistics
from collections.abc import Sequence
from typing import Any

from tfm.cli.views.curves import Chart, Series, colour_of, points_of
from tfm.cli.views.experiment import banded, condition_chart
from tfm.cli.views.report import Report, Slide, Table
from tfm.cli.views.screen import Screen
from tfm.model.storage.summary import Row, Summary
from tfm.model.training.experiments.results import Condition, Results
from tfm.tokenizer.common.errors import TfmError

# What is logged for each layer, as KIND_LAYER, and what it is called.
_KINDS = {"gradient": "gradient", "activation": "output"}
_MEANINGS = {
    "gradient": "A gradient far smaller in some layers than in others has vanished on the way.",
    "activation": "An output that multiplies from layer to layer is exploding.",
}
_AXES = {"gradient": "norm, on a log scale", "activation": "root mean square, on a log scale"}
_LOG_AXIS: dict[str, Any] = {"log_y": True, "number_format": ".2g"}
_MOST_LINES = 6  # of a deeper stack, layers at even distances are drawn


def run_report(run: Summary) -> Report:
    rows = _rows(run)
    if not rows:
        raise TfmError(f"{run.name} has no sizes of layers in its log. Train it further, or again.")
    steps = [row["step"] for row in rows]
    data = {f"{kind}s": [_sizes(row, kind, run) for row in rows] for kind in _KINDS}

    def table() -> Table:
        cells = [
            [row["step"], layer, *(row.get(f"{kind}_{layer}") for kind in _KINDS)]
            for row in rows
            for layer in _layers(run)
        ]
        return [["step", "layer", *_KINDS], *cells]

    return Report.of_slides(
        run.name,
        lambda screen: [_through_training(run, kind, screen) for kind in _KINDS],
        lambda: {"steps": steps, **data, "diverged_at": run.diverged_at},
        table=table,
    )


def experiment_report(results: Results) -> Report:
    """Each condition's sizes by layer, at the last step that its runs logged."""
    curves = {kind: [_by_layer(c, kind) for c in results.conditions] for kind in _KINDS}
    if not any(curves["gradient"]):
        raise TfmError(f"{results.folder} has no sizes of layers in its logs. Train it further.")

    def slides(screen: Screen) -> list[Slide]:
        deck = []
        for kind, noun in _KINDS.items():
            series = [banded(curve, i, results, screen) for i, curve in enumerate(curves[kind])]
            chart = condition_chart(_AXES[kind], series, 9, unit="layer", **_LOG_AXIS)
            title = f"The {noun} of each layer"
            detail, caption = _when(results), _MEANINGS[kind]
            deck.append(Slide(title, chart.lines(screen), detail, caption=caption))
        return deck

    def table() -> Table:
        rows = [
            [condition.label, kind, layer, statistics.fmean(sizes), min(sizes), max(sizes)]
            for kind in _KINDS
            for condition, curve in zip(results.conditions, curves[kind], strict=True)
            for layer, sizes in curve
        ]
        return [["condition", "size_of", "layer", "mean", "lowest", "highest"], *rows]

    data = {
        f"{kind}s": [[sizes for _, sizes in curve] for curve in curves[kind]] for kind in _KINDS
    }
    return Report.of_slides(str(results.folder), slides, lambda: data, table=table)


def _when(results: Results) -> str:
    if any(None in condition.values for condition in results.conditions):
        return "at the end, or just before a run diverged"
    return "at the end of training"


def _rows(run: Summary) -> list[Row]:
    return [row for row in run.metrics if any(key.startswith("gradient_") for key in row)]


def _layers(run: Summary) -> range:
    return range(run.config.layers + run.config.encoder_layers)


def _sizes(row: Row, kind: str, run: Summary) -> list[float | None]:
    return [row.get(f"{kind}_{layer}") for layer in _layers(run)]


def _by_layer(condition: Condition, kind: str) -> list[tuple[int, Sequence[float]]]:
    """Each layer, with its size in each seed."""
    last_rows = [row for run in condition.runs for row in _rows(run)[-1:]]
    keys = {layer: f"{kind}_{layer}" for layer in _layers(condition.runs[0])}
    sizes = {layer: [row[key] for row in last_rows if key in row] for layer, key in keys.items()}
    return [(layer, values) for layer, values in sizes.items() if values]


def _layer_name(run: Summary, layer: int) -> str:
    if not (encoder_layers := run.config.encoder_layers):
        return f"layer {layer}"
    return f"encoder {layer}" if layer < encoder_layers else f"decoder {layer - encoder_layers}"


def _through_training(run: Summary, kind: str, screen: Screen) -> Slide:
    last, count = _layers(run)[-1], min(_MOST_LINES, len(_layers(run)))
    shown = [round(last * line / max(1, count - 1)) for line in range(count)]
    series = [
        Series("", points_of(run.metrics, f"{kind}_{n}"), colour_of(i), tag=_layer_name(run, n))
        for i, n in enumerate(shown)
    ]
    row = _rows(run)[-1]
    sizes = [size for size in _sizes(row, kind, run) if size is not None]
    text = ""
    if len(sizes) > 1:
        text = (
            f"At step {row['step']:,} the layers lie between {min(sizes):.2g} and {max(sizes):.2g}."
        )
    if run.diverged_at:
        text += f" The run diverged at step {run.diverged_at:,}."
    chart = Chart(_AXES[kind], series, 11, tag_room=11, **_LOG_AXIS)
    title = f"The {_KINDS[kind]} of each layer, through training"
    return Slide(title, chart.lines(screen), text=text.strip(), caption=_MEANINGS[kind])
