"""Our weights, copied into torch.nn's own Transformer layers."""

import torch
from torch import nn


@torch.no_grad()
def copy_attention(ours, theirs):
    parts = (ours.query, ours.key, ours.value)
    theirs.in_proj_weight.copy_(torch.cat([part.weight for part in parts]))
    theirs.in_proj_bias.copy_(torch.cat([part.bias for part in parts]))
    theirs.out_proj.load_state_dict(ours.output.state_dict())


def torch_layer(block, config):
    crosses = hasattr(block, "cross_attention")
    kind = nn.TransformerDecoderLayer if crosses else nn.TransformerEncoderLayer
    pre = config.norm_position == "pre"
    layer = kind(config.width, config.heads, config.ff_width, 0.0, batch_first=True, norm_first=pre)
    copy_attention(block.attention, layer.self_attn)
    norms = [block.attention_norm, block.feed_forward_norm]
    if crosses:
        copy_attention(block.cross_attention, layer.multihead_attn)
        norms.insert(1, block.cross_attention_norm)
    for number, norm in enumerate(norms, start=1):
        getattr(layer, f"norm{number}").load_state_dict(norm.state_dict())
    layer.linear1.load_state_dict(block.feed_forward.up.state_dict())
    layer.linear2.load_state_dict(block.feed_forward.down.state_dict())
    return layer
