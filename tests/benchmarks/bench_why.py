"""The "why" demos: a whole process's time, and whether each claim holds on fresh seeds."""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

from tests.benchmarks.measuring import row, table, timed
from tfm.cli import app

TASKS = ["why-scale", "why-heads", "why-positions", "why-mask", "why-residual", "why-norm"]
TASKS += ["why-attention"]
# They were tuned on seeds 0 to 9. A demo uses its seed and the next few, so these share none.
FRESH_SEEDS = range(10, 110, 10)
HEADS_SEEDS = range(110, 210, 10)  # the others showed that why-heads needs five runs of each kind


def demo(task, seed, folder):
    """In this process, which spares the import of torch."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        app.main(["demo", "--task", task, "-o", str(folder), "--seed", str(seed), "--json"])
    return json.loads(out.getvalue())


def claims(tasks, chosen_seeds, folder):
    table("Demo", "The claim held", "Bits per byte with", "Without", "Largest p", "Failed seeds")
    for task in tasks:
        seeds = chosen_seeds or (HEADS_SEEDS if task == "why-heads" else FRESH_SEEDS)
        found = {seed: demo(task, seed, folder / f"{task}-{seed}") for seed in seeds}
        failed = [seed for seed, one in found.items() if not one["holds"]]
        pairs = [one["conditions"] for one in found.values()]
        ranges = [_range([c["mean"] for c in side]) for side in zip(*pairs, strict=True)]
        p_values = [without["p_value"] for _, without in pairs if without["p_value"] is not None]
        largest = f"{max(p_values):.2g}" if p_values else ""
        row(task, f"{len(seeds) - len(failed)} of {len(seeds)}", *ranges, largest, failed or "")


def _range(means):
    finite = [mean for mean in means if mean is not None]
    words = [f"{min(finite):.2f} to {max(finite):.2f}"] if finite else []
    if None in means:
        words.append(f"{means.count(None)} diverged")
    return ", ".join(words)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="Not used: the demos make their own.")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--only", choices=["claims", "times"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if options.only != "claims":
            table("Demo", "Whole process")
            for task in options.tasks:
                seconds, _ = timed("-m", "tfm.cli", "demo", "--task", task, "-o", folder / task)
                row(task, f"{seconds:.0f} s")
        if options.only != "times":
            claims(options.tasks, options.seeds, folder)


if __name__ == "__main__":
    main()
