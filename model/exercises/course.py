"""A learner's folder: its starter files, and the hints that have been given."""

import contextlib
import json
from pathlib import Path

from tfm.model.exercises.answers import find_answers
from tfm.model.exercises.syllabus import NAMES, file_name
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import read_json, write_file

README = "README.txt"
HINTS = ".hints.json"
_TITLE = "Write a Transformer, one function at a time."
_README_TEXT = f"""{_TITLE}

Each file is one exercise. Its docstring has the idea, the formula, the shapes and an example.
Write the function in place of the `raise` line. Then, in this folder:

    tfm learn .                        check your work, and see what is next
    tfm learn . --watch                check it each time you save
    tfm learn . --hint softmax         get the next hint
    tfm learn . --solution softmax     see the function that tfm itself runs

Any right answer passes. If you print() inside a function that fails, the check shows the output.
To begin an exercise again, delete its file.

Whatever you have written can already run a real model. (This downloads GPT-2, 0.5 GB.)

    tfm generate gpt2 "The meaning of life is" --with .

When all the exercises pass, tfm trains a model that is made of your functions.
"""


def is_course(folder: Path) -> bool:
    return (folder / README).is_file() and (folder / README).read_bytes().startswith(
        _TITLE.encode()
    )


def write_starters(folder: Path) -> list[Path]:
    """Make a course in a new or empty folder, or add the files that a course lacks."""
    if folder.exists():
        is_new = folder.is_dir() and all(path.name.startswith(".") for path in folder.iterdir())
    else:
        is_new = folder.suffix.lower() != ".py"
    if is_new:
        write_file(folder / README, _README_TEXT)
    elif not is_course(folder):
        return []
    answers = find_answers(folder)
    missing = [name for name in NAMES if name not in answers]
    if not missing:
        return []
    from tfm.model.exercises.chapters import EXERCISES
    from tfm.model.exercises.texts import starter

    written = []
    for name in missing:
        path = folder / file_name(name)
        with contextlib.suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
            file.write(starter(EXERCISES[name]))
            written.append(path)
    return written


def next_hints(name: str, folder: Path) -> tuple[tuple[str, ...], int]:
    """An exercise's hints so far and one more, and how many it has.

    Only a course's folder remembers what it was given. Elsewhere all the hints come at once.
    """
    from tfm.model.exercises.chapters import EXERCISES

    hints = EXERCISES[name].hints
    if not is_course(folder):
        return hints, len(hints)
    given = {}
    with contextlib.suppress(TfmError):  # no hint yet, or a damaged file: begin with the first
        given = read_json(folder / HINTS)
    count = given[name] + 1 if isinstance(given.get(name), int) else 1
    write_file(folder / HINTS, json.dumps(given | {"version": 1, name: count}) + "\n")
    return hints[: max(count, 1)], len(hints)
