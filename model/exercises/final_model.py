"""The end of the course: a tokenizer and a model in which every part is the learner's."""

from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from tfm.model.exercises.using import using
from tfm.tokenizer.bpe import END_OF_TEXT
from tfm.tokenizer.common.files import write_file
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.slow_bpe import learn_merges
from tfm.tokenizer.tokenizer import Tokenizer

# BPE as the learner wrote it counts every pair again for each merge. These take a few seconds.
MERGES = 255
SAMPLE = 50_000  # characters
# The flags that make training use each function. RoPE gives the positions, so `sinusoidal` is the
# one that is left. `rms_norm` works on the queries and keys.
SETTINGS = ("--norm", "layer", "--qk-norm", "--optimizer", "adamw")


def prepare(folder: Path, text: str, notify: Notify) -> list[object]:
    """Write the text and its tokenizer. Returns the arguments of `tfm train` that use them."""
    with using(folder):
        merges = learn_merges(text[:SAMPLE], MERGES)
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    ids = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    backend = tokenizers.Tokenizer(models.BPE(ids, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TEXT])
    longest = [repr(backend.decoder.decode([token])) for token in sorted(ids, key=len)[-3:]]
    notify(f"Your BPE has learned {len(merges)} tokens, such as {', '.join(longest)}.")

    data = folder / "model-data"
    write_file(data / "manual.txt", text)
    Tokenizer(backend).save(data / "tokenizer.json")
    return [data / "manual.txt", "--tokenizer", data / "tokenizer.json", *SETTINGS]
