"""Public models for tests. A test that needs one which cannot be had is skipped, visibly."""

import functools
import subprocess
import sys

import pytest

from tfm.model.storage.loading import load_model
from tfm.model.storage.locate import locate
from tfm.tokenizer.common.errors import TfmError

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M"
SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"


def pretrained_folder(name, *, weights=True):
    """The model's folder in the standard cache. Call this before giving `name` to a command."""
    found = _locate(name, weights)
    if isinstance(found, str):
        pytest.skip(f"{name} cannot be had: {found}")
    return found


@functools.cache
def pretrained_model(name):
    """Loaded once for all tests, so do not change it; `copy.deepcopy` its network first."""
    pretrained_folder(name)
    return load_model(name, "cpu")


@functools.lru_cache(maxsize=1)
def reference_model(name):
    """The same model in transformers, in float32 and able to return its attention weights."""
    return load_reference(pretrained_folder(name))


def load_reference(folder):
    """The class that config.json names."""
    import torch

    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


_MEASURE = """
import sys, torch

def peak():
    [line] = [line for line in open("/proc/self/status") if line.startswith("VmHWM")]
    return 1024 * int(line.split()[1])

before = peak()
from tfm.model.storage.loading import load_model
model = load_model(sys.argv[1], "cpu")
for weight in model.network.parameters():
    weight.sum()  # a weight that was only mapped would come in now
print((peak() - before) / sum(weight.nbytes for weight in model.network.parameters()))
"""


def loading_peak(name):
    """The memory that loading adds to a fresh process, as a multiple of the float32 weights."""
    if sys.platform != "linux":
        pytest.skip("reads the peak from /proc")
    command = [sys.executable, "-c", _MEASURE, pretrained_folder(name)]
    ratio = float(subprocess.run(command, capture_output=True, check=True).stdout)
    print(f"{name}: {ratio:.2f} times the weights")
    return ratio


@functools.cache
def _locate(name, weights):
    """The folder, or why the hub did not give it. A model that tfm refuses is a failure."""
    try:
        return locate(name, weights=weights)
    except TfmError as error:
        if error.__cause__ is None or isinstance(error.__cause__, TfmError):
            raise
        return str(error)
