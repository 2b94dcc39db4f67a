"""Two cores beside one, and the defaults beside a busy program. It needs Linux and two cores."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.benchmarks.measuring import arguments, row, table, tfm_json
from tests.support.pretrained import SMOL
from tfm.model.storage import layout

ONE_THREAD = ("--threads", 1)


@contextlib.contextmanager
def busy_program():
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def default_model(text):
    """The flags for the model and the batch that tfm chooses for two minutes on both cores."""
    with tempfile.TemporaryDirectory() as run:
        tfm_json("train", text, "-o", run, "--stop-after", 1)
        config = layout.read_config(Path(run))
    sizes = {name: getattr(config.model, name) for name in ("width", "layers", "vocab_size")}
    sizes["batch_tokens"] = config.training["recipe"]["batch_tokens"]
    print(f"The default model for 120 s: {json.dumps(sizes)}")
    return [f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()]


def training(text, *flags):
    with tempfile.TemporaryDirectory() as run:
        tfm_json("train", text, "-o", run, "--time", "25s", *flags)
        metrics = layout.read_metrics(Path(run))
    return [record["tokens_per_second"] for record in metrics if "train_loss" in record][-1]


def side_by_side(text, *flags):
    """Two separate trainings on a thread each share nothing, so no design could be faster."""
    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(lambda _: training(text, *flags, *ONE_THREAD), range(2)))


def scaling(text, model, turns):
    table("Training, times one thread's speed", "Two threads", "Two separate trainings")
    for flags in ([], ["--precision=float32"]):
        ratios = []
        for _ in range(turns):
            one = training(text, *model, *flags, *ONE_THREAD)
            ratios.append([job(text, *model, *flags) / one for job in (training, side_by_side)])
        medians = map(statistics.median, zip(*ratios, strict=True))
        row(" ".join(flags) or "Default", *(f"{median:.2f}" for median in medians))


def generation(*flags):
    command = ("generate", SMOL, "Once upon a time", "--temperature", 0, "--max-tokens", 128)
    return tfm_json(*command, *flags)[1]["tokens_per_second"]


def main():
    parser = arguments(__doc__)
    parser.add_argument("--turns", type=int, default=3)
    asked = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    text = asked.data / "shakespeare" / "train.txt"
    model = default_model(text)
    scaling(text, model, asked.turns)
    jobs = {
        "Training": lambda *flags: training(text, *model, *flags),
        "SmolLM2-135M": generation,
        "SmolLM2-135M, int8": lambda *flags: generation("--quantize", "int8", *flags),
    }
    table("Tokens a second", "Machine", "Default", "--threads 1", "Ratio")
    for name, job in jobs.items():
        for machine, beside in (("Quiet", contextlib.nullcontext), ("Busy", busy_program)):
            with beside():
                turns = [(job(), job(*ONE_THREAD)) for _ in range(asked.turns)]
            medians = (f"{statistics.median(speeds):,.0f}" for speeds in zip(*turns, strict=True))
            row(name, machine, *medians, f"{statistics.median(a / b for a, b in turns):.2f}")


if __name__ == "__main__":
    main()
