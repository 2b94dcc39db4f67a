"""Which kind of dataset reads a run's token files."""

import math
from pathlib import Path

from tfm.model.storage.tokens import Split, read_tokens
from tfm.model.training.data.batches import Dataset
from tfm.model.training.data.examples import Examples
from tfm.model.training.data.items import Items
from tfm.model.training.data.pairs import Pairs
from tfm.model.training.data.text import (
    SCORED_MASK_SHARE,
    TRAINED_MASK_SHARE,
    Text,
    text_dataset,
    token_halves,
)
from tfm.model.training.recipe import Record
from tfm.tokenizer.tokenizer import Tokenizer


def open_dataset(folder: Path, split: Split, record: Record, tokenizer: Tokenizer) -> Dataset:
    tokens, recipe, specials = read_tokens(folder, split), record.recipe, tokenizer.specials
    if recipe.task == "pairs":
        return Pairs(tokens, specials.bos or 0, specials.eos or 0)
    if record.data.format == "lines":
        return Items.read(folder, split)
    if record.data.format == "conversations":
        return Examples.read(folder, split)
    if recipe.task == "causal":
        return Text(tokens, recipe.window, token_halves(tokenizer) if recipe.split_tokens else None)
    from_nothing = split == "train" and not recipe.start_from
    share = TRAINED_MASK_SHARE if from_nothing else SCORED_MASK_SHARE
    return text_dataset(tokens, recipe.window, tokenizer, share)


def bits_per_nat(data: Dataset, size: int) -> float:
    """Turns a loss in nats a token into bits per byte, where the targets spell `size` bytes."""
    return data.targets / size / math.log(2)
