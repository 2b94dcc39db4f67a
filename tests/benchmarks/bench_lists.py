"""A minute on makemore's names: nats a character on 1,000 held-out lines, end token included."""

import argparse
import random
import tempfile
from pathlib import Path

from tests.benchmarks.measuring import row, table, tfm_json

HELD_OUT = 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder with names.txt.")
    parser.add_argument("--time", default="60s")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="One for each split.")
    asked = parser.parse_args()
    table("Split", "Seconds", "Steps", "Passes", "Validation", "Held-out lines")
    for seed in asked.seeds:
        # As in makemore, a name that is listed twice may land on both sides.
        names = (asked.data / "names.txt").read_text().split()
        random.Random(seed).shuffle(names)
        with tempfile.TemporaryDirectory() as scratch:
            train, test, run = (Path(scratch) / name for name in ("train.txt", "test.txt", "run"))
            train.write_text("\n".join(names[HELD_OUT:]))
            test.write_text("\n".join(names[:HELD_OUT]))
            took, end = tfm_json("train", train, "-o", run, "--time", asked.time)
            scores = tfm_json("evaluate", run, test)[1]
        assert scores["tokens"] == sum(len(name) + 1 for name in names[:HELD_OUT])
        losses = (f"{loss:.3f}" for loss in (end["loss"], scores["loss"]))
        row(seed, f"{took:.0f}", end["step"], f"{end['epochs']:.0f}", *losses)


if __name__ == "__main__":
    main()
