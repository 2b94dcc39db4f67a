"""Training speed on a CUDA device, beside the same model in float32. It needs no data."""

import sysconfig
import tempfile
from pathlib import Path

import torch

from tests.benchmarks.measuring import row, table, tfm_json
from tfm.model.storage import layout

WAYS = [
    ("--precision", "float32"),
    (),
    ("--precision", "fp16"),
    ("--compile",),
    ("--checkpoint-activations",),
]


def main():
    if not torch.cuda.is_available():
        print("\nSkipped the GPU benchmark: there is no CUDA device.")
        return
    texts = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    table(f"gpt2-small on {torch.cuda.get_device_name()}", "Tokens a second", "Bits per byte")
    for flags in WAYS:
        with tempfile.TemporaryDirectory() as run:
            sizes = ("--preset", "gpt2-small", "--steps", 120, "--eval-every", 120)
            _, end = tfm_json("train", *texts, "-o", run, "--device", "cuda", *sizes, *flags)
            rows = [entry for entry in layout.read_metrics(Path(run)) if "train_loss" in entry]
        first, last = rows[0], rows[-1]  # the first row holds the warming up and any compiling
        speed = (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])
        row(" ".join(flags) or "default", f"{speed:,.0f}", f"{end['bits_per_byte']:.3f}")


if __name__ == "__main__":
    main()
