"""What `tfm train` shows: the plan before, the state during, and the summary after."""

import textwrap

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import Facts, amount, commands, duration, file_size, plural
from tfm.cli.views.safe import visible
from tfm.model.shapes import count_parameters
from tfm.model.storage.snapshots import snapshot_size
from tfm.model.training.events import Example, Finished, Planned, Stepped, Validated
from tfm.tokenizer.common.shell import command_line

_TASKS = {
    "causal": "a decoder that predicts the next token",
    "masked": "an encoder that fills in blanks",
    "pairs": "an encoder-decoder that turns a source into a target",
    "lines": "a decoder that writes new items for a list",
    "conversations": "a decoder that learns to answer",
}
_NOUNS = {"lines": "item", "conversations": "conversation"}
_LONGEST_STRETCH = 240  # characters of a message in the example conversation


def plan_view(plan: Planned, coloured: bool = True) -> RenderableType:
    resumed = f"Resuming at step {plan.step:,}" if plan.step else "Plan"
    task = _TASKS.get(plan.data.format) or _TASKS[plan.recipe.task]
    task = "a decoder that learns each item's answer" if plan.data.answer_after else task
    title = Text.assemble((resumed, theme.HEADING), (f"  {task}", theme.MUTED))
    rows = [
        ("Data", _data(plan)),
        (
            "Tokens",
            f"{amount(plan.data.train_tokens)} from a vocabulary of {plan.model.vocab_size:,}",
        ),
        ("Model", _model(plan)),
        ("Learning", _learning(plan)),
        ("Budget", _budget(plan)),
    ]
    if plan.snapshots:
        size = file_size(plan.snapshots * snapshot_size(plan.model))
        rows.append(("Snapshots", f"{plan.snapshots:,} to keep, which will take {size} on disk"))
    if plan.conversation and not plan.step:
        return Group(title, Facts(rows), Text(), _conversation(plan.conversation, coloured), Text())
    return Group(title, Facts(rows), Text())


def _conversation(stretches: list[tuple[str, bool]], coloured: bool) -> RenderableType:
    """One conversation as the model reads it. Without colour, brackets mark what is scored."""

    def scored(text: str) -> Text:
        return Text(text, f"bold {theme.GOOD}") if coloured else Text(f"[[{text}]]")

    body = Text()
    for text, is_scored in stretches[:6]:  # three exchanges show the pattern
        if len(text) > _LONGEST_STRETCH:
            text = f"{text[: _LONGEST_STRETCH // 2]} … {text[-_LONGEST_STRETCH // 2 :]}"
        text = visible(text, keep="\n")
        body += scored(text) if is_scored else Text(text, theme.MUTED)
    title = Text.assemble(
        ("One conversation", theme.HEADING),
        ("  the model reads it all, and is scored on ", theme.MUTED),
        scored("these tokens"),
    )
    return Group(title, Facts([("", body + Text("\n…" * (len(stretches) > 6), theme.MUTED))]))


def _data(plan: Planned) -> str:
    data = plan.data
    train, valid = file_size(data.train_bytes), file_size(data.valid_bytes)
    if data.train_pairs:
        train, valid = plural(data.train_pairs, "pair"), f"{data.valid_pairs:,}"
    elif data.format in _NOUNS:
        train, valid = plural(data.documents, _NOUNS[data.format]), f"{data.valid_documents:,}"
    return f"{train} to train on, {valid} {'held out ' * data.held_out}to validate on"


def _model(plan: Planned) -> str:
    model, recipe = plan.model, plan.recipe
    layers = plural(model.layers, "layer")
    layers = f"{model.encoder_layers} + {model.layers} layers" if model.encoder_layers else layers
    origin = f"{recipe.start_from}, " if recipe.start_from else ""
    shorter = recipe.window != model.context and plan.data.format not in _NOUNS
    window = f" ({recipe.window:,} in training)" if shorter else ""
    return (
        f"{origin}{amount(count_parameters(model))} parameters: {layers}, "
        f"{plural(model.heads, 'head')}, width {model.width}, context {model.context:,}{window}"
    )


