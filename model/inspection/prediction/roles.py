"""A word for what each head of a circuit does, read from where it looks at the places that matter.

The names are those of Wang et al. (2022), less what is special to their task: their name movers
are movers here, and their S-inhibition heads are inhibition heads.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tfm.model.inspection.prediction.heads import NamedHead, Sublayer
from tfm.model.inspection.prediction.stand_ins import StandIns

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
    batches: Sequence[StandIns],
    changed: Sequence[Tensor],
    effects: Sequence[Mapping[Sublayer, Tensor]],
    heads: Mapping[NamedHead, float],
) -> dict[NamedHead, Role]:
    """Each query counts as much as the head's effect there. `heads` gives their whole effects."""
    totals: dict[NamedHead, Counter[str]] = {head: Counter() for head in heads}
    for stand_ins, differs, effect in zip(batches, changed, effects, strict=True):
        used = {head.sublayer for head in heads}
        _, seen = stand_ins.batch.record(sublayer.point("weights") for sublayer in used)
        patterns = {sublayer: _patterns(stand_ins, sublayer, differs) for sublayer in used}
        for head in heads:
            matters = effect[head.sublayer][:, head.head, :, None].abs()
            weights = seen[head.sublayer.point("weights")][:, head.head] * matters
            cells = patterns[head.sublayer]
            found = {name: float((weights * cells[name]).sum()) for name in cells}
            totals[head].update(found | {"all": float(weights.sum())})
    return {head: _role(totals[head], heads[head]) for head in heads}


def _patterns(stand_ins: StandIns, sublayer: Sublayer, changed: Tensor) -> dict[str, Tensor]:
    """For each pattern, its cells: booleans that broadcast to (rows, queries, keys)."""
    batch, cases = stand_ins.batch, stand_ins.cases
    ids = batch.text if sublayer.kind == "encoder" else batch.ids
    keys = (batch.ids if sublayer.kind == "decoder" else batch.text)[:, None, :]
    query = torch.arange(batch.skipped, ids.size(1), device=ids.device)[:, None]
    key = torch.arange(keys.size(2), device=ids.device)
    patterns = {}
    predicts_tokens = batch.source is None or sublayer.kind != "encoder"
    if predicts_tokens and not batch.model.config.labels:
        predicts = query == batch.places[:, None, None]
        answers = ids.new_tensor([case.answer.id for case in cases])
        rivals = ids.new_tensor([case.versus.id if case.versus else -1 for case in cases])
        patterns["answer"] = predicts & (keys == answers[:, None, None])
        patterns["versus"] = predicts & (keys == rivals[:, None, None])
    if sublayer.kind != "cross":
        same = ids[:, batch.skipped :, None] == keys
        patterns["duplicate token"] = same & (key != query)
        patterns["induction"] = same.roll(1, dims=2) & (key > 0) & (key < query) & ~same
        patterns["previous token"] = key == query - 1
    if batch.source is None or sublayer.kind != "decoder":
        patterns["change reader"] = changed[:, None, :]
    return patterns


def _role(totals: Counter[str], effect: float) -> Role:
    whole = totals.pop("all") or 1.0
    # The changed token is often also the wrong answer or the previous token, which says more.
    reader = Role("change reader", totals.pop("change reader", 0) / whole)
    if effect < 0:
        del totals["versus"]  # it does not steer away from that token, whatever else it does
    names = {"answer": "mover" if effect > 0 else "negative mover", "versus": "inhibition"}
    roles = [Role(names.get(name, name), total / whole) for name, total in totals.most_common(1)]
    if roles and roles[0].share >= max(CLEAR, reader.share / 2):
        return roles[0]
    return reader if reader.share >= CLEAR else Role("other", 0.0)
