"""Models whose next token is known, and the slow, obvious way to generate."""

import dataclasses

import torch

from tests.support.models import tiny_tokenizer
from tfm.model.config import ModelConfig
from tfm.model.inference.generate import Generator
from tfm.model.inference.settings import Search
from tfm.model.kernels.packing import build_packed
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.run import Model
from tfm.model.transformer import Transformer

# One of each kind of part that a decoder can have.
LAYOUTS = {
    "default": {},
    "gpt2": {
        "norm": "layer",
        "positions": "learned",
        "activation": "gelu-tanh",
        "bias": True,
        "qkv_bias": True,
    },
    "llama": {"gated": True, "activation": "silu", "kv_heads": 2, "tie_embeddings": False},
    "qwen3": {"gated": True, "activation": "silu", "kv_heads": 1, "qk_norm": True, "head_width": 8},
    "2017": {
        "norm": "layer",
        "norm_position": "post",
        "positions": "sinusoidal",
        "activation": "relu",
        "embedding_scale": 4.0,
        "tie_embeddings": False,
    },
    "bare": {"positions": "none", "activation": "gelu", "embedding_norm": True},
}


def generate_all(model, prompts, sampling, search=None):
    return list(Generator(model, sampling, search or Search()).run(prompts))


def quantize(model, bits=8):
    """The model with its matrices packed, as `load(..., quantize=...)` packs them."""
    network = build_packed(model.config, iter(model.network.state_dict().items()), bits)
    return dataclasses.replace(model, network=with_kernels(network))


def scripted_model(following, tokenizer=None, **settings):
    """A real network that looks only at the last token: `following[id]` is {next id: logit}."""
    tokenizer = tokenizer or tiny_tokenizer()
    size = settings.pop("vocab_size", tokenizer.vocab_size)
    shape = {"context": 32, "layers": 1, "heads": 1, "head_width": 2, "ff_width": 2}
    config = ModelConfig(size, width=size, tie_embeddings=False, **shape | settings)
    network = Transformer(config).eval().requires_grad_(False)
    for weight in network.parameters():
        weight.fill_(1 if weight.ndim == 1 else 0)
    network.embedding.tokens.weight.copy_(torch.eye(size) * size**0.5)
    for token, scores in following.items():
        for successor, logit in scores.items():
            network.head.tokens.weight[successor, token] = logit / size**0.5
    return Model(network, tokenizer)


def reciting_model(ids, **settings):
    """It follows each of `ids` with the next, and the last with the end of the text."""
    assert len(set(ids)) == len(ids)
    successors = [*ids[1:], tiny_tokenizer().specials.eos]
    return scripted_model({a: {b: 50} for a, b in zip(ids, successors, strict=True)}, **settings)


@torch.no_grad()
def uncached_greedy(model, prompt, count):
    """Every token from a whole forward pass over the window that docs/generation.md describes."""
    context = model.config.context
    window, new = list(prompt), []
    while len(new) < count:
        token = int(model.network(torch.tensor([window]))[0, -1].argmax())
        if token == model.tokenizer.specials.eos:
            break
        new.append(token)
        window = [*(window[context - context // 2 :] if len(window) == context else window), token]
    return new
