"""Tiny models with random weights."""

import functools

import torch

from tfm.model.config import ModelConfig
from tfm.model.storage.run import Model, save_model
from tfm.model.transformer import Transformer
from tfm.tokenizer.bpe import END_OF_TEXT, MASK, train_bpe

TEXT = (
    "The grass was tall and it needed cutting, but the mower was old and it would not start.\n"
    "A man is mowing the grass. The dog bites the man, and the man bites the dog.\n"
) * 4


def tiny_network(seed=0, **settings):
    sizes = {"vocab_size": 50, "context": 32, "width": 16, "layers": 2, "heads": 4}
    if settings.get("architecture") == "encoder-decoder":
        sizes["encoder_layers"] = 2
    torch.manual_seed(seed)
    network = Transformer(ModelConfig(**sizes | settings)).eval()
    with torch.no_grad():
        # Small embeddings keep a tied model from only repeating its input, and norms that are
        # not all ones show up a weight that was mixed up with another.
        network.embedding.tokens.weight.mul_(0.2)
        for weight in network.parameters():
            if weight.ndim == 1:
                weight.add_(0.1 * torch.randn_like(weight))
    return network


@functools.cache
def tiny_tokenizer(masked=False):
    return train_bpe([TEXT], 320, specials=(END_OF_TEXT, MASK) if masked else (END_OF_TEXT,))


def tiny_model(seed=0, **settings):
    tokenizer = tiny_tokenizer(settings.get("architecture") == "encoder")
    return Model(tiny_network(seed, vocab_size=tokenizer.vocab_size, **settings), tokenizer)


def tiny_run(folder, seed=0, **settings):
    save_model(tiny_model(seed, **settings), folder)
    return folder
