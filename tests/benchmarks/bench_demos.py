"""The demos on seeds that they were not tuned on: the whole process's time, and the effect."""

import argparse
import tempfile
from pathlib import Path

from tests.benchmarks.measuring import row, table, timed
from tfm.model import api
from tfm.model.storage.layout import read_metrics


def induction(run):
    """The head that ends with the best score: its first score, its last, and its onset."""
    data = api.explain_attention(api.load(run, "cpu"), view="history").data
    head, curve = max(data["history"]["induction"].items(), key=lambda item: item[1][-1])
    onsets = (o["by_step"] for o in data["onsets"] if (o["role"], o["head"]) == ("induction", head))
    return f"{curve[0]:.2f}", f"{curve[-1]:.2f}", next(onsets, "never")


def grokking(run):
    rows = [row for row in read_metrics(run) if "valid_accuracy" in row]
    memorised = next((row for row in rows if row["train_accuracy"] > 0.99), None)
    return (
        f"step {memorised['step']}, {memorised['valid_accuracy']:.1%}" if memorised else "never",
        next((row["step"] for row in rows if row["valid_accuracy"] >= 0.98), "never"),
        f"{rows[-1]['valid_accuracy']:.1%}",
    )


DEMOS = {
    "induction": (induction, ("First score", "Last score", "Clear by step")),
    "grokking": (
        grokking,
        ("Memorised, with validation at", "98% by step", "Validation at the end"),
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="Not used: the demos make their own.")
    parser.add_argument("--tasks", nargs="+", choices=DEMOS, default=DEMOS)
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--keep", metavar="FOLDER", help="Leave the runs in this folder.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(options.keep or temporary)
        for task in options.tasks:
            measure, columns = DEMOS[task]
            table(f"Seed of {task}", "Whole process", *columns)
            for seed in options.seeds or range(5):
                run = folder / f"{task}-{seed}"
                seconds, _ = timed(
                    "-m", "tfm.cli", "demo", "--task", task, "-o", run, "--seed", seed
                )
                row(seed, f"{seconds:.0f} s", *measure(run))


if __name__ == "__main__":
    main()
