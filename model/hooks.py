"""Hooks: functions that watch, or replace, named values inside the real forward pass.

    seen = []
    network(ids, hooks={"decoder.3.attention.weights": seen.append})    # watch
    network(ids, hooks={"decoder.3.feed_forward.output": torch.zeros_like})    # ablate

A hook returns None to leave the value as it is, or a tensor to go on with in its place.
A name starts with its stack, `encoder.` or `decoder.`, and goes on with one of these:

    embedding.{tokens, positions, output}          (batch, tokens, width)
    L.{resid_pre, resid_mid, resid_post}           the residual stream: before block L, before
                                                   its feed-forward network, and after it
    L.feed_forward.{input, output}                 (batch, tokens, width)
    L.feed_forward.neurons                         (batch, tokens, ff_width): what `down` reads
    L.attention.…  and  L.cross_attention.…
        input, output                              (batch, tokens, width)
        queries, keys, values                      (batch, heads, tokens, head_width)
        dot_products, scaled, masked, weights      (batch, heads, queries, keys)
        position_bias                              (1, heads, queries, keys)
        mixed                                      (batch, heads, queries, head_width)

Queries and keys are seen as they enter the dot product: after RoPE, and one set for every head.
`embedding.positions` exists only where position vectors are added to the tokens', and
`position_bias` only in the self-attention of a model with relative positions.
"""

from collections.abc import Callable, Mapping

from torch import Tensor

from tfm.tokenizer.common.errors import UsageError

Hook = Callable[[Tensor], Tensor | None]
Hooks = Mapping[str, Hook]


class HookPoints:
    """The hooks on one part of the network. That part calls it with each value that has a name."""

    def __init__(self, hooks: Hooks, prefix: str = "", called: set[str] | None = None) -> None:
        self.hooks = {name: hook for name, hook in hooks.items() if name.startswith(prefix)}
        self.prefix = prefix
        self.called = set() if called is None else called

    def __call__(self, name: str, value: Tensor) -> Tensor:
        """`value`, or what its hook puts in its place."""
        name = self.prefix + name
        if name not in self.hooks:
            return value
        self.called.add(name)
        replacement = self.hooks[name](value)
        if replacement is None:
            return value
        if not isinstance(replacement, Tensor) or replacement.shape != value.shape:
            found = tuple(replacement.shape) if isinstance(replacement, Tensor) else replacement
            raise UsageError(
                f"The hook on '{name}' returned {found!r:.60}. Return None, or a tensor of shape "
                f"{tuple(value.shape)}; `.expand_as(value)` repeats a smaller one."
            )
        return replacement

    def __bool__(self) -> bool:
        return bool(self.hooks)

    def within(self, part: str | int) -> "HookPoints":
        return HookPoints(self.hooks, f"{self.prefix}{part}.", self.called) if self else self

    def require_all_called(self) -> None:
        """Refuse a misspelt name, which would otherwise pass for a hook that had no effect."""
        for name in sorted(self.hooks.keys() - self.called):
            raise UsageError(
                f"This network has no hook point '{name}'. "
                "Use a name such as 'decoder.0.attention.weights'; model/hooks.py lists them."
            )


NO_HOOKS = HookPoints({})