def _learning(plan: Planned) -> str:
    recipe, passes = plan.recipe, plan.execution.accumulate
    parts = [
        f"{'Muon and AdamW' if recipe.optimizer == 'muon' else 'AdamW'} at {recipe.lr:.2g}",
        f"{recipe.batch_tokens:,} tokens a step" + (f" in {passes} passes" if passes > 1 else ""),
        f"LoRA of rank {recipe.lora}" if recipe.lora else "",
        f"dropout {plan.model.dropout:g}" if plan.model.dropout else "",
        f"{recipe.split_tokens:.0%} of tokens split" if recipe.split_tokens else "",
    ]
    return ", ".join(filter(None, parts))


def _budget(plan: Planned) -> str:
    recipe, how = plan.recipe, plan.execution
    length = duration(recipe.seconds) if recipe.seconds else plural(recipe.steps or 0, "step")
    parts = [
        f"{length} on {how.device}",
        plural(how.threads, "thread") if how.device == "cpu" else "",
        f"{how.ranks} ranks with {'FSDP' if how.fsdp else 'DDP'}" if how.ranks > 1 else "",
        how.precision,
        "" if how.kernels else "no kernels",
        "compiled" if how.compile else "",
        "recomputing activations" if how.checkpoint_activations else "",
    ]
    return ", ".join(filter(None, parts))


def live_view(now: Stepped, validated: Validated | None, picture: RenderableType) -> RenderableType:
    bar = Table.grid(padding=(0, 2))
    bar.add_row(
        ProgressBar(1.0, now.progress, 24, complete_style=theme.ACCENT, finished_style=theme.GOOD),
        Text(_pace(now)),
    )
    parts: list[RenderableType] = [
        picture,
        bar,
        Text(_losses(now, validated)),
    ]
    if validated and validated.examples:
        parts += [Text(), examples_view(validated.examples, references=False)]
    return Group(*parts)


def progress_line(now: Stepped, validated: Validated | None) -> str:
    return f"{_pace(now)}  {_losses(now, validated)}"


def _pace(now: Stepped) -> str:
    left, speed = duration(now.seconds_left), amount(now.tokens_per_second)
    return f"{now.progress:4.0%}  step {now.step:,}  {left} left  {speed} tokens/s"


def _losses(now: Stepped, validated: Validated | None) -> str:
    if validated and validated.valid_accuracy is not None:
        seen, unseen = validated.train_accuracy, validated.valid_accuracy
        return f"training {seen:.1%}  validation {unseen:.1%} right"
    valid = f"  validation {validated.bits_per_byte:.3f}" if validated else ""
    return f"training {now.bits_per_byte:.3f}{valid} bits per byte"


def examples_view(examples: list[Example], references: bool = True) -> RenderableType:
    rows: list[tuple[str, str | Text]] = []
    for example in examples:
        rows += [
            ("Given", example.prompt),
            ("Model", Text(visible(example.output) or "(nothing yet)", theme.ACCENT)),
        ]
        if references and example.reference is not None:
            rows.append(("Expected", Text(visible(example.reference), theme.MUTED)))
    return Facts(rows)


def summary_view(plan: Planned, end: Finished) -> list[RenderableType]:
    seen = f"{end.epochs:,.1f} passes over" if end.epochs > 1 else f"{_percent(end.epochs)} of"
    title = Text.assemble(
        ("Trained" if end.complete else "Paused", f"bold {theme.GOOD}"),
        f" {visible(str(end.folder))}",
        (
            f"  {plural(end.step, 'step')} in {duration(end.seconds)}, {seen} the data",
            theme.MUTED,
        ),
    )
    rows: list[tuple[str, str | Text]] = [
        ("Result", _result(plan, end)),
        ("Meaning", _meaning(plan, end)),
    ]
    if scores := end.translation:
        rows.append(("BLEU", (
            f"{scores.bleu:.1f}, chrF {scores.chrf:.1f}, {scores.exact:.1%} exact, on "
            f"{plural(scores.sentences, 'validation pair')}"
        )))  # fmt: skip
    if end.overfitted and end.complete:
        rows.append(("Overfitted", Text(_overfitting(end), theme.WARNING)))
    elif end.worsened and end.complete:
        harm = "Training" if plan.recipe.keep_last else "The last steps"
        warning = f"{harm} did harm. {_kept(end)}Try a lower --lr."
        rows.append(("Worse", Text(warning, theme.WARNING)))
    parts: list[RenderableType] = [title, Facts(rows)]
    if end.examples and plan.data.format == "conversations":
        parts += [Text(), Text("Held-out questions", theme.HEADING), _answers(end.examples)]
    elif end.examples and plan.data.answer_after:
        parts += [Text(), examples_view(end.examples)]
    elif end.examples and plan.data.format == "lines":
        items = Text("\n".join(visible(example.output) for example in end.examples), theme.ACCENT)
        parts += [Text(), Facts([("Samples", items)])]
    elif end.examples and plan.recipe.task == "causal":
        prompt, output = (
            visible(t, keep="\n") for t in (end.examples[0].prompt, end.examples[0].output)
        )
        parts += [Text(), Facts([("Sample", Text.assemble((prompt, "bold"), output.rstrip()))])]
    elif end.examples:
        parts += [Text(), examples_view(end.examples)]
    return [*parts, Text(), commands("Next", _next_commands(plan, end))]


