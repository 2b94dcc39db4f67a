"""Snapshots: a run's weights at chosen steps of its training, which `RUN@STEP` opens. No torch.

Each is a plain model, or a LoRA run's adapter, in RUN/snapshots/STEP.safetensors. The folder is the
only list of them, so a kill leaves no index out of date, and deleting one by hand does no harm.
"""

import json
import re
from pathlib import Path

from tfm.model.config import ModelConfig
from tfm.model.shapes import count_parameters, weight_shapes
from tfm.model.storage import layout
from tfm.model.storage.checks import open_tensors
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.files import delete, parse_json, remove_leftovers

_FILE_NAME = re.compile(r"(0|[1-9][0-9]{0,17})\.safetensors")


def kept_steps(folder: Path) -> list[int]:
    """The steps of which the run has a snapshot, in order."""
    files = layout.member(folder, layout.SNAPSHOTS).glob("*.safetensors")
    return sorted(int(file.stem) for file in files if _is_snapshot(file))


def _is_snapshot(path: Path) -> bool:
    """Whether tfm wrote it. The user may keep other weights in the same folder."""
    if not (_FILE_NAME.fullmatch(path.name) and path.is_file()):
        return False
    with path.open("rb") as file:
        return b'"tfm":' in file.read(64)  # the header opens with the metadata


def is_taken(folder: Path, step: int) -> bool:
    """Whether a file of the user's has the name that this step's snapshot would get."""
    path = snapshot_path(folder, step)
    return path.exists() and not _is_snapshot(path)


def require_snapshots(folder: Path, name: str) -> list[int]:
    if steps := kept_steps(folder):
        return steps
    raise UsageError(
        f"{name} has no snapshots of its training. To keep some, add --snapshots 20 to tfm train."
    )


def snapshot_path(folder: Path, step: int) -> Path:
    return layout.member(folder, f"{layout.SNAPSHOTS}/{step}.safetensors")


def snapshot_size(config: ModelConfig, lora: int = 0) -> int:
    """In bytes. The weights stay in float32, so that RUN@STEP is exactly that step's model."""
    if not lora:
        return 4 * count_parameters(config)
    blocks = (shape for name, shape in weight_shapes(config).items() if ".blocks." in name)
    return 4 * sum(lora * sum(shape) for shape in blocks if len(shape) == 2)


def snapshot_metadata(step: int) -> dict[str, str]:
    return {"tfm": json.dumps({"version": layout.VERSION, "step": step})}


def check_snapshot(folder: Path, step: int) -> None:
    """Refuse a step that was not kept, and a file that is not the snapshot of that step."""
    steps = require_snapshots(folder, str(folder))
    if step not in steps:
        nearest = min(steps, key=lambda kept: abs(kept - step))
        raise UsageError(
            f"{folder} has no snapshot of step {step}. The nearest is {folder}@{nearest}. "
            f"It kept these steps: {', '.join(map(str, steps))}."
        )
    path = snapshot_path(folder, step)
    with open_tensors(path, "numpy") as file:
        try:
            about = parse_json((file.metadata() or {})["tfm"])
            version, stored_step = about["version"], about["step"]
        except (KeyError, TypeError, ValueError) as error:
            raise TfmError(f"{path} is not a snapshot. Restore it from a copy.") from error
    layout.check_version(version, path)
    if stored_step != step:
        raise TfmError(f"{path} holds step {stored_step!r:.20}. Give the file its old name.")


def discard_snapshots(folder: Path, from_step: int) -> None:
    """Delete the snapshots from this step on, and any that a kill left half written."""
    remove_leftovers(layout.member(folder, layout.SNAPSHOTS))
    for step in kept_steps(folder):
        if step >= from_step:
            delete(snapshot_path(folder, step))
