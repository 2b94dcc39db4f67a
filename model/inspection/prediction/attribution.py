"""Direct logit attribution: how much each head and feed-forward network adds to the answer.

In a pre-norm model the last residual stream is a plain sum:

    stream = embedding + every head's output + every feed-forward network's output + biases

Hold the final norm's scale at the value that it has for the whole sum, and the way from stream to
logits is linear. The logits then split into one term for each part (Elhage et al. 2021). Only
direct effects count: a head that works by informing a later head gets nothing. Patching finds it.
"""

import torch
from torch import Tensor, nn

from tfm.model.config import ModelConfig
from tfm.model.inspection.passage import attention_module, stack_of
from tfm.model.inspection.prediction.batch import Batch, answer_logits
from tfm.model.inspection.prediction.case import Case, scores
from tfm.model.inspection.prediction.heads import NamedHead, predicting_stack, sublayers
from tfm.model.norms import LayerNorm, RMSNorm
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError


def why_no_exact_split(config: ModelConfig) -> str | None:
    if config.norm_position == "post":
        return "normalises after each sub-layer (post-norm)"
    if config.prediction_layer:
        return "has a non-linear layer before its logits"
    return None


@torch.no_grad()
def direct_attribution(model: Model, case: Case) -> dict[str, float]:
    """Parts named "embedding", "9.9", "mlp.3" and "bias", which sum to `case.score`."""
    config, network = model.config, model.network
    if reason := why_no_exact_split(config):
        raise UsageError(
            f"{model.name} {reason}, so its answer has no exact split into parts. Patching works "
            "on any model: use --view patching with --compare and a second text."
        )
    stack, batch = predicting_stack(config), Batch.of(model, [case.prompt])
    attentions = [x for x in sublayers(config) if stack_of(x.kind) == stack]
    first, last = f"{stack}.0.resid_pre", f"{stack}.{config.layers - 1}.resid_post"
    mlps = {f"mlp.{i}": f"{stack}.{i}.feed_forward.output" for i in range(config.layers)}
    _, seen = batch.record([first, last, *mlps.values(), *(x.point("mixed") for x in attentions)])
    place = case.prompt.place

    parts = {"embedding": seen[first][0, place]}
    biases = torch.zeros_like(parts["embedding"])
    for sublayer in attentions:
        # The output projection is a sum over heads: each has its own columns of the matrix.
        output = attention_module(network, sublayer.kind, sublayer.layer).output
        columns = output.weight.unflatten(1, (config.heads, -1))  # (width, heads, head_width)
        written = torch.einsum("hd,whd->hw", seen[sublayer.point("mixed")][0, :, place], columns)
        parts |= {str(NamedHead(sublayer, head)): x for head, x in enumerate(written)}
        biases += 0 if output.bias is None else output.bias
    parts |= {name: seen[point][0, place] for name, point in mlps.items()} | {"bias": biases}

    norm = network.get_submodule(f"{stack}.norm")
    normed = _norm_at_fixed_scale(norm, torch.stack(list(parts.values())), seen[last][0, place])
    if isinstance(norm, LayerNorm):
        normed[-1] += norm.bias
    # The output head adds its own bias to every row, but it belongs only to the last, "bias".
    head_bias = answer_logits(model, torch.zeros_like(normed[0]))
    logits = answer_logits(model, normed) - head_bias
    logits[-1] += head_bias
    return dict(zip(parts, scores(logits, [case]).tolist(), strict=True))


def _norm_at_fixed_scale(norm: nn.Module, parts: Tensor, whole: Tensor) -> Tensor:
    assert isinstance(norm, LayerNorm | RMSNorm)
    if isinstance(norm, LayerNorm):
        parts, whole = parts - parts.mean(dim=-1, keepdim=True), whole - whole.mean()
    return parts * (whole.square().mean() + norm.eps).rsqrt() * norm.weight
