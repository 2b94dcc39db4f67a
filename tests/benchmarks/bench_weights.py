"""Whether seeded runs of each kind end with release 2's weights, also if release 2 began them."""

import json
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

from tests.benchmarks.bench_release import RELEASE, unpack
from tests.benchmarks.measuring import arguments, row, table, timed

# All the commands of one version share a process, which spares importing torch for each.
_RUN_ALL = """
import json, sys
from tfm.cli.app import main
for command in json.loads(sys.argv[1]):
    try:
        main(command)
    except SystemExit as stop:
        assert not stop.code, command
"""


def write_kinds(data, folder):
    """Small parts of real data, and for each kind of run the flags that train on them."""

    def first_lines(name, count):
        with (data / name).open(encoding="utf-8") as file:
            return [next(file) for _ in range(count)]

    def written(name, lines):
        (folder / name).write_text("".join(lines), encoding="utf-8")
        return folder / name

    english, german = (first_lines(f"multi30k/train.{side}", 400) for side in ("en", "de"))
    book = written("book.txt", first_lines("shakespeare/train.txt", 1500))
    names = written("names.txt", first_lines("names.txt", 2000))
    chats = written(
        "chats.jsonl",
        (
            json.dumps({"question": question.strip(), "answer": answer.strip()}) + "\n"
            for question, answer in zip(english, german, strict=True)
        ),
    )
    base = ("--from", folder / "whole" / "text")
    return {
        "text": [book, "--context", 128, "--dropout", 0.1, "--average", 0.5],
        "lists": [names],
        "masked": [book, "--objective", "masked"],
        "pairs": ["--source", written("a.en", english), "--target", written("a.de", german)],
        "conversations": [chats],
        "text with LoRA": [book, *base, "--lora", 4],
        "conversations with LoRA": [chats, *base, "--lora", 4],
    }


def run_all(commands):
    timed("-c", _RUN_ALL, json.dumps([[str(word) for word in words] for words in commands]))


def difference(one, other):
    """The largest difference between two runs' weights."""
    left, right = (load_file(run / "model.safetensors") for run in (one, other))
    assert left.keys() == right.keys()
    return max(float(abs(left[name] - right[name]).max()) for name in left)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--threads", type=int, default=2)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        kinds = write_kinds(asked.data, folder)
        usual = ("--steps", asked.steps, "--threads", asked.threads, "--seed", 3, "--device", "cpu")

        def train(into, *more):
            return [["train", *kinds[k], *usual, *more, "-o", folder / into / k] for k in kinds]

        with unpack(RELEASE, folder)():
            run_all(train("whole") + train("paused", "--stop-after", asked.steps // 3))
        run_all(train("new") + [["train", "--resume", folder / "paused" / kind] for kind in kinds])

        table("Largest difference from release 2's weights", "A new run", "One that it paused")
        worst = 0.0
        for kind in kinds:
            whole = folder / "whole" / kind
            differences = [difference(whole, folder / own / kind) for own in ("new", "paused")]
            row(kind, *(f"{value:.2g}" for value in differences))
            worst = max(worst, *differences)
    sys.exit("The weights differ." if worst else 0)


if __name__ == "__main__":
    main()
