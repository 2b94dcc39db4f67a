"""A word for what each head of a circuit does, read from where it looks at the places that matter.

The names are those of Wang et al. (2022), less what is special to their task: their name movers
are movers here, and their S-inhibition heads are inhibition heads.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tfm.model.inspection.heads import AttentionLayer, find_head
from tfm.model.inspection.prediction.case import Term
from tfm.model.inspection.prediction.replacements import HeadReplacements

# The share of its attention from which a pattern names a head. Heads park much of the rest on the
# first token, so a clear habit can be well under half.
CLEAR = 0.15

MEANINGS = {
    "change reader": "reads the new token",
    "duplicate token": "finds its earlier copy",
    "previous token": "looks one token back",
    "induction": "finds what came next",
    "inhibition": "marks the wrong answer",
    "mover": "copies the answer",
    "negative mover": "holds the answer back",
    "other": "no simple pattern",
}


@dataclass(frozen=True)
class Role:
    name: str  # a key of MEANINGS
    share: float  # of its attention that fits the name


def find_roles(
    batches: Sequence[HeadReplacements],
    changed: Sequence[Tensor],
    effects: Sequence[Mapping[str, Tensor]],
    helps: Mapping[str, bool],
) -> dict[str, Role]:
    """For each head in `helps`, which says if it raises the answer.

    Each query counts as much as the head's effect there.
    """
    heads = {name: find_head(batches[0].batch.model.config, name) for name in helps}
    layers = {layer for layer, _ in heads.values()}
    totals: dict[str, Counter[str]] = {name: Counter() for name in heads}
    for rows, differs, effect in zip(batches, changed, effects, strict=True):
        seen = rows.batch.record(layer.point("weights") for layer in layers)
        patterns = {layer: _patterns(rows, layer, differs) for layer in layers}
        for name, (layer, number) in heads.items():
            weights = seen[layer.point("weights")][:, number] * effect[name][..., None].abs()
            found = {key: float((weights * cells).sum()) for key, cells in patterns[layer].items()}
            totals[name].update(found | {"all": float(weights.sum())})
    return {name: _role(totals[name], helps[name]) for name in heads}


def _answer_and_rival(term: Term) -> tuple[int, int]:
    """The token that a term is for, and the one that it is against; −1 where it has none."""
    if term.sign < 0:
        return -1, term.token
    return term.token, term.baseline if isinstance(term.baseline, int) else -1


def _patterns(rows: HeadReplacements, layer: AttentionLayer, changed: Tensor) -> dict[str, Tensor]:
    """For each pattern, its cells: booleans that broadcast to (rows, queries, keys)."""
    batch = rows.batch
    ids = batch.text if layer.kind == "encoder" else batch.ids
    keys = (batch.ids if layer.kind == "decoder" else batch.text)[:, None, :]
    query = torch.arange(batch.skipped, ids.size(1), device=ids.device)[:, None]
    key = torch.arange(keys.size(2), device=ids.device)
    patterns = {}
    predicts_tokens = batch.source is None or layer.kind != "encoder"
    if predicts_tokens and not batch.model.config.labels:
        predicts = query == batch.places[:, None, None]
        answers, rivals = ids.new_tensor([_answer_and_rival(term) for term in rows.terms]).T
        patterns["answer"] = predicts & (keys == answers[:, None, None])
        patterns["versus"] = predicts & (keys == rivals[:, None, None])
    if layer.kind != "cross":
        same = ids[:, batch.skipped :, None] == keys
        patterns["duplicate token"] = same & (key != query)
        patterns["induction"] = same.roll(1, dims=2) & (key > 0) & (key < query) & ~same
        patterns["previous token"] = key == query - 1
    if batch.source is None or layer.kind != "decoder":
        patterns["change reader"] = changed[:, None, :]
    return patterns


def _role(totals: Counter[str], helps: bool) -> Role:
    whole = totals.pop("all") or 1.0
    # The changed token is often also the wrong answer or the previous token, which says more.
    reader = Role("change reader", totals.pop("change reader", 0) / whole)
    if not helps:
        del totals["versus"]  # it does not steer away from that token, whatever else it does
    names = {"answer": "mover" if helps else "negative mover", "versus": "inhibition"}
    roles = [Role(names.get(name, name), total / whole) for name, total in totals.most_common(1)]
    if roles and roles[0].share >= max(CLEAR, reader.share / 2):
        return roles[0]
    return reader if reader.share >= CLEAR else Role("other", 0.0)
