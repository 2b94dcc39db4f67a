"""`tfm info --view gradients`: how large each layer's gradient and output are, through training."""

import statistics
from typing import Any

from tfm.cli.views.curves import Chart, Series, colour_of, points_of
from tfm.cli.views.experiment_chart import Curve, condition_chart
from tfm.cli.views.report import Report, Slide, Table
from tfm.cli.views.screen import Screen
from tfm.model.storage.summary import Row, Summary
from tfm.model.training.experiments.results import Condition, Results
from tfm.tokenizer.common.errors import TfmError

# What is logged for each layer, as KIND_LAYER, and what it is called.
_KINDS = {"gradient": "gradient", "activation": "output"}
_MEANINGS = {
    "gradient": "If a gradient is tiny, it has vanished on its way back; if huge, it has exploded.",
    "activation": "If the output multiplies from layer to layer, it is exploding.",
}
_AXES = {
    "gradient": "the gradient's norm, on a log scale",
    "activation": "the output's root mean square, on a log scale",
}
_LOG_AXIS: dict[str, Any] = {"log_y": True, "number_format": ".2g"}
_MOST_LINES = 6  # of a deeper stack, layers at even distances are drawn


def run_report(run: Summary) -> Report:
    rows = _rows(run)
    if not rows:
        raise TfmError(f"{run.name} has no sizes of layers in its log. Train it further, or again.")
    steps = [row["step"] for row in rows]
    data = {f"{kind}s": [_sizes(row, kind, run) for row in rows] for kind in _KINDS}

    def table() -> Table:
        cells: Table = [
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
    curves = {kind: [by_layer(c, kind) for c in results.conditions] for kind in _KINDS}
    if not any(curves["gradient"]):
        raise TfmError(f"{results.folder} has no sizes of layers in its logs. Train it further.")

    def slides(screen: Screen) -> list[Slide]:
        return [layers_slide(results, kind, screen) for kind in _KINDS]

    def table() -> Table:
        rows: Table = [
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


def layers_slide(results: Results, kind: str, screen: Screen, title: str = "") -> Slide:
    """`kind` is "gradient" or "activation"."""
    curves = [by_layer(condition, kind) for condition in results.conditions]
    has_diverged = any(None in condition.values for condition in results.conditions)
    when = "at the end, or just before a run diverged" if has_diverged else "at the end of training"
    lines = condition_chart(results, _AXES[kind], curves, screen, unit="layer", **_LOG_AXIS)
    caption = f"Measured {when}. {_MEANINGS[kind]}"
    return Slide(title or f"The {_KINDS[kind]} of each layer", lines, caption=caption)


def by_layer(condition: Condition, kind: str) -> Curve:
    """Each layer, with its size in each seed. A size that overflowed is not in the log."""
    last_rows = [_sizes(row, kind, run) for run in condition.runs for row in _rows(run)[-1:]]
    layers = enumerate(zip(*last_rows, strict=True))
    return [(layer, sizes) for layer, sizes in layers if None not in sizes]


def _rows(run: Summary) -> list[Row]:
    return [row for row in run.metrics if any(key.startswith("gradient_") for key in row)]


def _layers(run: Summary) -> range:
    return range(run.config.layers + run.config.encoder_layers)


def _sizes(row: Row, kind: str, run: Summary) -> list[float | None]:
    return [row.get(f"{kind}_{layer}") for layer in _layers(run)]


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
