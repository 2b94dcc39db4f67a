"""`train --vary` on Shakespeare: against a shell loop, against its time budget, and two claims."""

import itertools
import tempfile
from pathlib import Path

from tests.benchmarks.measuring import arguments, row, table, tfm_json


def against_a_loop(text, folder, steps):
    small = ("--steps", steps, "--width", 64, "--layers", 2)
    table("Nine small runs", "Seconds", "Ratio")
    loop = 0
    for heads, seed in itertools.product((1, 2, 4), range(3)):
        own = ("-o", folder / f"{heads}-{seed}", "--heads", heads, "--seed", seed)
        loop += tfm_json("train", text, *small, *own)[0]
    row("A shell loop", f"{loop:.0f}", "1")
    seconds, _ = tfm_json("train", text, "-o", folder / "nine", *small, "--vary", "heads=1,2,4")
    row("`--vary heads=1,2,4`", f"{seconds:.0f}", f"{seconds / loop:.2f}")


def claims(text, folder, time):
    table("Condition", f"Seconds for --time {time}", "Steps", "Bits per byte", "Verdict")
    for vary in ("heads=4,1", "mixer=attention,lstm"):
        name = vary.partition("=")[0]
        seconds, found = tfm_json(
            "train", text, "-o", folder / name, "--time", time, "--vary", vary
        )
        for condition in found["conditions"]:
            score = f"{condition['mean']:.3f} ± {condition['spread']:.3f}"
            label = f"{name}={condition['settings'][name]}"
            row(label, f"{seconds:.0f}", found["held"]["steps"], score, condition["verdict"])


def main():
    parser = arguments(__doc__)
    parser.add_argument("--steps", type=int, default=100, help="Of each of the nine small runs.")
    parser.add_argument("--time", default="90s", help="Of each of the two experiments.")
    parser.add_argument("--only", choices=["loop", "claims"])
    options = parser.parse_args()
    text = options.data / "shakespeare" / "train.txt"
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "claims":
            against_a_loop(text, Path(folder), options.steps)
        if options.only != "loop":
            claims(text, Path(folder), options.time)


if __name__ == "__main__":
    main()
