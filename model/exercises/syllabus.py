"""The exercises in their order. Each is named after its function. This file needs no torch."""

from pathlib import Path

from tfm.tokenizer.common.errors import UsageError, did_you_mean

CHAPTERS = {
    "Tokens": ("count_pairs", "merge_pair", "embed", "sinusoidal"),
    "Attention": ("softmax", "attention", "causal_mask"),
    "Heads": ("split_heads", "join_heads", "multi_head_attention"),
    "The block": ("layer_norm", "feed_forward", "residual_block"),
    "Training": ("unembed", "cross_entropy", "adamw_step"),
    "Sampling": ("apply_temperature", "keep_top_k", "keep_top_p"),
    "Since GPT-2": ("extend_cache", "rms_norm", "rope"),
}
NAMES = tuple(name for names in CHAPTERS.values() for name in names)


def file_name(name: str) -> str:
    """
    >>> file_name("softmax")
    '05_softmax.py'
    """
    return f"{NAMES.index(name) + 1:02}_{name}.py"


def exercise_name(typed: str) -> str:
    """The exercise that a user means by its name, its number or its file.

    >>> exercise_name("5"), exercise_name("Layer-Norm"), exercise_name("course/03_embed.py")
    ('softmax', 'layer_norm', 'embed')
    """
    if typed.isdecimal() and 1 <= int(typed) <= len(NAMES):
        return NAMES[int(typed) - 1]
    name = Path(typed).stem.lower().replace("-", "_").replace(" ", "_").lstrip("0123456789_")
    if name not in NAMES:
        raise UsageError(f"There is no exercise '{typed}'. {did_you_mean(name, NAMES)}")
    return name
