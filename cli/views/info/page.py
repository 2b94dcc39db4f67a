"""The page that `tfm info` draws for one model."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.curves import accuracy_chart, loss_chart
from tfm.cli.views.facts import Facts, duration, file_size, plural
from tfm.cli.views.info.words import PARTS, layout_in_words
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import (
    PROSE_WIDTH,
    Lines,
    Screen,
    bar,
    paragraphs,
)
from tfm.model.storage.compression import Baseline
from tfm.model.storage.summary import Summary, parameters_by_part

if TYPE_CHECKING:
    from tfm.model.training.recipe import Record

TOPIC_CELLS = 14
BAR_CELLS = 36


def draw_info(
    summary: Summary,
    record: "Record | None",
    baseline: Baseline | None,
    screen: Screen,
    wrap: bool,
) -> Lines:
    """Without `wrap`, each fact stays on one line, which suits grep."""

    def facts(topics: Mapping[str, str | Text]) -> Lines:
        return list(Facts(list(topics.items())).lines(screen.width, wrap or screen.picture))

    origin = f"{summary.family} family" if summary.family else "a tfm run"
    marks = [] if summary.snapshot is None else [summary.snapshot]
    origin += "".join(f" at step {step:,}" for step in marks)
    chat = ", with a template for --chat" * summary.has_chat_template
    layout = screen.heading(summary.name, origin + chat) + facts(layout_in_words(summary.config))
    if not record:
        return paragraphs(layout, _parameters(summary, screen))
    training = screen.heading("Training", "* marks your choices; tfm made the others")
    loss = dataclasses.replace(loss_chart(summary.metrics, height=11), marks=marks).lines(screen)
    accuracy = accuracy_chart(summary.metrics, height=11, marks=marks).lines(screen)
    return paragraphs(
        layout,
        _parameters(summary, screen),
        training + facts(_training(summary, record, screen)),
        loss and screen.heading("Loss curves", "lower is better") + loss,
        accuracy and screen.heading("Accuracy", "higher is better") + accuracy,
        _verdict(summary, record, baseline, screen) if summary.validation else [],
    )


def next_command(summary: Summary, record: "Record | None") -> list[str]:
    if record is None:
        return []
    if not summary.is_finished:
        return ["train", "--resume", str(summary.folder)]
    if summary.snapshots and summary.snapshot is None:
        return ["explain-attention", str(summary.folder), "--view", "history"]
    return ["evaluate", summary.name, *["--pairs"] * (record.recipe.task == "pairs"), "FILE"]


def _parameters(summary: Summary, screen: Screen) -> Lines:
    parts = parameters_by_part(summary.config)
    total, most = sum(parts.values()), max(parts.values())
    cells = min(BAR_CELLS, screen.width - 44)
    rows = [
        [Text(PARTS[part], theme.MUTED), Text(f"{count:,}"), Text(f"{count / total:.1%}")]
        + ([bar(count / most, cells)] if cells > 4 else [])
        for part, count in parts.items()
    ]
    size = f"{file_size(4 * total)} in memory"
    return screen.heading(f"{total:,} parameters", size) + screen.table([], rows, right=" >>")


def _training(summary: Summary, record: "Record", screen: Screen) -> dict[str, str | Text]:
    data, recipe, how = record.data, record.recipe, record.execution
    if recipe.task == "pairs":
        sizes = plural(data.train_pairs, "pair"), plural(data.valid_pairs, "pair")
    elif noun := {"lines": "item", "conversations": "conversation"}.get(data.format):
        sizes = plural(data.documents, noun), plural(data.valid_documents, noun)
    else:
        tokens = plural(data.train_tokens, "token")
        sizes = f"{file_size(data.train_bytes)} ({tokens})", file_size(data.valid_bytes)
    topics: dict[str, str | Text] = {"Data": f"{sizes[0]} to train on, {sizes[1]} to validate on"}
    if recipe.start_from:
        topics["Started from"] = recipe.start_from
    topics["Done"] = _progress(summary)
    if summary.snapshots:
        topics["Snapshots"] = _snapshots(summary)
    ranks = f", {how.ranks} ranks" if how.ranks > 1 else ""
    topics["Machine"] = f"{how.device} in {how.precision}, {plural(how.threads, 'thread')}{ranks}"
    topics["Settings"] = _choices(summary, record, screen)
    return topics


def _progress(summary: Summary) -> str:
    if not summary.metrics:
        return "nothing saved yet"
    last = summary.metrics[-1]
    tokens, seconds = plural(int(last.get("tokens", 0)), "token"), last.get("seconds", 0)
    share = "" if summary.is_finished else f", {last['progress']:.0%} of its budget"
    return f"{plural(last['step'], 'step')} and {tokens} in {duration(seconds)}{share}"


def _snapshots(summary: Summary) -> str:
    steps = summary.snapshots
    uses = f"{summary.folder}@STEP opens one, and --prompt TEXT shows what each writes"
    return f"{', '.join(map(str, steps))}. {uses}."


def _choices(summary: Summary, record: "Record", screen: Screen) -> Text:
    chosen: dict[str, Any] = dataclasses.asdict(record.recipe) | {"dropout": summary.config.dropout}
    for name in ("task", "seconds", "start_from", "expected_steps", "padded"):  # said elsewhere
        del chosen[name]
    if record.recipe.seconds:
        chosen = {"time": duration(record.recipe.seconds)} | chosen
    chosen = {name: value for name, value in chosen.items() if value or name == "seed"}
    items = [
        Text.assemble(
            (visible(name.replace("_", "-")) + " ", theme.MUTED),
            visible(f"{value:.3g}" if isinstance(value, float) else str(value)),
            ("*" * (name in record.given), theme.ACCENT),
        )
        for name, value in (chosen | record.given).items()
    ]
    room = min(screen.width, PROSE_WIDTH) - TOPIC_CELLS
    return Text("\n").join(screen.narrowed(room).flow(items))  # never a break inside an item


def _verdict(
    summary: Summary, record: "Record", baseline: Baseline | None, screen: Screen
) -> Lines:
    assert summary.validation is not None
    bits, step = summary.validation["valid_bits_per_byte"], summary.validation["step"]
    title = screen.heading("Is it any good?", f"on validation text, at step {step:,}")
    if baseline is None:
        return title + screen.prose(_without_baseline(summary, record, bits))
    figures = {"This model": bits} | baseline.bits_per_byte | {"Plain text": 8.0}
    cells, most = min(BAR_CELLS, screen.width - 20), max(figures.values())
    colours = {"This model": theme.ACCENT, "Plain text": theme.MUTED}
    rows = [
        [
            Text(name),
            Text(f"{value:.2f}"),
            bar(value / most, cells, colours.get(name, theme.SECOND)),
        ]
        for name, value in figures.items()
    ]
    compressor, its_bits = min(baseline.bits_per_byte.items(), key=lambda item: item[1])
    standing = (
        f"The model needs {abs(bits / its_bits - 1):.0%} {'less' if bits < its_bits else 'more'}"
    )
    sample = f" and scored on {file_size(baseline.valid_bytes)} of it" * baseline.sampled
    caption = (
        "Bits per byte: the space needed to store unseen text, so lower is better. "
        + (f"{standing} than {compressor}. " if its_bits else "")
        + f"The compressors were first given {file_size(baseline.primer_bytes)} of the "
        f"training text{sample}."
    )
    return title + screen.table([], rows, right=" >") + screen.caption(caption)


def _without_baseline(summary: Summary, record: "Record", bits: float) -> str:
    if record.data.answer_after and "valid_accuracy" in (row := summary.validation or {}):
        return f"It gets {row['valid_accuracy']:.1%} of the answers right."
    if record.data.format == "conversations" or record.data.answer_after:
        return f"{bits:.2f} bits per byte of the answers, given the questions."
    if record.recipe.task == "causal":
        return f"{bits:.2f} bits per byte, where plain text takes 8."
    if record.recipe.task == "masked":
        return (
            f"{bits:.2f} bits per byte on hidden tokens. It sees both sides of each, so this "
            "cannot be set beside a decoder or a compressor."
        )
    return f"{bits:.2f} bits per byte of the targets, given the sources."
