"""Draw every picture in docs/images/ again, by running the command that it shows.

    python docs/pictures.py [NAME...]

It downloads GPT-2, BERT and T5 if need be.
"""

import argparse
import csv
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from rich.text import Text

from tfm.cli.demos.data import python_documentation
from tfm.cli.output.svg import to_svg
from tfm.cli.views import paste
from tfm.cli.views.screen import BLANK, Lines
from tfm.cli.views.theme import MUTED
from tfm.model.exercises.chapters import EXERCISES
from tfm.model.exercises.syllabus import NAMES, file_name
from tfm.model.exercises.texts import solution

IMAGES = Path(__file__).parent / "images"
GPT2 = "tfm explain-attention gpt2"
BERT = "tfm explain-attention bert-base-uncased"
T5 = "tfm explain-attention google-t5/t5-small"
FRENCH = '"translate English to French: The black cat drinks cold milk."'
CAT = f'{GPT2} "The cat sat on the mat" --view steps'
REPEAT = '"red fox, blue owl, green elk. red fox, blue owl, green"'
INDUCTION, GROKKING = "tfm demo --task induction -o copier", "tfm demo --task grokking -o sums"
GRASS = '"The grass was tall and it needed cutting, but the mower was old and it would not start."'
GAVE = '"When John and Mary went to the shops, {} gave the bag to"'
RESTAURANT = '"I went to the new restaurant, and" --steer "I love" --away "I hate"'
PREDICT = "tfm explain-prediction gpt2"
WHY = f"{PREDICT} {GAVE.format('John')}"


@dataclass(frozen=True)
class Picture:
    command: str
    start: str = ""  # how the first line to keep begins
    stop: str | None = "Next"  # how the first line to leave out begins
    columns: int = 80


PICTURES = {
    "learn": Picture("tfm learn course"),
    "overview": Picture(f"{BERT} {GRASS}", stop=None, columns=94),
    "tokens": Picture('tfm tokenize --tokenizer gpt2 --text "The lawnmower needed sharpening."'),
    "embeddings": Picture(
        f'{BERT} "He sat on the river bank and then robbed a bank." --view embeddings', "How alike"
    ),
    "simple": Picture(f'{GPT2} "The cat sat on the mat" --simple', "2. ", "4. "),
    "qkv": Picture(CAT, "3. ", "4. "),
    "scaling": Picture(CAT, "4. ", "6. "),
    "mask": Picture(CAT, "6. ", "7. "),
    "softmax": Picture(CAT, "7. "),
    "map": Picture(f"{GPT2} {REPEAT} --head 4.11 --head 5.5", "Head", columns=104),
    "grid": Picture(f"{GPT2} {REPEAT} --layer 5", "All the heads", columns=78),
    "heads": Picture(f"{GPT2} --view heads", "Heads of known", "Scores on this"),
    "ablation": Picture(f"{GPT2} {REPEAT} --ablate 5.1,5.5,6.9,7.2,7.10", "With"),
    "positions": Picture(f"{GPT2} --view positions", "Position vectors"),
    "cross": Picture(f"{T5} {FRENCH} --words", columns=92),
    "biases": Picture(f"{T5} --view positions", "The encoder's", "Position vectors"),
    "history": Picture(INDUCTION, "Loss  in bits", "Each line is a head"),
    "filmstrip": Picture(INDUCTION, "step 0", stop=None),
    "grokking": Picture(GROKKING, "How many sums", "Each plot"),
    "diagram": Picture("tfm info gpt2 --diagram"),
    "text": Picture(f"{BERT} {GRASS} --token it", "Head"),
    "prediction": Picture(WHY),
    "sampling": Picture(f"{WHY} --view next", "Sampling", "In the text"),
    "lens": Picture(f"{WHY} --view lens", '"Mary"', "Each layer"),
    "attribution": Picture(f"{WHY} --view attribution --versus John", "Head", "Head 9.9 looks"),
    "patching": Picture(f"{WHY} --compare {GAVE.format('Mary')}", "Patching"),
    "circuit": Picture(f"{PREDICT} --input docs/indirect-object.csv", stop="Without"),
    "words": Picture(f'{PREDICT} "The Eiffel Tower is in the city of" --view words', "The word"),
    "tracing": Picture(f"{PREDICT} --input docs/facts.csv --view tracing", "Noise", stop=None),
    "steering": Picture(f"tfm generate gpt2 {RESTAURANT} --seed 1 --max-tokens 30", stop=None),
    "confusion": Picture("tfm evaluate topics test.csv", "Confusion", stop=None, columns=88),
    "neuron": Picture(f"{PREDICT} --neuron 10.2467 --input python.txt", "Neuron", stop=None),
}
WHY_STARTS = {
    "scale": "One token takes",
    "heads": "Where each head",
    "positions": "Without positions, every",
    "mask": "The loss when",
    "residual": "The first layer's",
    "norm": "Outputs grow",
    "attention": "From 32",
}
PICTURES |= {
    f"why-{name}": Picture(f"tfm demo --task why-{name} -o {name}", start, "Scores are")
    for name, start in WHY_STARTS.items()
}


