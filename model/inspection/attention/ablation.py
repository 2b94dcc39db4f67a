"""What a model loses when some heads are switched off, beside what it loses to random ones."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tfm.model.embeddings import label_scores
from tfm.model.hooks import Hooks
from tfm.model.inspection.attention.induction import repeated_tokens
from tfm.model.inspection.heads import Head, Kind, check_heads
from tfm.model.inspection.passage import Passage, attention_point, run
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError

CONTROLS = 3  # random sets of heads; each costs as many passes as the ablation itself
TOP = 5
HIDDEN_IN_TURN = 16  # an encoder's loss is measured on at most this many tokens
TOKENS_AT_ONCE = 2048  # in that batch, which keeps a long text as cheap as one pass


@dataclass(frozen=True)
class Outcome:
    heads: list[Head]  # those switched off
    loss: float | None  # in nats a token; None if the text is too short to have one
    repeat_loss: float | None  # a decoder's, on the second copy of a run of random tokens
    top: list[tuple[str, float]]  # the likeliest tokens at one place
    answer_probability: float  # at that place

    def data(self) -> dict[str, Any]:
        return vars(self) | {"heads": [str(head) for head in self.heads]}


@dataclass(frozen=True)
class Ablation:
    intact: Outcome
    ablated: Outcome
    controls: list[Outcome]  # as many other heads, from the same layers
    place: str  # what `top` predicts, in words
    answer: str  # the token that stands there or, if none does, the intact model's first choice

    def data(self) -> dict[str, Any]:
        outcomes = {"intact": self.intact.data(), "ablated": self.ablated.data()}
        controls = [control.data() for control in self.controls]
        return {"ablation": vars(self) | outcomes | {"controls": controls}}


@dataclass(frozen=True)
class _Task:
    states: Callable[[Hooks], Tensor]  # (places, width)
    answers: list[int]  # for the first places; any others have none
    places: list[str]


def silencing(kind: Kind, heads: Sequence[Head]) -> Hooks:
    """Hooks under which these heads pass on nothing."""

    def silence(layer: int, mixed: Tensor) -> Tensor:
        off = [head.head for head in heads if head.layer == layer]
        return mixed.index_fill(1, torch.tensor(off, device=mixed.device), 0)

    layers = {head.layer for head in heads}
    return {attention_point(kind, layer, "mixed"): partial(silence, layer) for layer in layers}


def random_heads(heads: Sequence[Head], per_layer: int, seed: int) -> list[list[Head]]:
    """Different sets like `heads` but sharing none with it; none if a layer has too few left."""
    chance, draws = random.Random(seed), []
    counts = sorted(Counter(head.layer for head in heads).items())
    if any(2 * count > per_layer for _, count in counts):
        return []
    for _ in range(10 * CONTROLS):
        draw = []
        for layer, count in counts:
            others = [Head(layer, h) for h in range(per_layer) if (layer, h) not in heads]
            draw += sorted(chance.sample(others, count))
        if draw not in draws:
            draws.append(draw)
    return draws[:CONTROLS]


@torch.inference_mode()
def ablate(
    model: Model, passage: Passage, kind: Kind, heads: Sequence[Head], seed: int = 0
) -> Ablation:
    check_heads(model.config, kind, heads)
    sets = [[], list(heads), *random_heads(heads, model.config.heads, seed)]
    task = _task(model, passage)
    states = [task.states(silencing(kind, off)) for off in sets]
    losses = [_losses(model, state, task.answers) for state in states]
    # The place with no answer, if there is one; or else where the ablation hurts most.
    open_ended = len(task.places) > len(task.answers)
    place = len(task.answers) if open_ended else int((losses[1] - losses[0]).argmax())
    chances = [_probabilities(model, state[place]) for state in states]
    answer = int(chances[0].argmax()) if open_ended else task.answers[place]
    outcomes = [
        Outcome(
            heads=off,
            loss=float(loss.mean()) if task.answers else None,
            repeat_loss=_repeat_loss(model, silencing(kind, off), seed),
            top=_top(model, chance),
            answer_probability=float(chance[answer]),
        )
        for off, chance, loss in zip(sets, chances, losses, strict=True)
    ]
    name = _name(model, answer)
    return Ablation(outcomes[0], outcomes[1], outcomes[2:], task.places[place], name)


def _task(model: Model, passage: Passage) -> _Task:
    def states(hooks: Hooks) -> Tensor:
        return run(model.network, passage, hooks)

    if model.config.output_head == "classifier" and model.config.label_kind != "regression":
        return _Task(states, [], ["for the whole text"])  # which it reads at the first token
    model.require_language_head("show what an ablation costs")
    if model.config.architecture == "encoder":
        return _masked_task(model, passage)
    if passage.written is not None:
        places = [f"where the translation has '{x.strip()}'" for x in passage.written.labels]
        return _Task(states, passage.written.ids, places)
    places = [f"after '{label.strip()}'" for label in passage.text.labels]
    return _Task(states, passage.text.ids[1:], places)


def _masked_task(model: Model, passage: Passage) -> _Task:
    """An encoder can see every token, so each one that it is asked about is hidden in turn."""
    text, mask = passage.text, model.tokenizer.specials.mask
    if mask is None:
        raise TfmError(f"{model.name} has no mask token, so it has no loss. Leave out --ablate.")
    known = [i for i in range(len(text)) if i not in text.markers + text.blanks]
    most = max(1, min(HIDDEN_IN_TURN, TOKENS_AT_ONCE // len(text)))
    hidden = known[:: max(1, -(-len(known) // most))]
    asked = hidden + text.blanks[:1]
    copies = torch.tensor([text.ids] * len(asked), device=model.network.device)
    copies[range(len(asked)), asked] = mask

    def states(hooks: Hooks) -> Tensor:
        hidden = model.network.hidden(copies, segments=passage.segment_ids(copies), hooks=hooks)
        return hidden[range(len(asked)), asked]

    places = [f"with '{text.labels[i].strip()}' hidden" for i in hidden]
    places += ["for the blank"] * bool(text.blanks)
    return _Task(states, [text.ids[i] for i in hidden], places)


def _losses(model: Model, states: Tensor, answers: list[int]) -> Tensor:
    wanted = torch.tensor(answers, dtype=torch.long, device=states.device)
    parts = zip(states[: len(answers)].split(128), wanted.split(128), strict=True)
    return torch.cat(
        [F.cross_entropy(model.network.logits(x), y, reduction="none") for x, y in parts]
    )


def _repeat_loss(model: Model, hooks: Hooks, seed: int) -> float | None:
    repeat = repeated_tokens(model, seed)
    if model.config.architecture != "decoder" or repeat.length < 2:
        return None
    first, last = int(repeat.second[0]), int(repeat.second[-1])  # nothing foretells the first
    states = run(model.network, Passage(repeat.tokens), hooks)[first:last]
    return float(_losses(model, states, repeat.tokens.ids[first + 1 : last + 1]).mean())


def _probabilities(model: Model, state: Tensor) -> Tensor:
    logits = model.network.logits(state)
    if model.config.labels:
        return label_scores(logits, model.config)
    return logits[: model.tokenizer.vocab_size].softmax(dim=0)


def _name(model: Model, id: int) -> str:
    labels = model.config.labels
    return labels[id] if labels else model.tokenizer.decode([id], continues=True)


def _top(model: Model, probabilities: Tensor) -> list[tuple[str, float]]:
    best = probabilities.topk(min(TOP, len(probabilities)))
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [(_name(model, id), probability) for id, probability in pairs]
