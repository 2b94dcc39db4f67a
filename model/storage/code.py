"""A run's record of other code that it was trained with: `--with`, or edits to the model's files.

The run keeps that code as text in code/, and a few of the numbers that it computed. Opening the run
computes those numbers again with the code that is in use now. The copy itself is never run.
"""

import ast
import dataclasses
import hashlib
import json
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
    *("masks.py", "norms.py", "positions.py", "transformer.py"),
)
# These change how weights are learned, and not what a network computes from them.
LEARNING = {"cross_entropy": "loss.py", "adamw_step": "adamw.py"}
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
    learning: str  # a checksum of the loss and the optimizer's step, if they differ from tfm's
    is_replaceable: bool  # whether `--with RUN/code` brings all of it back
    outputs: list[float | None] = dataclasses.field(default_factory=list)  # None stands for NaN

    def describe(self) -> str:
        parts = []
        if self.functions:
            parts.append(f"its own {', '.join(self.functions)}")
        if self.edited:
            parts.append(f"edits to {', '.join(f'model/{name}' for name in self.edited)}")
        return " and ".join(parts)


def read_code(folder: Path) -> OtherCode | None:
    """None for a run that was trained with a release's own code. It needs no torch."""
    if not (folder / RECORD).is_file():
        return None
    stored = read_json(path := layout.member(folder, RECORD))
    layout.check_version(stored.pop("version", None), path)
    kinds = {"functions": str, "edited": str, "files": str, "outputs": float | None}
    try:
        code = OtherCode(**stored)
        if all(isinstance(x, kind) for name, kind in kinds.items() for x in stored[name]):  # type: ignore[arg-type]
            return code
    except (TypeError, KeyError):
        pass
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
    from tfm.model.storage.code_probe import probe

    code = dataclasses.replace(code, outputs=probe(config))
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
    now = _in_use()[0]
    if now.checksum == code.checksum:
        return
    from tfm.model.storage.code_probe import is_close, probe

    if is_close(probe(config), code.outputs) and not (training and now.learning != code.learning):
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
    return {name: now[name][1] == release[name][1] for name in now if now[name] != release[name]}


def checksums() -> dict[str, list[str]]:
    """For each file, of its code, and of its code outside the replaceable functions."""
    return {name: _checksums(_model_file(name)) for name in (*NETWORK_FILES, *LEARNING.values())}


def _in_use() -> tuple[OtherCode, dict[str, str]]:
    """The record of today's code, without its outputs, and the text of each file to keep."""
    functions = {name: f for name, f in replaced().items() if name not in _NOT_IN_TRAINING}
    edited, texts, learning = edited_files(), {}, []
    for name, function in functions.items():
        files = getattr(function, "files", {})  # see `Replacement` in exercises/using.py
        texts |= files
        if name in LEARNING and not getattr(function, "is_right", False):
            learning += files.values()
    for name in edited:
        texts[f"model_{name}" if name in texts else name] = _model_file(name)
        if name in LEARNING.values():
            learning.append(_model_file(name))
    checksum = _digest(
        [*sorted(functions), *sorted(_checksums(text)[0] for text in texts.values())]
    )
    learned_by = _digest(sorted(_checksums(text)[0] for text in learning)) if learning else ""
    code = OtherCode(
        list(functions), list(edited), list(texts), checksum, learned_by, all(edited.values())
    )
    return code, texts


def _model_file(name: str) -> str:
    return (MODEL_FOLDER / name).read_text(encoding="utf-8-sig")


def _checksums(text: str) -> list[str]:
    """Comments, docstrings, empty lines and line ends do not count."""
    lines = {
        n: re.sub(r"(^|\s)#.*", "", line).rstrip() for n, line in enumerate(text.split("\n"), 1)
    }
    replaceable: set[int] = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            lines |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), "")
        elif isinstance(node, ast.FunctionDef) and "replaceable" in map(
            ast.unparse, node.decorator_list
        ):
            replaceable |= set(range(node.lineno, (node.end_lineno or 0) + 1))
    outside = [line for number, line in lines.items() if number not in replaceable]
    return [_digest(list(lines.values())), _digest(outside)]


def _digest(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(filter(None, lines)).encode()).hexdigest()[:16]


if __name__ == "__main__":  # after a change to the model's files that is to be released
    write_file(CHECKSUMS, json.dumps(checksums(), indent=2) + "\n")
