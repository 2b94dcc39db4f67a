"""A run's record of other code that it was trained with: `--with`, or edits to the model's files.

The run keeps that code as text in code/, and a few of the numbers that it computed. Opening the run
computes those numbers again with the code that is in use now. The copy itself is never run.
"""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from tfm.model.config import ModelConfig
from tfm.model.storage import layout
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import delete, read_json, write_file
from tfm.tokenizer.common.replaceable import replaced
from tfm.tokenizer.common.shell import quote

CODE = "code"
RECORD = f"{CODE}/record.json"
VERSION = 1

MODEL_FOLDER = Path(__file__).parent.parent
CHECKSUMS = Path(__file__).with_name("code_checksums.json")  # of this release's own files
NETWORK_FILES = (
    *("attention.py", "attention_steps.py", "dropout.py", "embeddings.py", "layers.py"),
    *("masks.py", "norms.py", "positions.py", "switches.py", "transformer.py"),
)
# These change how weights are learned, and not what a network computes from them.
LEARNING_FILES = ("loss.py", "adamw.py")
_NOT_IN_TRAINING = (
    *("count_pairs", "merge_pair", "extend_cache"),
    *("apply_temperature", "keep_top_k", "keep_top_p"),
)


@dataclass(frozen=True)
class OtherCode:
    functions: list[str]  # those that --with replaced
    edited: list[str]  # the model's files that were not the release's
    files: list[str]  # the copies in code/
    checksum: str  # equal for two runs that were trained with the same code
    is_replaceable: bool  # whether `--with RUN/code` brings all of it back
    # What it computed, in the network and in the loss and the optimizer. None stands for NaN.
    network: list[float | None] = dataclasses.field(default_factory=list)
    learning: list[float | None] = dataclasses.field(default_factory=list)

    def describe(self) -> str:
        parts = []
        if self.functions:
            parts.append(f"its own {', '.join(self.functions)}")
        if self.edited:
            parts.append(f"edits to {', '.join(f'model/{name}' for name in self.edited)}")
        return " and ".join(parts)


def read_code(folder: Path) -> OtherCode | None:
    """None for a run that was trained with a release's own code. It needs no torch."""
    if not os.path.isfile(folder / RECORD):  # noqa: PTH113  (Path's raises if a name is too long)
        return None
    stored = read_json(path := layout.member(folder, RECORD))
    layout.check_version(stored.pop("version", None), path)
    with contextlib.suppress(TypeError):
        code = OtherCode(**stored)
        names = [*code.functions, *code.edited, *code.files, code.checksum]
        numbers = [number for number in (*code.network, *code.learning) if number is not None]
        if all(type(name) is str for name in names) and {*map(type, numbers)} <= {float}:
            return code
    raise TfmError(f"{path} is damaged. Restore it from a copy.")


def own_files(folder: Path) -> list[str]:
    """The files in code/ that tfm wrote, which --force may replace."""
    try:
        code = read_code(folder)
    except TfmError:
        return [RECORD]
    return [RECORD, *(f"{CODE}/{Path(name).name}" for name in code.files)] if code else []


def record_code(folder: Path, config: ModelConfig) -> None:
    """Keep the code that is in use now, unless it is the release's own."""
    code, texts = _in_use()
    if not texts:
        return
    from tfm.model.storage.code_probe import probe_learning, probe_network

    code = dataclasses.replace(code, network=probe_network(config), learning=probe_learning())
    earlier = own_files(folder)
    for name, text in texts.items():
        write_file(layout.member(folder, f"{CODE}/{name}"), text)
    stored = {"version": VERSION} | dataclasses.asdict(code)
    write_file(layout.member(folder, RECORD), json.dumps(stored, indent=2) + "\n")
    for name in set(earlier) - set(own_files(folder)):
        delete(layout.member(folder, name))


def require_same_code(folder: Path, config: ModelConfig, training: bool = False) -> None:
    """Refuse a run whose code computes something else than the code that is in use now.

    For `training`, the loss and the optimizer's step count too.
    """
    if (code := read_code(folder)) is None:
        return
    if _in_use()[0].checksum == code.checksum:
        return
    from tfm.model.storage.code_probe import is_close, probe_learning, probe_network

    learns_alike = not training or is_close(probe_learning(), code.learning)
    if learns_alike and is_close(probe_network(config), code.network):
        return
    copy = folder / CODE
    remedy = f"Read the copy of that code, and if you trust it, add: --with {quote(str(copy))}"
    if not code.is_replaceable:
        remedy = f"Read the copies in {copy} and, if you trust them, put them in {MODEL_FOLDER}."
        if code.functions:
            remedy += f" Then add: --with {quote(str(copy))}"
    raise TfmError(
        f"{folder} was trained with {code.describe()}, and the code in use now computes "
        f"something else. {remedy}"
    )


def require_exportable(folder: Path) -> None:
    """Other programs run the usual Transformer, whatever tfm's files have been changed to."""
    code = read_code(folder)
    if code and set(edited_files()) & set(NETWORK_FILES):
        raise TfmError(
            f"{folder} was trained with {code.describe()}, which an export cannot hold. "
            "Undo the edits to the model's files. If the run still opens then, it can be exported."
        )


def edited_files() -> dict[str, bool]:
    """The model's files that differ from the release's. True if only in replaceable functions."""
    release, now = read_json(CHECKSUMS), checksums()
    changed = [name for name in now if now[name] != release[name]]
    return {name: now[name]["outside"] == release[name]["outside"] for name in changed}


def checksums() -> dict[str, dict[str, str]]:
    return {name: _checksums(_model_file(name)) for name in (*NETWORK_FILES, *LEARNING_FILES)}


def _in_use() -> tuple[OtherCode, dict[str, str]]:
    """The record of today's code, without its results, and the text of each file to keep."""
    functions = {name: f for name, f in replaced().items() if name not in _NOT_IN_TRAINING}
    edited, texts = edited_files(), dict[str, str]()
    for function in functions.values():
        texts |= getattr(function, "files", {})  # see `Replacement` in exercises/using.py
    for name in edited:
        texts[f"model_{name}" if name in texts else name] = _model_file(name)
    checksum = _digest(sorted([*functions, *(_checksums(text)["all"] for text in texts.values())]))
    code = OtherCode(list(functions), list(edited), list(texts), checksum, all(edited.values()))
    return code, texts


def _model_file(name: str) -> str:
    return (MODEL_FOLDER / name).read_text(encoding="utf-8-sig")


@functools.lru_cache(maxsize=64)  # an experiment asks again for each of its runs
def _checksums(text: str) -> dict[str, str]:
    """Of all the code, and of the code outside the replaceable functions.

    Comments, docstrings, empty lines and line ends do not count.
    """
    numbered = enumerate(text.split("\n"), 1)
    lines = {number: re.sub(r"(^|\s)#.*", "", line).rstrip() for number, line in numbered}
    replaceable: set[int] = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            lines |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), "")
        elif isinstance(node, ast.FunctionDef) and ast.unparse(node).startswith("@replaceable"):
            replaceable |= set(range(node.lineno, (node.end_lineno or 0) + 1))
    outside = [line for number, line in lines.items() if number not in replaceable]
    return {"all": _digest(list(lines.values())), "outside": _digest(outside)}


def _digest(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(filter(None, lines)).encode()).hexdigest()[:16]


if __name__ == "__main__":  # after a change to the model's files that is to be released
    write_file(CHECKSUMS, json.dumps(checksums(), indent=2) + "\n")
