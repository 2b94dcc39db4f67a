"""The KV cache: a token's keys and values never change, so generation computes them only once."""

from torch import Tensor

from tfm.tokenizer.common.replaceable import replaceable


@replaceable
def extend_cache(cache: Tensor, length: int, new: Tensor) -> Tensor:
    """Write the `new` tokens after the `length` tokens in `cache`, and return all of them."""
    end = length + new.size(-2)
    cache[..., length:end, :] = new
    return cache[..., :end, :]


class LayerCache:
    """The keys and values of one attention layer, each (batch, kv_heads, tokens, head_width)."""

    def __init__(self) -> None:
        self.length = 0
        self._buffers: list[Tensor] = []  # keys and values, with room to spare

    def read(self) -> tuple[Tensor, Tensor]:
        keys, values = self._buffers
        return keys[:, :, : self.length], values[:, :, : self.length]

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new tokens' keys and values, and return those of all tokens so far."""
        start, count = self.length, keys.size(2)
        if not self._buffers:
            self._buffers, self.length = [keys.contiguous(), values.contiguous()], count
            return self.read()
        key_buffer, value_buffer = self.reserve(count)
        return extend_cache(key_buffer, start, keys), extend_cache(value_buffer, start, values)

    def reserve(self, count: int) -> list[Tensor]:
        """Make room for `count` more tokens, and return the buffers to write them to."""
        self.length += count
        if self.length > self._buffers[0].size(2):  # doubling makes copies rare
            self._buffers = [_with_room(buffer, 2 * self.length) for buffer in self._buffers]
        return self._buffers

    def select(self, rows: Tensor) -> None:
        """Keep, repeat or reorder the sequences of the batch."""
        self._buffers = [buffer.index_select(0, rows) for buffer in self._buffers]


class KVCache:
    """What a decoder remembers between steps. It is passed to `forward`, which extends it."""

    def __init__(self, layers: int) -> None:
        self.self_attention = [LayerCache() for _ in range(layers)]
        self.cross_attention = [LayerCache() for _ in range(layers)]  # empty without an encoder

    @property
    def length(self) -> int:
        return self.self_attention[0].length

    def select(self, rows: Tensor, same_sources: bool = False) -> None:
        """With `same_sources`, each row keeps its source, so cross-attention's cache can stay."""
        for layer in self.self_attention:
            layer.select(rows)
        if not same_sources:
            for layer in self.cross_attention:
                layer.select(rows)


def _with_room(buffer: Tensor, capacity: int) -> Tensor:
    batch, heads, length, head_width = buffer.shape
    larger = buffer.new_empty(batch, heads, capacity, head_width)
    larger[:, :, :length] = buffer
    return larger
