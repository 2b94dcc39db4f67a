"""The former home of tfm.tokenizer.pairs."""

from tfm.tokenizer.pairs import Pair, read_aligned, read_pairs

__all__ = ["Pair", "read_aligned", "read_pairs"]
