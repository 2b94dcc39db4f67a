"""Hooks while generating, and steering."""

import copy
import dataclasses

import pytest
import torch

from tests.support.checkpoints import tiny_checkpoint
from tests.support.models import tiny_model
from tests.support.pretrained import load_reference
from tfm.model.inference.generate import Generator
from tfm.model.inference.openings import opening_ids
from tfm.model.inference.settings import Sampling, Search, Steering
from tfm.model.storage.loading import load_model
from tfm.tokenizer.common.errors import UsageError

GREEDY = Sampling(max_tokens=40, temperature=0)


def without_feed_forward(model, stack):
    network = copy.deepcopy(model.network)
    getattr(network, stack).blocks[1].feed_forward.down.weight.data.zero_()
    return dataclasses.replace(model, network=network)


@pytest.mark.parametrize(
    ("settings", "stack", "search"),
    [
        ({"context": 16}, "decoder", Search()),  # so short that the window slides
        ({}, "decoder", Search(beam=3)),
        ({"architecture": "encoder-decoder"}, "encoder", Search(beam=2)),
        ({"architecture": "encoder-decoder"}, "decoder", Search()),
    ],
)
def test_a_hook_that_ablates_writes_what_the_ablated_weights_write(settings, stack, search):
    model, prompts = tiny_model(tie_embeddings=False, **settings), ["The dog", "A man is mowing"]

    def write(model, hooks=None):
        found = Generator(model, GREEDY, search, hooks=hooks).run(prompts)
        return [(one.ids, round(one.score or 0, 3)) for one in found]

    hooked = write(model, {f"{stack}.1.feed_forward.neurons": torch.zeros_like})
    assert hooked == write(without_feed_forward(model, stack)) != write(model)


@pytest.mark.parametrize("head", ["language", "classifier", "tagger"])
def test_hooks_act_on_an_encoders_answer(head):
    labels = () if head == "language" else ("a", "b")
    model = tiny_model(architecture="encoder", output_head=head, labels=labels)

    def answer(model, hooks=None):
        (found,) = Generator(model, hooks=hooks).run(["The dog" if labels else "The [MASK]"])
        return dataclasses.replace(found, tokens_per_second=0)

    hooked = answer(model, {"encoder.1.feed_forward.output": torch.zeros_like})
    assert hooked == answer(without_feed_forward(model, "encoder")) != answer(model)


def test_a_hook_sees_the_prompt_and_then_each_new_token():
    seen, sampling = [], Sampling(max_tokens=3, temperature=0)
    generator = Generator(tiny_model(), sampling, hooks={"decoder.0.resid_pre": seen.append})
    list(generator.stream([5, 6, 7, 8]))
    assert [tuple(value.shape) for value in seen] == [(1, 4, 16), (1, 1, 16), (1, 1, 16)]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@torch.no_grad()
def test_steering_equals_a_hook_on_transformers(family, tmp_path):
    tiny_checkpoint(tmp_path, family)
    model, theirs = load_model(tmp_path, "cpu"), load_reference(tmp_path)
    block = theirs.transformer.h[0] if family == "gpt2" else theirs.model.layers[0]
    love, hate = (
        theirs(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0, 1:]
        for ids in (opening_ids(model) + model.tokenizer.encode(t) for t in ("I love", "I hate"))
    )
    direction = torch.nn.functional.normalize(love[-1] - hate[-1], dim=0)
    vector = 2 * torch.cat([love, hate]).norm(dim=1).median() * direction
    prompt = model.tokenizer.encode("The dog bites")

    def greedy():
        ids = torch.tensor([prompt])
        for _ in range(8):
            ids = torch.cat([ids, theirs(ids).logits[:, -1:].argmax(dim=-1)], dim=1)
        return ids[0, len(prompt) :].tolist()

    unsteered = greedy()
    with block.register_forward_hook(lambda module, inputs, output: output + vector):
        steered = greedy()
    labels = torch.tensor([[-100] * len(prompt) + steered])
    loss = theirs(torch.tensor([prompt + steered]), labels=labels).loss.item()

    steering = Steering("I love", "I hate", layer=0, strength=2)
    sampling = Sampling(max_tokens=8, temperature=0)
    (found,) = Generator(model, sampling, steering=steering).run([prompt])
    assert (found.ids, found.unsteered.ids) == (steered, unsteered) and steered != unsteered
    assert found.loss == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize("seed", [None, 3])
def test_strength_0_gives_the_unsteered_tokens(seed):
    model, sampling = tiny_model(), Sampling(max_tokens=50, seed=seed, samples=2)
    found = list(Generator(model, sampling, steering=Steering("dog", strength=0)).run(["The ma"]))
    assert [one.ids for one in found] == [one.unsteered.ids for one in found]
    assert found[0].ids != found[1].ids and found[0].loss == found[0].unsteered_loss
    if seed:
        assert [one.ids for one in found] == [
            one.ids for one in Generator(model, sampling).run(["The ma"])
        ]


@pytest.mark.parametrize(
    ("settings", "steering", "cause"),
    [
        ({}, {"steer": "a", "layer": 2}, "from 0 to 1"),
        ({}, {"steer": "a", "layer": -1}, "from 0 to 1"),
        ({}, {"steer": "a", "away": "a"}, "differ"),
        ({}, {"steer": " "}, "empty"),
        ({}, {"away": "a"}, "Add --steer"),
        ({}, {"steer": "a", "strength": float("nan")}, "--strength"),
        ({"architecture": "encoder"}, {"steer": "a"}, "a decoder"),
    ],
)
def test_steering_that_cannot_work_is_refused(settings, steering, cause):
    with pytest.raises(UsageError, match=cause):
        Generator(tiny_model(**settings), steering=Steering(**steering))
