"""The lens, attribution and patching, worked out the slow way with hooks on transformers' model."""

import contextlib

import torch

# The blocks, the final norm, and in a block the attention's output projection and the MLP.
_LLAMA = ("model.layers", "model.norm", "self_attn.o_proj", "mlp")
LAYOUTS = {
    "gpt2": ("transformer.h", "transformer.ln_f", "attn.c_proj", "mlp"),
    "llama": _LLAMA,
    "qwen3": _LLAMA,
    "gpt_neox": ("gpt_neox.layers", "gpt_neox.final_layer_norm", "attention.dense", "mlp"),
    "bert": ("bert.encoder.layer", None, "attention.output.dense", None),
    "roberta": ("roberta.encoder.layer", None, "attention.output.dense", None),
    "distilbert": ("distilbert.transformer.layer", None, "attention.out_lin", None),
}


class Referee:
    def __init__(self, model, answer, versus, place=-1):
        blocks, norm, projection, self.mlp = LAYOUTS[model.config.model_type]
        self.model, self.answer, self.versus, self.place = model, answer, versus, place
        self.blocks, self.norm = model.get_submodule(blocks), norm and model.get_submodule(norm)
        self.projections = [block.get_submodule(projection) for block in self.blocks]
        self.others = {}  # more arguments for the model
        self.heads = model.config.num_attention_heads

    def difference(self, logits):
        return float(logits[self.answer] - logits[self.versus])

    @torch.no_grad()
    def run(self, ids, before=(), after=()):
        """`before` and `after` pair a module with a function of its input or its output."""
        with contextlib.ExitStack() as hooks:
            for module, change in before:
                hook = lambda _, given, f=change: (f(given[0]), *given[1:])  # noqa: E731
                hooks.enter_context(module.register_forward_pre_hook(hook))
            for module, watch in after:
                hooks.enter_context(module.register_forward_hook(lambda _, __, y, f=watch: f(y)))
            logits = self.model(torch.tensor([ids]), **self.others).logits[0]
        return logits if logits.ndim == 1 else logits[self.place]  # a classifier has one row

    def inputs(self, ids, modules):
        seen = []
        self.run(ids, [(module, lambda x: seen.append(x) or x) for module in modules])
        return seen

    @torch.no_grad()
    def lens(self, ids):
        streams = self.inputs(ids, [*self.blocks[1:], self.norm])
        unembed = self.model.get_output_embeddings()
        return [unembed(self.norm(x[0, -1])).softmax(dim=0) for x in streams]

    @torch.no_grad()
    def attribution(self, ids):
        first, last = (x[0, -1] for x in self.inputs(ids, [self.blocks[0], self.norm]))
        parts, mlps = {"embedding": first}, []
        self.run(ids, after=[(block.get_submodule(self.mlp), mlps.append) for block in self.blocks])
        for layer, joined in enumerate(self.inputs(ids, self.projections)):
            project, joined = self.projections[layer], joined[0, -1]
            for head in range(self.heads):
                alone = self.with_head(torch.zeros_like(joined), joined, head)
                parts[f"{layer}.{head}"] = project(alone) - project(torch.zeros_like(joined))
            parts[f"mlp.{layer}"] = mlps[layer][0, -1]
        if isinstance(self.norm, torch.nn.LayerNorm):
            parts = {name: part - part.mean() for name, part in parts.items()}
            scale = (last.var(unbiased=False) + self.norm.eps).sqrt()
        else:
            scale = (last.square().mean() + self.norm.variance_epsilon).sqrt()
        table = self.model.get_output_embeddings().weight
        direction = (table[self.answer] - table[self.versus]) * self.norm.weight / scale
        return {name: float(part @ direction) for name, part in parts.items()}

    def with_head(self, joined, source, head):
        joined = joined.clone().unflatten(-1, (self.heads, -1))
        joined[..., head, :] = source.unflatten(-1, (self.heads, -1))[..., head, :]
        return joined.flatten(-2)

    def share(self, text, compare, patched):
        high, low = (self.difference(self.run(ids)) for ids in (text, compare))
        return (self.difference(patched) - low) / (high - low)

    def patch_head(self, text, compare, layer, head):
        (source,) = self.inputs(text, [self.projections[layer]])
        patch = self.projections[layer], lambda x: self.with_head(x, source, head)
        return self.share(text, compare, self.run(compare, [patch]))

    def patch_residual(self, text, compare, layer, position):
        (source,) = self.inputs(text, [self.blocks[layer]])
        here = (torch.arange(len(text)) == position)[:, None]
        patch = self.blocks[layer], lambda x: torch.where(here, source, x)
        return self.share(text, compare, self.run(compare, [patch]))

    def keeping(self, text, compare, kept):
        """The logit difference when each head that is not kept has its output on `compare`."""

        def patch(layer, theirs):
            def change(own):
                joined = theirs
                for head in (h for h in range(self.heads) if f"{layer}.{h}" in kept):
                    joined = self.with_head(joined, own, head)
                return joined

            return self.projections[layer], change

        patches = [patch(*x) for x in enumerate(self.inputs(compare, self.projections))]
        return self.difference(self.run(text, patches))


class TranslatorReferee(Referee):
    """For T5. `projections` holds the attentions in the order in which they run."""

    def __init__(self, model, answer, versus, target):
        self.model, self.answer, self.versus, self.place = model, answer, versus, -1
        self.heads, self.blocks = model.config.num_heads, model.encoder.block
        self.others = {"decoder_input_ids": torch.tensor([target])}
        named = {f"encoder.{i}": x.layer[0].SelfAttention.o for i, x in enumerate(self.blocks)}
        for i, block in enumerate(model.decoder.block):
            named[f"{i}"] = block.layer[0].SelfAttention.o
            named[f"cross.{i}"] = block.layer[1].EncDecAttention.o
        self.names, self.projections = list(named), list(named.values())
