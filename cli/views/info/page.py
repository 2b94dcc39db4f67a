"""The page that `tfm info` draws for one model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.curves import direction, loss_chart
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
from tfm.model.objectives.support.settings import FORGOTTEN
from tfm.model.storage.compression import Baseline
from tfm.model.storage.record import Record
from tfm.model.storage.summary import Summary, parameters_by_part

TOPIC_CELLS = 14
BAR_CELLS = 36


def draw_info(summary: Summary, baseline: Baseline | None, screen: Screen, wrap: bool) -> Lines:
    """Without `wrap`, each fact stays on one line, which suits grep."""

    def facts(topics: Mapping[str, str | Text]) -> Lines:
        return list(Facts(list(topics.items())).lines(screen.width, wrap or screen.picture))

    origin = f"{summary.family} family" if summary.family else "a tfm run"
    marks = [] if summary.snapshot is None else [summary.snapshot]
    if summary.snapshot is not None:
        origin += f" at step {summary.snapshot:,}"
    if summary.has_chat_template:
        origin += ", with a template for --chat"
    layout = screen.heading(summary.name, origin) + facts(layout_in_words(summary.config))
    if (record := summary.record) is None:
        return paragraphs(layout, _parameters(summary, screen))
    training = screen.heading("Training", "* marks your choices; tfm made the others")
    curves = []
    for metric in record.metrics:
        chart = loss_chart(summary.metrics, height=11, metric=metric)
        if lines := dataclasses.replace(chart, marks=marks).lines(screen):
            title = f"{metric.label.capitalize()} through training"
            curves.append(screen.heading(title, direction(metric)) + lines)
    return paragraphs(
        layout,
        _parameters(summary, screen),
        training + facts(_training(summary, record, screen)),
        *curves,
        _verdict(summary, record, baseline, screen),
    )


def next_command(summary: Summary) -> list[str]:
    if summary.record is None:
        return []
    if summary.diverged_at:
        return ["info", str(summary.folder), "--view", "gradients"]
    if not summary.is_finished:
        command = ["train", "--resume", str(summary.folder)]
        for name in sorted(FORGOTTEN & summary.record.given.keys()):  # such as --reward
            command += [f"--{name.replace('_', '-')}", str(summary.record.given[name])]
        return command
    if summary.snapshots and summary.snapshot is None:
        return ["explain-attention", str(summary.folder), "--view", "history"]
    if summary.config.architecture == "encoder-decoder":
        return ["evaluate", summary.name, "--pairs", "FILE"]
    return ["evaluate", summary.name, "FILE"]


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


def _training(summary: Summary, record: Record, screen: Screen) -> dict[str, str | Text]:
    data, recipe, how = record.data, record.recipe, record.execution
    if data.noun:
        sizes = plural(data.documents, data.noun), plural(data.valid_documents, data.noun)
    else:
        tokens = plural(data.train_tokens, "token")
        sizes = f"{file_size(data.train_bytes)} ({tokens})", file_size(data.valid_bytes)
    topics: dict[str, str | Text] = {"Data": f"{sizes[0]} to train on, {sizes[1]} to validate on"}
    topics["Objective"] = record.objective
    if summary.code:
        copy = summary.folder / "code"
        topics["Other code"] = f"trained with {summary.code.describe()}; {copy} has a copy"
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
    done = f"{plural(summary.metrics[-1]['step'], 'step')} and {plural(summary.tokens, 'token')}"
    done += f" in {duration(summary.seconds)}"
    if summary.diverged_at:
        return f"{done}, and then it diverged: its loss became NaN"
    return done if summary.is_finished else f"{done}, {summary.progress:.0%} of its budget"


def _snapshots(summary: Summary) -> str:
    steps = summary.snapshots
    uses = f"{summary.folder}@STEP opens one, and --prompt TEXT shows what each writes"
    return f"{', '.join(map(str, steps))}. {uses}."


def _choices(summary: Summary, record: Record, screen: Screen) -> Text:
    chosen: dict[str, Any] = dataclasses.asdict(record.recipe) | {"dropout": summary.config.dropout}
    for name in ("seconds", "start_from", "expected_steps", "padded"):  # said elsewhere
        chosen.pop(name, None)
    if record.recipe.seconds:
        chosen = {"time": duration(record.recipe.seconds)} | chosen
    chosen = {name: value for name, value in chosen.items() if value or name == "seed"}
    items = [
        Text.assemble(
            (visible(name.replace("_", "-")) + " ", theme.MUTED),
            visible(f"{value:.3g}" if isinstance(value, float) else str(value)),
            ("*" if name in record.given else "", theme.ACCENT),
        )
        for name, value in (chosen | record.given).items()
    ]
    room = min(screen.width, PROSE_WIDTH) - TOPIC_CELLS
    return Text("\n").join(screen.narrowed(room).flow(items))  # never a break inside an item


def _verdict(summary: Summary, record: Record, baseline: Baseline | None, screen: Screen) -> Lines:
    if summary.validation is None or (score := summary.score) is None:
        return []
    step = summary.validation["step"]
    title = screen.heading("Is it any good?", f"on validation data, at step {step:,}")
    if summary.sees_future:
        words = "Its score means nothing: the model can see the token that it is to predict."
        return title + screen.prose(words, theme.WARNING)
    metric, figures = record.monitor, {"This model": score}
    if baseline:
        figures |= baseline.bits_per_byte
    guesses = {"By frequency": record.frequency_guess, "Blind guess": record.blind_guess}
    figures |= {name: value for name, value in guesses.items() if value is not None}
    figures = dict(sorted(figures.items(), key=lambda item: metric.rank(item[1], 0.0)))
    cells, most = min(BAR_CELLS, screen.width - 24), max(figures.values())
    colours = {"This model": theme.ACCENT} | dict.fromkeys(guesses, theme.MUTED)
    rows = [[Text(name), Text(metric.show(value, 2))] for name, value in figures.items()]
    if len(figures) > 1 and most > 0:
        for row, (name, value) in zip(rows, figures.items(), strict=True):
            row.append(bar(value / most, cells, colours.get(name, theme.SECOND)))
    others = [
        f"Its {other.label} is {other.show(summary.validation[key])}."
        for other in record.metrics[1:]
        if (key := f"valid_{other.name}") in summary.validation
    ]
    caption = screen.caption(
        f"{metric.label.capitalize()}: {direction(metric)}.",
        _against_compressors(score, baseline) if baseline else "",
        "A guess by frequency knows only how common each answer is."
        if "By frequency" in figures
        else "",
        *others,
    )
    return title + screen.table([], rows, right=" >") + caption


def _against_compressors(bits: float, baseline: Baseline) -> str:
    compressor, its_bits = min(baseline.bits_per_byte.items(), key=lambda item: item[1])
    words = "It is the space needed to store unseen text."
    if its_bits:
        side = "less" if bits < its_bits else "more"
        words += f" The model needs {abs(bits / its_bits - 1):.0%} {side} than {compressor}."
    sample = f" and scored on {file_size(baseline.valid_bytes)} of it" if baseline.sampled else ""
    primer = file_size(baseline.primer_bytes)
    return f"{words} The compressors were first given {primer} of the training text{sample}."