def run(command: str, folder: Path, columns: int = 80, code: int = 0) -> str:
    """What the command prints on a tall terminal with full colour. It must exit with `code`."""
    terminal = {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm-256color"}
    terminal |= {"COLUMNS": str(columns), "LINES": "60", "PYTHONIOENCODING": "utf-8"}
    inherited = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "COLORFGBG")}
    done = subprocess.run(
        [sys.executable, "-m", "tfm.cli", *shlex.split(command)[1:]],
        cwd=folder,
        env=inherited | terminal,
        encoding="utf-8",
        stdout=subprocess.PIPE,
    )
    if done.returncode != code:
        sys.exit(f"{command} exited with {done.returncode}")
    return done.stdout


def learn(folder: Path) -> Lines:
    """A learner forgets to divide by √d, is told so, and then runs GPT-2 on the mended code."""

    def answer(name: str, old: str = "", new: str = "") -> None:
        text = solution(EXERCISES[name]).replace(old, new)
        (folder / "course" / file_name(name)).write_text(text, encoding="utf-8")

    def shown(command: str, code: int) -> Lines:
        lines = excerpt(Picture(command, stop="For a hint"), run(command, folder, code=code))
        return [Text.assemble(("$ ", MUTED), (command, "bold")), BLANK, *lines]

    run("tfm learn course", folder)
    for name in NAMES[: NAMES.index("attention")]:
        answer(name)
    answer("attention", " / math.sqrt(q.size(-1))", "")
    told = shown("tfm learn course", code=1)
    answer("attention")
    flags = "--with course --temperature 0 --max-tokens 10"
    written = shown(f'tfm generate gpt2 "The meaning of life is" {flags}', code=0)
    return [*told, BLANK, Text("# Mend it, and your own functions run GPT-2:", MUTED), *written]


def train_on_topics(folder: Path) -> None:
    """A classifier that tells which chapter of Python's manual a sentence is from."""
    rows = [
        (sentence, topic)
        for topic in ("compound", "debugger", "formatstrings", "string-methods", "types")
        for sentence in dict.fromkeys(" ".join(topics[topic].split()).split(". "))
        if 40 < len(sentence) < 200 and sentence[0].isupper() and "|" not in sentence
    ]
    for name, part in (("test", rows[::4]), ("train", set(rows) - set(rows[::4]))):
        with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *sorted(part)])
    run("tfm train train.csv -o topics --steps 300", folder)


def excerpt(picture: Picture, output: str) -> Lines:
    lines = [Text.from_ansi(line) for line in output.splitlines()]
    first = next(i for i, line in enumerate(lines) if line.plain.startswith(picture.start))
    kept = lines[first:]
    if stop := picture.stop:
        kept = list(itertools.takewhile(lambda line: not line.plain.startswith(stop), kept))
    return kept if kept[-1] else kept[:-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PICTURES))
    options = parser.parse_args()
    if unknown := set(options.names) - PICTURES.keys():
        parser.error(f"there is no picture named {', '.join(unknown)}")
    names, outputs = options.names or list(PICTURES), {}
    IMAGES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        shutil.copytree(IMAGES.parent, folder / "docs")
        (folder / "python.txt").write_text(python_documentation()[:40_000], encoding="utf-8")
        for name in names:
            picture = PICTURES[name]
            if name == "confusion":
                train_on_topics(folder)
            if name == "learn":
                lines = learn(folder)
            else:
                if picture.command not in outputs:
                    outputs[picture.command] = run(picture.command, folder, picture.columns)
                lines = excerpt(picture, outputs[picture.command])
            if name == "overview":  # the others stand under their command already
                typed = paste.wrapped(shlex.split(picture.command)[1:], picture.columns + 4)
                lines = [Text.assemble("$ ", typed[0]), *typed[1:], BLANK, *lines]
            path = IMAGES / f"{name}.svg"
            path.write_text(to_svg(lines, title=picture.command), encoding="utf-8")
            print(f"{path.name}: {path.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
