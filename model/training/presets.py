"""The designs of published models, for --preset."""

from typing import Any

# Vaswani et al. (2017). The rate follows from the width and the warm-up; see recipe.py.
_PAPER = {
    "positions": "sinusoidal",
    "norm": "layer",
    "norm_position": "post",
    "activation": "relu",
    "bias": True,
    "dropout": 0.1,
    "optimizer": "adamw",
    "weight_decay": 0.0,  # which makes it plain Adam
    "schedule": "inverse-root",
    "warmup": 4000,
    "batch_tokens": 50_000,  # 25,000 on each side
    "clip": 0.0,
    "label_smoothing": 0.1,
    "vocab_size": 37_000,
    "layers": 6,
    "encoder_layers": 6,
}

# Published designs, as settings. Flags and TOML files override any of them.
PRESETS: dict[str, dict[str, Any]] = {
    "paper-tiny": _PAPER
    | {"width": 128, "heads": 4, "ff_width": 512, "layers": 3, "encoder_layers": 3}
    | {"vocab_size": 4000, "batch_tokens": 2500, "warmup": 800},
    "paper-base": _PAPER | {"width": 512, "heads": 8, "ff_width": 2048},
    "paper-big": _PAPER | {"width": 1024, "heads": 16, "ff_width": 4096, "dropout": 0.3},
    "gpt2-small": {
        "vocab_size": 50_257,
        "context": 1024,
        "width": 768,
        "layers": 12,
        "heads": 12,
        "ff_width": 3072,
        "positions": "learned",
        "norm": "layer",
        "activation": "gelu-tanh",
        "bias": True,
    },
}
