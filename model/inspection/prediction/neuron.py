"""What one neuron of a feed-forward network does: what excites it, and what it writes.

A neuron is one number in the network's wide layer, as the `down` projection reads it. The corpus is
read once, and only the strongest tokens so far are kept, so memory does not grow with it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tfm.model.config import ModelConfig
from tfm.model.hooks import Hooks
from tfm.model.inference.decoding import pad
from tfm.model.inspection.forward import answer_logits, to_numpy
from tfm.model.inspection.heads import StackName, count_layers, predicting_stack
from tfm.model.inspection.passages import Passage, read_passages
from tfm.model.inspection.prediction.answers import answers_compete, candidate
from tfm.model.inspection.prediction.attribution import why_no_exact_split
from tfm.model.inspection.settings import PredictionSettings
from tfm.model.inspection.tokens import Tokens
from tfm.model.inspection.view import ViewInput
from tfm.model.kernels.checking import readable_copy
from tfm.model.kernels.switch import kernels_enabled, with_kernels
from tfm.model.norms import LayerNorm
from tfm.model.storage.run import Model
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.readers.settings import ReadSettings

EXAMPLES = 20  # of each sign
LISTED = 10  # of the tokens that it promotes, and of those that it suppresses
BEFORE, AFTER = 24, 8  # the tokens that an example shows around its own


class Neuron(NamedTuple):
    stack: StackName
    layer: int
    number: int
    name: str

    @property
    def module(self) -> str:
        return f"{self.stack}.blocks.{self.layer}.feed_forward"

    @property
    def point(self) -> str:
        return f"{self.stack}.{self.layer}.feed_forward.neurons"


class Peak(NamedTuple):
    """One token of a passage, and the activations at all of its tokens."""

    passage: Passage
    position: int
    activations: np.ndarray

    @property
    def activation(self) -> float:
        return float(self.activations[self.position])


@dataclass(frozen=True, eq=False)
class Example:
    tokens: Tokens  # a part of the passage
    position: int  # in that part
    activations: np.ndarray

    @classmethod
    def around(cls, model: Model, peak: Peak) -> "Example":
        start = max(0, peak.position - BEFORE)
        part = slice(start, peak.position + AFTER + 1)
        tokens = Tokens.of(model.tokenizer, peak.passage.ids[part])
        return cls(tokens, peak.position - start, peak.activations[part])

    @property
    def activation(self) -> float:
        return float(self.activations[self.position])

    def data(self) -> dict[str, Any]:
        return {
            "token": self.tokens.labels[self.position],
            "text": "".join(self.tokens.spellings),
            "activation": self.activation,
            "start": len("".join(self.tokens.spellings[: self.position])),
        }


@dataclass(frozen=True, eq=False)
class NeuronReport:
    neuron: Neuron
    gated: bool  # a gated neuron is a product of two numbers, so both of its signs matter
    examples: list[Example]  # the highest activations
    lowest: list[Example]
    fired: int  # at how many tokens the activation was above 0
    tokens_read: int
    promotes: list[tuple[str, float]]  # tokens or labels, with their effects on the logits
    suppresses: list[tuple[str, float]]
    direct: bool  # those effects are read from its weights; else measured at the first example

    def data(self) -> dict[str, Any]:
        return {
            "neuron": self.neuron.name,
            "examples": [example.data() for example in self.examples],
            "lowest": [example.data() for example in self.lowest],
            "tokens_read": self.tokens_read,
            "firing_rate": self.fired / self.tokens_read,
            "promotes": [{"token": x, "effect": effect} for x, effect in self.promotes],
            "suppresses": [{"token": x, "effect": effect} for x, effect in self.suppresses],
        }


def neuron_examples(given: ViewInput, settings: PredictionSettings) -> NeuronReport:
    if settings.neuron is None or settings.input is None:
        raise UsageError(
            "The neuron view needs a neuron and a text to read, as in --neuron 0.5 --input "
            "book.txt. The attribution view lists the neurons that matter for a prediction."
        )
    if settings.answer or settings.versus or settings.compare or settings.head:
        raise UsageError("A neuron has no --answer, --versus, --compare or --head. Leave them out.")
    model, neuron = given.model, find_neuron(given.config, settings.neuron)
    network, column = _up_to(model.network, neuron)
    highest, lowest, fired, read = list[Peak](), list[Peak](), 0, 0
    reading = ReadSettings(encoding=settings.encoding, field=settings.field)
    for passages in read_passages(given, settings.input, reading, neuron.stack):
        seen: list[Tensor] = []
        _hidden(network, neuron, passages, {neuron.point: seen.append})
        for passage, row in zip(passages, to_numpy(seen[0][..., column]), strict=True):
            row, own = row[: len(passage.ids)].copy(), row[passage.own]
            if not np.isfinite(own).all():
                raise TfmError(f"{model.name} overflows on this text. Use an earlier checkpoint.")
            fired, read = fired + int((own > 0).sum()), read + len(own)
            highest = _strongest(highest, passage, row, sign=1)
            lowest = _strongest(lowest, passage, row, sign=-1)
    if not highest:
        raise UsageError(f"{model.name} finds no tokens in {settings.input}. Give a file of text.")
    direct = not why_no_exact_split(model.config)
    high, low = ([Example.around(model, peak) for peak in peaks] for peaks in (highest, lowest))
    promotes, suppresses = _written(model, neuron, None if direct else highest[0])
    gated = model.config.gated
    return NeuronReport(neuron, gated, high, low, fired, read, promotes, suppresses, direct)


def find_neuron(config: ModelConfig, name: str) -> Neuron:
    """`6.2131` is in the stack that predicts. A translator's encoder has `encoder.6.2131`."""
    match = re.fullmatch(r"(?:(encoder|decoder)\.)?([0-9]{1,9})\.([0-9]{1,9})", name.strip())
    if not match:
        raise UsageError(f"'{name[:40]}' is not a neuron. Write LAYER.INDEX, such as 0.5.")
    stack: Any = match[1] or predicting_stack(config)
    if stack not in config.architecture:
        raise UsageError(f"This model has no {stack}. Write --neuron {match[2]}.{match[3]}.")
    layer, number, layers = int(match[2]), int(match[3]), count_layers(config, stack)
    if layer >= layers or number >= config.ff_width:
        raise UsageError(
            f"There is no neuron {name}. Choose a layer from 0 to {layers - 1} and an index from "
            f"0 to {config.ff_width - 1}."
        )
    prefix = "" if stack == predicting_stack(config) else f"{stack}."
    return Neuron(stack, layer, number, f"{prefix}{layer}.{number}")


