"""Draw every picture in docs/images/ again, by running the command that it shows.

    python docs/pictures.py [NAME...]

It downloads GPT-2, BERT and T5 if need be.
"""

import argparse
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rich.text import Text

from tfm.cli.output.svg import to_svg
from tfm.cli.views import paste
from tfm.cli.views.screen import BLANK, Lines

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
WHY = f"tfm explain-prediction gpt2 {GAVE.format('John')}"
PAIRS = "docs/indirect-object.csv"


@dataclass(frozen=True)
class Picture:
    command: str
    start: str = ""  # how the first line to keep begins
    stop: str | None = "Next"  # how the first line to leave out begins
    columns: int = 80


PICTURES = {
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
    "filmstrip": Picture(INDUCTION, "step 0", "All of head"),
    "grokking": Picture(GROKKING, "How many sums", "Each plot"),
    "diagram": Picture("tfm info gpt2 --diagram"),
    "text": Picture(f"{BERT} {GRASS} --token it", "Head"),
    "prediction": Picture(WHY),
    "sampling": Picture(f"{WHY} --view next", "Sampling", "In the text"),
    "lens": Picture(f"{WHY} --view lens", '"Mary"', "Each layer"),
    "attribution": Picture(f"{WHY} --view attribution --versus John", "Head", "Head 9.9 looks"),
    "patching": Picture(f"{WHY} --compare {GAVE.format('Mary')}", "Patching"),
    "circuit": Picture(f"tfm explain-prediction gpt2 --input {PAIRS}", stop="Without"),
}


def run(command: str, folder: Path, columns: int = 80) -> str:
    """What the command prints on a tall terminal with full colour."""
    terminal = {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm-256color"}
    terminal |= {"COLUMNS": str(columns), "LINES": "60", "PYTHONIOENCODING": "utf-8"}
    inherited = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "COLORFGBG")}
    return subprocess.check_output(
        [sys.executable, "-m", "tfm.cli", *shlex.split(command)[1:]],
        cwd=folder,
        env=inherited | terminal,
        encoding="utf-8",
    )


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
        (folder / PAIRS).parent.mkdir()
        shutil.copy(IMAGES.parents[1] / PAIRS, folder / PAIRS)
        for name in names:
            picture = PICTURES[name]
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
