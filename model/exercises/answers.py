"""Finding a learner's functions in a file or a folder. Nothing here runs them."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

from tfm.model.exercises.syllabus import NAMES
from tfm.tokenizer.common.errors import TfmError, did_you_mean
from tfm.tokenizer.readers.small_files import read_text

# A pattern finds the functions even in a file that has a syntax error.
_DEFINITION = re.compile(r"^(?:[ \t]*def[ \t]+(\w+)|(\w+)[ \t]*=)", re.MULTILINE)


@dataclass(frozen=True)
class Answer:
    name: str
    file: Path
    text: str  # the whole file
    is_begun: bool  # False while the function's body is only the starter's


def python_files(path: Path) -> list[Path]:
    """A folder's own files. If it has none, those one folder down, as an unpacked zip has them."""
    if not path.is_dir():
        return [path]
    for pattern in ("*.py", "*/*.py"):
        found = [file for file in sorted(path.glob(pattern)) if file.is_file()]
        if shown := [file for file in found if not file.name.startswith(".")]:
            return shown
    return []


def read_code(file: Path) -> str:
    return read_text(file) if file.stat().st_size else ""


def find_answers(path: Path) -> dict[str, Answer]:
    """The exercises that `path` answers, in the course's order.

    If several files define a function, the file that is named after it counts.
    """
    if not path.exists():
        raise TfmError(f"{path} does not exist. Give a Python file, or a folder of them.")
    if not path.is_dir() and path.suffix.lower() != ".py":
        raise TfmError(f"{path} is not a Python file. Give a .py file, or a folder of them.")
    found: dict[str, Answer] = {}
    for file in python_files(path):
        text, own = read_code(file), file.stem.lstrip("0123456789_")
        names = _defined(text)
        if own in NAMES and own != file.stem:  # a starter counts even if its function is renamed
            names.setdefault(own, True)
        for name in names.keys() & NAMES:
            if name not in found or name == own:
                found[name] = Answer(name, file, text, names[name])
    return {name: found[name] for name in NAMES if name in found}


def no_answers(path: Path) -> TfmError:
    defined = [name for file in python_files(path) for name in _defined(read_code(file))]
    advice = did_you_mean(defined[0] if defined else "", NAMES)
    return TfmError(f"{path} defines no function that has an exercise's name. {advice}")


def _defined(text: str) -> dict[str, bool]:
    """The names that a file defines, and for each whether someone has begun to write it."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {function or variable: True for function, variable in _DEFINITION.findall(text)}
    names = {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            names[node.name] = not all(map(_is_placeholder, node.body))
        elif isinstance(node, ast.Assign):
            names |= {target.id: True for target in node.targets if isinstance(target, ast.Name)}
    return names


def _is_placeholder(node: ast.stmt) -> bool:
    """A docstring, `...`, `pass` or `raise NotImplementedError`."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Pass) or ast.unparse(node).startswith("raise NotImplementedError")