def _up_to(network: Transformer, neuron: Neuron) -> tuple[Transformer, int]:
    """A copy that shares the weights and ends at this neuron, and the neuron's index in it.

    To save time, the copy's last feed-forward network keeps this one neuron alone.
    """
    network = readable_copy(network)
    del getattr(network, neuron.stack).blocks[neuron.layer + 1 :]
    if not kernels_enabled():  # the user's own feed-forward network might mix its neurons
        return network, neuron.number
    one = slice(neuron.number, neuron.number + 1)
    for name, part in network.get_submodule(neuron.module).named_children():
        if isinstance(part, nn.Linear) and name == "down":
            part.weight = nn.Parameter(part.weight[:, one])
        elif isinstance(part, nn.Linear):
            part.weight = nn.Parameter(part.weight[one])
            if part.bias is not None:
                part.bias = nn.Parameter(part.bias[one])
    return with_kernels(network), 0


def _hidden(
    network: Transformer, neuron: Neuron, passages: Sequence[Passage], hooks: Hooks
) -> Tensor:
    """The last states of the neuron's stack. Padding is on the right."""
    ids, mask = pad([passage.ids for passage in passages], network.device)
    if neuron.stack == "encoder":
        return network.encode(ids, mask, hooks=hooks).states
    memory = None
    if passages[0].source:
        memory = network.encode(*pad([passage.source for passage in passages], network.device))
    return network.hidden(ids, mask, memory=memory, hooks=hooks)


def _strongest(kept: list[Peak], passage: Passage, row: np.ndarray, sign: int) -> list[Peak]:
    best = np.argsort(-sign * row[passage.own], kind="stable")[:EXAMPLES] + passage.own.start
    peaks = kept + [Peak(passage, position, row) for position in best.tolist()]
    return sorted(peaks, key=lambda peak: -sign * peak.activation)[:EXAMPLES]


def _written(
    model: Model, neuron: Neuron, peak: Peak | None
) -> tuple[list[tuple[str, float]], list[tuple[str, float]]]:
    """The tokens or labels that the neuron raises most, and those that it lowers most."""
    has_answers = model.config.labels or model.config.output_head == "language"
    if not has_answers or neuron.stack != predicting_stack(model.config):
        return [], []
    effects = _direct_effects(model, neuron) if peak is None else _ablated(model, neuron, peak)
    if answers_compete(model):  # adding one number to all logits changes no probability
        effects = effects - effects.mean()

    def listed(sign: int) -> list[tuple[str, float]]:
        ids = (sign * effects).topk(min(LISTED, len(effects))).indices.tolist()
        named = [(candidate(model, [id], 0).name, float(effects[id])) for id in ids]
        return [(name, effect) for name, effect in named if sign * effect > 0]

    return listed(1), listed(-1)


def _direct_effects(model: Model, neuron: Neuron) -> Tensor:
    """The neuron's column of `down`, times the final norm's gain, through the output head."""
    written = model.network.get_parameter(f"{neuron.module}.down.weight")[:, neuron.number]
    norm = model.network.get_submodule(f"{neuron.stack}.norm")
    if isinstance(norm, LayerNorm):
        written = written - written.mean()
    written = written * getattr(norm, "weight", 1)
    return answer_logits(model, written) - answer_logits(model, torch.zeros_like(written))


def _ablated(model: Model, neuron: Neuron, peak: Peak) -> Tensor:
    """What the logits lose when the neuron is set to 0 at one token."""

    def silence(neurons: Tensor) -> Tensor:
        neurons = neurons.clone()
        neurons[0, peak.position, neuron.number] = 0
        return neurons

    def logits(hooks: Hooks) -> Tensor:
        hidden = _hidden(model.network, neuron, [peak.passage], hooks)
        if model.config.output_head == "classifier":
            return answer_logits(model, model.network.classifier.pool(hidden, None)[0])
        return answer_logits(model, hidden[0, peak.position])

    return logits({}) - logits({neuron.point: silence})
