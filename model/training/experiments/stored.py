"""An experiment's folder: experiment.json, and an ordinary run for each condition and seed.

exp/experiment.json
exp/heads-1/seed-0/
exp/heads-1/seed-1/
exp/heads-2/seed-0/ …
"""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfm.model.storage import layout
from tfm.model.storage.overwrite import FolderKind, has_mark, own_run_files
from tfm.model.training.experiments.design import Changes, folder_names
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import read_json, write_file

FORMAT = "tfm-experiment"
VERSION = 1
DESCRIPTION = "experiment.json"
_RUNS = "*/seed-*"  # matches the folder of every run


@dataclass(frozen=True)
class Experiment:
    conditions: list[Changes]  # the first is the baseline
    seeds: list[int]
    held: Changes  # what tfm would have chosen differently for each condition, and made the same

    def run_names(self) -> list[list[str]]:
        """A row for each condition, with the folder of each seed's run."""
        names = folder_names(self.conditions)
        return [[f"{name}/seed-{seed}" for seed in self.seeds] for name in names]

    def write(self, folder: Path) -> None:
        stored = {"format": FORMAT, "version": VERSION} | dataclasses.asdict(self)
        write_file(folder / DESCRIPTION, json.dumps(stored, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Experiment":
        if not is_experiment(folder):
            raise TfmError(f"{folder} holds no experiment. Start one with: tfm train … --vary")
        path = layout.member(folder, DESCRIPTION)
        stored = read_json(path)
        if type(version := stored.get("version")) is int and version > VERSION:
            raise TfmError(f"{path} is from a newer tfm. Upgrade tfm to open it.")
        conditions, seeds, held = (stored.get(key) for key in ("conditions", "seeds", "held"))
        if not (_is_list_of(dict, conditions) and _is_list_of(int, seeds) and type(held) is dict):
            raise TfmError(f"{path} is damaged. Restore it from a copy.")
        return cls(stored["conditions"], stored["seeds"], held)


def is_experiment(folder: Path) -> bool:
    marked = has_mark(folder / DESCRIPTION, f'"{FORMAT}"'.encode())
    return marked and not (folder / layout.CONFIG).exists()


def own_files(folder: Path) -> list[str]:
    """The files that tfm wrote for the experiment in `folder`. Other runs there are not its own."""
    if not is_experiment(folder):
        return []
    runs = [name for row in Experiment.read(folder).run_names() for name in row]
    files = [f"{run}/{name}" for run in runs for name in own_run_files(folder / run)]
    marks = [f"{run}/{name}" for run in runs for name in (layout.LOCK, layout.UNSAVED)]
    return [*files, *marks, DESCRIPTION]


EXPERIMENT = FolderKind(
    "set of experiment runs",
    (DESCRIPTION, layout.CONFIG, f"{_RUNS}/{layout.CONFIG}", f"{_RUNS}/{layout.BEST}"),
    own_files,
)


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and {type(item) for item in value} == {kind}
