"""The real llama.cpp, found on PATH. A test that needs it is skipped, visibly, without it."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

# Keys and values in float32 too, so that an f32 file is computed in float32 throughout.
_EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-c", "256", "--no-warmup")


def program(name):
    path = shutil.which(name)
    if path is None:
        pytest.skip(f"llama.cpp is not installed: no {name} on PATH")
    return path


def tokenize(gguf_file, text):
    """The ids of `text`, with BOS if the file asks for it. Special tokens stay text."""
    flags = ("--stdin", "--ids", "--no-escape", "--no-parse-special", "--log-disable")
    return json.loads(_run("llama-tokenize", "-m", gguf_file, *flags, stdin=text))


def greedy(gguf_file, prompt, tokens):
    """The text that greedy decoding adds to `prompt`."""
    flags = ("-no-cnv", "--no-escape", "--no-display-prompt", "--temp", "0", *_EXACT)
    # It prints from a thread that it does not wait for, so a busy machine can lose the end.
    for _ in range(10):
        out = _run("llama-completion", "-m", gguf_file, "-p", prompt, "-n", tokens, *flags)
        if out.endswith("\n\n"):  # the program's own last words
            return out.removesuffix("\n\n")
    pytest.fail(f"llama-completion never finished printing: {out!r}")


def last_logits(gguf_file, prompt):
    """The scores of the token after `prompt`."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--no-escape", "--save-logits", "--logits-output-dir", folder, *_EXACT)
        _run("llama-debug", "-m", gguf_file, "-p", prompt, *flags)
        [saved] = [path for path in Path(folder).glob("*.bin") if "tokens" not in path.name]
        return np.fromfile(saved, dtype=np.float32)


def _run(name, *arguments, stdin=""):
    done = subprocess.run(
        [program(name), *map(str, arguments)],
        input=stdin.encode(),
        capture_output=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")