def _answers(examples: list[Example]) -> RenderableType:
    def line(text: str, style: str) -> Text:
        return Text(visible(textwrap.shorten(text, 300, placeholder="…")) or "(nothing)", style)

    rows: list[tuple[str, str | Text]] = []
    for example in examples:
        rows.append(("Question", line(example.prompt, "bold")))
        if example.before is not None:
            rows.append(("  Before", line(example.before, theme.MUTED)))
        label = "  It says" if example.before is None else "  After"
        rows.append((label, line(example.output, theme.ACCENT)))
    return Facts(rows)


def _result(plan: Planned, end: Finished) -> Text:
    scored = {"lines": "items", "conversations": "answers"}.get(plan.data.format, "text")
    what = f"the validation {scored}"
    what = f"{_percent(end.validated_share)} of {what}" if end.validated_share < 1 else what
    start = end.starting_bits_per_byte
    before = "" if start is None else f" ({start:.3f} before fine-tuning)"
    figure = (f"{end.bits_per_byte:.3f} bits per byte", f"bold {theme.ACCENT}")
    return Text.assemble(figure, f" on {what}{before}")


def _meaning(plan: Planned, end: Finished) -> str:
    if plan.recipe.task == "masked":
        return (
            "How many yes-or-no questions it needs to guess each byte of a blank. Lower is better."
        )
    if end.bits_per_byte >= 8:
        return "That is no better than blind guessing, which takes 8. It needs more training."
    given = {"lines": "An item", "conversations": "An answer"}.get(plan.data.format, "Text")
    given = "Given its source, a target" if plan.recipe.task == "pairs" else given
    return (
        f"{given} that the model has never seen could be stored in {end.bits_per_byte / 8:.0%} "
        "of its size by using the model's guesses. Lower is better; 8 bits is blind guessing."
    )


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def _kept(end: Finished) -> str:
    return f"The best weights, from step {end.best_step:,}, are kept. " * (end.best_step < end.step)


def _overfitting(end: Finished) -> str:
    return (
        f"It is learning its data by heart: {end.train_bits_per_byte:.2f} bits per byte there, "
        f"but {end.last_bits_per_byte:.2f} on validation. {_kept(end)}"
        "More data will help; more time will not."
    )


def _next_commands(plan: Planned, end: Finished) -> list[str]:
    if not end.complete:
        return [command_line("train", "--resume", end.folder)]
    if plan.data.answer_after and end.examples:
        asked = ("generate", end.folder, "--temperature", 0, "--", end.examples[0].prompt)
        return [command_line(*asked), command_line("info", end.folder)]
    if plan.data.format == "lines":
        return [command_line("generate", end.folder, "--samples", 20, "--new-only")]
    if plan.data.format == "conversations":
        ollama = ("--format", "ollama", "-o", f"{end.folder}-ollama")
        return [
            command_line("generate", end.folder, "--chat"),
            command_line("export", end.folder, *ollama),
        ]
    prompt = " ".join(end.examples[0].prompt.split()) if end.examples else ""
    if not prompt or prompt.startswith("-") or not prompt.isprintable():
        prompt = "The [MASK] is here." if plan.recipe.task == "masked" else "The"
    return [command_line(name, end.folder, prompt) for name in ("generate", "explain-attention")]
