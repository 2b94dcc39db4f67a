"""What a check says about one answer. It is plain data, so it can come from another process."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Status = Literal["passed", "failed", "todo"]
Grid = list[list[str]]  # a value as rows of cells, so that a view can mark those that differ


@dataclass
class Verdict:
    name: str
    status: Status
    finding: str = ""  # what is wrong, in a sentence or two
    file: str = ""
    line: int | None = None
    source: str = ""  # the text of that line
    clues: list[str] = field(default_factory=list)  # what else the check found out
    case: str = ""  # what is special about the smallest input that fails
    inputs: dict[str, Grid] = field(default_factory=dict)
    part: str = ""  # which part of the result `expected` and `actual` show, if not all of it
    expected: Grid = field(default_factory=list)
    actual: Grid = field(default_factory=list)
    printed: str = ""  # what the learner's code printed on that input
    can_run: bool = True  # False if it could not be called, or would never return

    @property
    def place(self) -> str:
        name = Path(self.file).name
        return f"{name}, line {self.line}" if self.line else name

    @property
    def summary(self) -> str:
        """The finding and its place, in one line."""
        return f"{self.finding} ({self.place})" if self.line else self.finding

    @property
    def message(self) -> str:
        """All of the verdict in one line, for JSON and spreadsheets."""
        sentences = [self.summary, *self.clues]
        if self.expected:
            inputs = ", ".join(f"{name} = {_flat(grid)}" for name, grid in self.inputs.items())
            part = f" as {self.part}" if self.part else ""
            sentences.append(
                f"With {inputs}: expected {_flat(self.expected)}{part}, got {_flat(self.actual)}."
            )
        return " ".join(sentences)


def _flat(grid: Grid) -> str:
    rows = [" ".join(row) for row in grid if row]
    return rows[0] if len(rows) == 1 and len(grid[0]) == 1 else f"[{'; '.join(rows)}]"
