"""A right answer to every exercise, in the style of a beginner who trusts only loops."""

import itertools
import math

import torch


def places(shape):
    return itertools.product(*map(range, shape))


def count_pairs(words):
    counts = {}
    for word in words:
        for i in range(len(word) - 1):
            counts[word[i], word[i + 1]] = counts.get((word[i], word[i + 1]), 0) + words[word]
    return counts


def merge_pair(word, pair):
    if len(word) < 2:
        return word
    if word[:2] == pair:
        return (word[0] + word[1], *merge_pair(word[2:], pair))
    return word[:1] + merge_pair(word[1:], pair)


def embed(ids, table):
    result = torch.zeros(*ids.shape, table.shape[1])
    for place in places(ids.shape):
        result[place] = table[int(ids[place])]
    return result


def sinusoidal(positions, width):
    result = torch.zeros(*positions.shape, width)
    for *place, i in places(result.shape):
        angle = positions[*place].item() / 10000 ** ((i - i % 2) / width)
        result[*place, i] = math.cos(angle) if i % 2 else math.sin(angle)
    return result


def softmax(x):
    result = torch.zeros_like(x)
    for place in places(x.shape[:-1]):
        powers = torch.exp(x[place] - x[place].max().item())
        result[place] = powers / sum(powers)
    return result


def attention(q, k, v, allowed):
    result, keys = torch.zeros_like(q), k.shape[-2]
    for *head, i in places(q.shape[:-1]):
        row = None if allowed is None else allowed.expand(*q.shape[:-1], keys)[*head, i]
        seen = [j for j in range(keys) if row is None or row[j]]
        scores = torch.stack([q[*head, i].dot(k[*head, j]) for j in seen])
        weights = softmax(scores / math.sqrt(q.shape[-1]))
        result[*head, i] = sum(w * v[*head, j] for w, j in zip(weights, seen, strict=True))
    return result


def causal_mask(queries, keys):
    return torch.tensor([[j <= i for j in range(keys)] for i in range(keys - queries, keys)])


def split_heads(x, head_width):
    result = torch.zeros(len(x), x.shape[2] // head_width, x.shape[1], head_width)
    for head in range(result.shape[1]):
        result[:, head] = x[:, :, head * head_width : (head + 1) * head_width]
    return result


def join_heads(x):
    texts = [[torch.cat(list(text[:, i])) for i in range(x.shape[2])] for text in x]
    return torch.stack([torch.stack(text) for text in texts])


def multi_head_attention(x, source, projections, head_width, attend):
    q = split_heads(projections[0](x), head_width)
    k = split_heads(projections[1](source), head_width)
    v = split_heads(projections[2](source), head_width)
    mixed = attend(q, k, v)
    return projections[3](torch.cat([mixed[:, head] for head in range(q.shape[1])], dim=2))


def layer_norm(x, gain, bias, eps):
    result = torch.zeros_like(x)
    for place in places(x.shape[:-1]):
        mean = sum(x[place]) / len(gain)
        variance = sum((number - mean) ** 2 for number in x[place]) / len(gain)
        result[place] = gain * (x[place] - mean) * (variance + eps) ** -0.5 + bias
    return result


def feed_forward(x, up, activation, down):
    for layer in (up, activation, down):
        x = layer(x)
    return x


def residual_block(x, norm, sublayer):
    stream = x.clone()
    stream += sublayer(norm(x))
    return stream


def unembed(x, table):
    return torch.stack([(x * row).sum(-1) for row in table], dim=-1)


def cross_entropy(logits, targets):
    total = 0
    for row, target in zip(logits, targets, strict=True):
        row = row - row.max()
        total = total + torch.log(row.exp().sum()) - row[target]
    return total / len(targets)


def adamw_step(weight, gradient, mean, power, step, rate, betas, eps, decay):
    weight, mean, power = weight.clone(), mean.clone(), power.clone()
    for i in places(weight.shape):
        mean[i] += (1 - betas[0]) * (gradient[i] - mean[i])
        power[i] += (1 - betas[1]) * (gradient[i] ** 2 - power[i])
        size = math.sqrt(power[i] / (1 - betas[1] ** step)) + eps
        weight[i] -= rate * (mean[i] / (1 - betas[0] ** step) / size + decay * weight[i])
    return weight, mean, power


def apply_temperature(logits, temperature):
    return torch.tensor([logit / temperature for logit in logits.tolist()])


def keep_top_k(logits, k):
    best = sorted(range(len(logits)), key=lambda i: -logits[i])[:k]
    return torch.tensor([x if i in best else -math.inf for i, x in enumerate(logits.tolist())])


def keep_top_p(logits, p):
    result, total = torch.full_like(logits, -math.inf), 0
    for i in logits.argsort(descending=True):
        result[i] = logits[i]
        total += softmax(logits)[i]
        if total >= p:
            break
    return result


def extend_cache(cache, length, new):
    for i in range(new.shape[-2]):
        cache[..., length, :] = new[..., i, :]
        length += 1
    return cache[..., :length, :]


def rms_norm(x, gain, eps):
    squares = sum(x[..., i] ** 2 for i in range(len(gain)))
    return gain * x / torch.sqrt(squares / len(gain) + eps).unsqueeze(-1)


def rope(x, cos, sin):
    result, half = x.clone(), x.shape[-1] // 2
    for i in range(half):
        result[..., i] = x[..., i] * cos[..., i] - x[..., i + half] * sin[..., i]
        result[..., i + half] = x[..., i + half] * cos[..., i] + x[..., i] * sin[..., i]
    return result
