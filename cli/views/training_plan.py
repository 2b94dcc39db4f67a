"""What `tfm train` shows before the first step: what will be learned, from what, and how."""

from rich.console import Group, RenderableType
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import Facts, amount, duration, file_size, plural
from tfm.cli.views.safe import visible
from tfm.model.shapes import count_parameters
from tfm.model.storage.record import DataSummary
from tfm.model.storage.snapshots import snapshot_size
from tfm.model.training.events import Planned

_LONGEST_PIECE = 240  # characters of the example, such as one message
_MOST_PIECES = 12


def plan_view(plan: Planned, coloured: bool = True) -> RenderableType:
    heading = f"Resuming at step {plan.step:,}" if plan.step else "Plan"
    title = Text.assemble((heading, theme.HEADING), (f"  {plan.description}", theme.MUTED))
    data = plan.data
    rows: list[tuple[str, str | Text]] = [
        ("Data", data_in_words(data)),
        ("Fields", _fields(data)),
        ("Left out", Text(visible(data.left_out), theme.WARNING)),
        ("Tokens", f"{amount(data.train_tokens)} from a vocabulary of {plan.model.vocab_size:,}"),
        ("Model", _model(plan)),
        ("Learning", _learning(plan)),
        ("Budget", _budget(plan)),
    ]
    if plan.snapshots:
        size = file_size(plan.snapshots * snapshot_size(plan.model, plan.recipe.lora))
        rows.append(("Snapshots", f"{plan.snapshots:,} to keep, which will take {size} on disk"))
    parts: list[RenderableType] = [title, Facts([row for row in rows if row[1]]), Text()]
    if plan.preview and not plan.step:
        parts += [_example(plan.preview, coloured), Text()]
    return Group(*parts)


def data_in_words(data: DataSummary) -> str:
    train, valid = file_size(data.train_bytes), file_size(data.valid_bytes)
    if data.noun:
        train, valid = plural(data.documents, data.noun), f"{data.valid_documents:,}"
    return f"{train} to train on, {valid}{' held out' if data.held_out else ''} to validate on"


def _fields(data: DataSummary) -> str:
    uses = (
        names if names.strip("'\"").lower() == role else f"{names} as the {role}"
        for role, names in data.fields.items()
    )
    return "; ".join(uses)


def _example(pieces: list[tuple[str, bool]], coloured: bool) -> RenderableType:
    """One example as the model reads it. Without colour, brackets mark what is scored."""

    def scored(text: str) -> Text:
        return Text(text, f"bold {theme.GOOD}") if coloured else Text(f"[[{text}]]")

    body, lines = Text(), 0
    for number, (text, is_scored) in enumerate(pieces):
        if number == _MOST_PIECES or (lines > 6 and not is_scored):
            body += Text(" …", theme.MUTED)
            break
        if len(text) > _LONGEST_PIECE:
            text = f"{text[: _LONGEST_PIECE // 2]} … {text[-_LONGEST_PIECE // 2 :]}"
        text, lines = visible(text, keep="\n"), lines + text.count("\n")
        body += scored(text) if is_scored else Text(text, theme.MUTED)
    title = Text.assemble(
        ("One example", theme.HEADING),
        ("  the model learns to predict ", theme.MUTED),
        scored("what is marked"),
    )
    return Group(title, Facts([("", body)]))


def _model(plan: Planned) -> str:
    model, recipe = plan.model, plan.recipe
    layers = plural(model.layers, "layer")
    layers = f"{model.encoder_layers} + {model.layers} layers" if model.encoder_layers else layers
    origin = f"{recipe.start_from}, " if recipe.start_from else ""
    # A new model's context is fitted to its examples. A trained model's may be far longer.
    used = plan.data.longest or recipe.window
    is_shorter = used < model.context and (recipe.start_from or not plan.data.noun)
    window = f" ({used:,} in training)" if is_shorter else ""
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
        f"label smoothing {recipe.label_smoothing:g}" if recipe.label_smoothing else "",
        "sampled softmax" if recipe.sampled_softmax else "",
    ]
    return ", ".join(filter(None, parts))


def _budget(plan: Planned) -> str:
    recipe, how = plan.recipe, plan.execution
    length = duration(recipe.seconds) if recipe.seconds else plural(recipe.steps or 0, "step")
    if recipe.most_steps:
        length = f"{plural(recipe.most_steps, 'step')} or at most {length}"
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
