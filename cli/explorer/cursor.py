"""The explorer's state, apart from its widgets. Each command has a subclass with its own keys."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tfm.cli.views.explanation import explain
from tfm.cli.views.table import VIEWS
from tfm.model.inspection.settings import ViewSettings
from tfm.model.inspection.view import Explanation


@dataclass(frozen=True)
class Key:
    keys: str  # textual's names, with commas between: "left_square_bracket,comma"
    shown: str  # how the help writes them: "[ ]". Empty if another key's line covers this one
    help: str
    action: Callable[[], object]


def key_pair(back: str, on: str, shown: str, help: str, move: Callable[[int], None]) -> list[Key]:
    """Two keys that move by −1 and by 1, with one line of help."""
    return [Key(back, shown, help, partial(move, -1)), Key(on, "", "", partial(move, 1))]


class Cursor(ABC):
    def __init__(self, start: Explanation[Any]) -> None:
        self.given, self.view = start.given, start.view
        table = VIEWS[start.settings.command]
        same_input = table[self.view].reads_prompts
        self.views = [name for name, view in table.items() if view.reads_prompts == same_input]

    @abstractmethod
    def settings(self) -> ViewSettings:
        """The settings with which the command draws what is showing."""

    @abstractmethod
    def bindings(self) -> list[Key]: ...

    def explanation(self) -> Explanation[Any]:
        return explain(self.given, self.settings())
