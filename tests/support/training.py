"""Small data and settings for tests that really train."""

import json
import random
import subprocess
import sys
import time

from safetensors.torch import load_file

from tfm.cli.demos.data import date_pairs

TINY = ("--width", 16, "--heads", 2, "--layers", 1, "--batch-tokens", 256, "--device", "cpu")
TINY_TEXT = (*TINY, "--context", 16, "--vocab-size", 300)


def sentences(count=150, seed=0):
    draw = random.Random(seed).choice
    nouns, verbs = ("dog", "man", "mower", "cat", "queen"), ("bites", "sees", "follows", "likes")
    return "".join(f"The {draw(nouns)} {draw(verbs)} the {draw(nouns)}.\n" for _ in range(count))


def write_text(folder, count=150):
    path = folder / "book.txt"
    path.write_text(sentences(count))
    return path


def write_pairs(folder, count=120):
    path = folder / "dates.tsv"
    path.write_text(date_pairs(count, 0)[0])
    return path


def config(run):
    return json.loads((run / "config.json").read_text())


def weights(run, name="checkpoint"):
    return load_file(run / f"{name}.safetensors")


def same_files(one, other, names=("checkpoint", "model")):
    """Whether two runs hold the very same tensors."""
    for name in names:
        left, right = weights(one, name), weights(other, name)
        if left.keys() != right.keys() or not all(left[key].equal(right[key]) for key in left):
            return False
    return True


def spawn(*arguments, prefix=("-m", "tfm.cli"), **options):
    command = [sys.executable, *prefix, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes | options)


def wait_for(path, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not path.exists():
        assert process.poll() is None or path.exists(), process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)
