"""A right answer to every exercise, in the style of someone who knows torch's library."""

import itertools
import math
from collections import Counter

import torch
from torch.nn import functional as F


def count_pairs(words):
    every_word = Counter(words).elements()
    return Counter(pair for word in every_word for pair in itertools.pairwise(word))


def merge_pair(word, pair):
    spaced = "".join(f"<{token}>" for token in word)
    merged = spaced.replace("<{}><{}>".format(*pair), "<{}{}>".format(*pair))
    return tuple(merged[1:-1].split("><"))


def embed(ids, table):
    return F.one_hot(ids, len(table)).float() @ table


def sinusoidal(positions, width):
    rates = torch.exp(torch.arange(0, width, 2).double() * -math.log(10000) / width)
    angles = torch.einsum("...,i->...i", positions.double(), rates)
    return torch.view_as_real(torch.polar(torch.ones_like(angles), angles)).flip(-1).flatten(-2)


def softmax(x):
    return torch.exp(x - torch.logsumexp(x.double(), -1, keepdim=True)).to(x.dtype)


def attention(q, k, v, allowed):
    scores = torch.einsum("...qd,...kd->...qk", q * q.shape[-1] ** -0.5, k)
    if allowed is not None:
        scores += -1e9 * ~allowed
    return torch.einsum("...qk,...kd->...qd", F.softmax(scores, -1), v)


def causal_mask(queries, keys):
    return torch.ones(keys, keys).triu(1)[-queries:] == 0


def split_heads(x, head_width):
    return torch.stack(x.split(head_width, -1), 1)


def join_heads(x):
    return torch.cat(x.unbind(1), -1)


def multi_head_attention(x, source, projections, head_width, attend):
    inputs = (x, source, source)
    parts = [split_heads(f(y), head_width) for f, y in zip(projections, inputs, strict=False)]
    return projections[-1](join_heads(attend(*parts)))


def layer_norm(x, gain, bias, eps):
    return F.layer_norm(x, x.shape[-1:], gain, bias, eps)


def feed_forward(x, up, activation, down):
    return down(activation(up(x.reshape(-1, x.shape[-1])))).reshape(x.shape)


def residual_block(x, norm, sublayer):
    return torch.add(sublayer(norm(x)), x)


def unembed(x, table):
    return F.linear(x, table)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits, targets)


def adamw_step(weight, gradient, mean, power, step, rate, betas, eps, decay):
    mean, power = mean.lerp(gradient, 1 - betas[0]), power.lerp(gradient * gradient, 1 - betas[1])
    bottom = power.sqrt() / math.sqrt(1 - betas[1] ** step) + eps
    shrunk = weight - rate * decay * weight
    return [shrunk.addcdiv(mean, bottom, value=-rate / (1 - betas[0] ** step)), mean, power]


def apply_temperature(logits, temperature):
    return (logits.log_softmax(0) / temperature).log_softmax(0)


def keep_top_k(logits, k):
    return torch.where(logits >= logits.sort().values[-k:][0], logits, -1e9)


def keep_top_p(logits, p):
    totals = logits.softmax(0).sort(descending=True).values.cumsum(0)
    return keep_top_k(logits, int(torch.searchsorted(totals, p)) + 1)


def extend_cache(cache, length, new):
    cache.narrow(-2, length, new.shape[-2]).copy_(new)
    return torch.cat([cache[..., :length, :], new], -2)


def rms_norm(x, gain, eps):
    return F.rms_norm(x, gain.shape, gain, eps)


def rope(x, cos, sin):
    turned = torch.complex(*x.chunk(2, -1)) * torch.complex(cos, sin)
    return torch.cat([turned.real, turned.imag], -1)
