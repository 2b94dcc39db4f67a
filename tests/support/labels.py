"""Small tables of labelled texts, in which one word gives the label away."""

import csv
import random

WORDS = {
    "bad": ("awful", "dull", "clumsy"),
    "good": ("superb", "lovely", "moving"),
    "so-so": ("fair", "passable", "average"),
}
_FILLERS = "the film plot cast score was felt quite rather long short new old and but so"


def labelled_rows(count=120, seed=0):
    """Half of the rows are "good", a third "bad", and a sixth "so-so"."""
    draw, rows = random.Random(seed), []
    for number in range(count):
        label = ("good", "bad", "good", "bad", "good", "so-so")[number % 6]
        words = [*draw.sample(_FILLERS.split(), draw.randint(3, 6)), draw.choice(WORDS[label])]
        draw.shuffle(words)
        rows.append((" ".join(words), label))
    return rows


def write_table(path, rows, header=("text", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_table(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
