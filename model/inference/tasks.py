"""What a model can do, and which settings suit it. The command and the API both decide here."""

import dataclasses
from typing import Literal

from tfm.model.inference.openings import learned_conversations
from tfm.model.inference.settings import (
    Framing,
    Sampling,
    Search,
    Steering,
    changed_flags,
    check_together,
)
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify

Task = Literal["continue", "translate", "fill", "classify", "tag"]

TASKS: dict[Task, str] = {
    "continue": "continue a text",
    "translate": "translate",
    "fill": "fill in blanks",
    "classify": "label a text",
    "tag": "label each word",
}
MODELS: dict[Task, str] = {
    "continue": "a decoder",
    "translate": "an encoder-decoder",
    "fill": "an encoder",
    "classify": "a classifier",
}
WRITING = ("continue", "translate")  # an encoder answers in one pass, and draws no tokens


def task_of(model: Model) -> Task:
    if model.config.output_head in ("classifier", "tagger"):
        return "classify" if model.config.output_head == "classifier" else "tag"
    model.require_language_head("write text or fill in blanks")
    if model.config.architecture == "encoder":
        return "fill"
    return "continue" if model.config.architecture == "decoder" else "translate"


def require_task(model: Model, wanted: Task, doing: str | None = None) -> None:
    if (task := task_of(model)) != wanted:
        if wanted != "classify":
            model.require_language_head(doing or TASKS[wanted])
        raise UsageError(
            f"{model.name} can {TASKS[task]}, but it cannot {doing or TASKS[wanted]}. "
            f"That takes {MODELS[wanted]}."
        )


def choose_search(task: Task, sampling: Sampling, search: Search) -> Search | None:
    """The beam search to run, or None to sample."""
    check_together(sampling, search)
    if search.is_wanted:
        return search
    if task != "translate" or sampling.is_random:
        return None
    return dataclasses.replace(search, beam=1) if sampling.temperature == 0 else search


def check_settings(
    model: Model,
    sampling: Sampling,
    search: Search,
    framing: Framing,
    steering: Steering,
    notify: Notify,
) -> None:
    """Refuse what the model cannot do, and point out what has no effect on it."""
    task = task_of(model)
    can = f"{model.name} can {TASKS[task]}"
    if framing.chat or sampling.new_only:
        require_task(model, "continue", "chat" if framing.chat else "draw --new-only items")
    if framing.chat and sampling.new_only:
        raise UsageError("--new-only is for lists, not for answers. Leave it out, or --chat.")
    if steering.steer:
        require_task(model, "continue", "be steered")
        if sampling.new_only or search.n_best > 1:
            raise UsageError(
                "--steer compares one text with one other. Leave out --new-only and --n-best."
            )
    if learned_conversations(model) and not (framing.chat or sampling.new_only):
        notify(f"{model.name} was trained to converse. To have it answer, add --chat.")
    if framing.pair is not None and task not in ("fill", "classify"):
        raise UsageError(f"{can}, which takes no pair. Leave out --pair.")
    if framing.prefix is not None and task != "translate":
        raise UsageError(f"{can}, and --prefix is for translators. Put it in the prompt.")
    if search.is_wanted and task not in WRITING:
        raise UsageError(
            f"{can}, which takes no search. Leave out --beam and --n-best; "
            "--top-k sets the length of a list."
        )
    if task not in WRITING:
        answer = "blank" if task == "fill" else "label"
        for name in changed_flags(dataclasses.replace(sampling, top_k=0)):
            notify(f"{name} has no effect on a {answer}.")
    if choose_search(task, sampling, search) is None:
        for name in changed_flags(search):
            notify(f"{name} has no effect without --beam.")
