"""What every demo does: write its data, then show each command and run it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from rich.text import Text

from tfm.cli.console import console, note, show
from tfm.cli.output.show import print_lines
from tfm.cli.views import paste, theme
from tfm.cli.views.facts import commands, duration, plural, saved
from tfm.cli.views.screen import MIN_WIDTH, Lines, Screen, bar
from tfm.model.storage.overwrite import RUN, FolderKind, check_folder, has_mark
from tfm.model.training.settings import RunSettings, Settings
from tfm.tokenizer.common.files import write_file
from tfm.tokenizer.common.shell import command_line

if TYPE_CHECKING:
    from tfm.cli.views.training_progress import Picture

_README = "README.txt"
_MARK = "tfm demo wrote the files in this folder. Its runs do not need them any more.\n"
_FILES = (_README, "manual.txt", "tokenizer.json", "train.*", "unseen.*")
DATA = FolderKind(
    "demo's data folder",
    _FILES,
    lambda folder: _FILES if has_mark(folder / _README, _MARK[:20].encode()) else (),
)


def beside(run: Path, name: str) -> Path:
    """RUN-name. It cannot go inside the run, which holds only what training wrote."""
    return Path(f"{run if run.name not in ('', '..') else run.resolve()}-{name}")


@dataclass
class Tour:
    run: Path
    chosen: RunSettings  # the budget and the seed, where the user gave them
    device: str
    force: bool
    execute: Callable[[list[str]], int]  # runs a tfm command, and returns its exit code
    as_json: bool = False  # then stdout is kept for the result
    _shown: int = 0

    @property
    def seed(self) -> int:
        return self.chosen.seed or 0

    def claim(self, *other_runs: Path, kind: FolderKind = RUN) -> None:
        """Refuse at the start whatever a later step would refuse to write over."""
        for run in (self.run, *other_runs):
            check_folder(run, kind, self.force)
        check_folder(beside(self.run, "data"), DATA, self.force)

    def data_path(self, name: str) -> Path:
        return beside(self.run, "data") / name

    def write(self, name: str, text: str) -> Path:
        write_file(self.data_path(_README), _MARK)
        write_file(self.data_path(name), text)
        return self.data_path(name)

    def budget(self, **default: Any) -> dict[str, Any]:
        """The settings of `tfm train` that the user may choose, over the demo's own budget."""
        given = {name: getattr(self.chosen, name) for name in ("time", "steps")}
        budget = {name: value for name, value in given.items() if value} or default
        return budget | ({"seed": self.seed} if self.seed else {})

    @property
    def screen(self) -> Screen:
        return Screen(max(console().width, MIN_WIDTH))

    def draw(self, lines: Lines) -> None:
        if not self.as_json:
            print_lines([Text(), *lines])

    def say(self, words: str, style: str = "") -> None:
        self.draw(self.screen.prose(words, style))

    def bars(self, title: str, unit: str, figures: dict[str, float]) -> None:
        screen, most = self.screen, max(figures.values())
        cells = min(30, screen.width - max(map(len, figures)) - 8)
        rows = [
            [Text(name), Text(f"{value:.2f}"), bar(value / most, max(cells, 1))]
            for name, value in figures.items()
        ]
        self.draw(screen.heading(title, unit) + screen.table([], rows, right=" >"))

    def step(self, purpose: str, *arguments: object) -> None:
        if code := self.execute(self.announce(purpose, arguments)):
            raise typer.Exit(code)

    def train(
        self, purpose: str, text: Path, run: Path, settings: dict[str, Any], picture: "Picture"
    ) -> None:
        """`tfm train`, with the demo's own picture in place of the live loss curve."""
        from tfm.cli.views.training_progress import Progress
        from tfm.model.training.train import train

        self.announce(purpose, ["train", text, "-o", run, *flags(settings)])
        chosen = Settings.from_values(settings | {"device": self.device})
        events = train([text], run, chosen, force=self.force, notify=note)
        with contextlib.closing(events):
            end = Progress(picture).follow(events, summarise=False)
        if end.signal:
            show(commands("Stopped and saved. To go on", [command_line("train", "--resume", run)]))
            raise typer.Exit(128 + end.signal)
        print_lines([saved(str(run), f"{plural(end.step, 'step')} in {duration(end.seconds)}")])

    def end(self, title: str, *next_commands: Sequence[object]) -> None:
        lines = [command_line(*words) for words in next_commands]
        console(stderr=self.as_json).print(Text(), commands(title, lines), sep="\n", crop=False)

    def announce(self, purpose: str, arguments: Sequence[object]) -> list[str]:
        words = [str(argument) for argument in arguments]
        if self.force and "-o" in words:
            words.append("--force")
        if self.device != "auto" and words[0] not in ("tokenize", "info"):
            words += ["--device", self.device]
        if self.as_json:
            return words
        self._shown += 1
        out = console()
        first, *rest = paste.wrapped(words, out.width - 4 if out.is_terminal else 10_000)
        lines = [f"$ {first.plain}", *(line.plain for line in rest)]
        show(Text(), commands(f"{self._shown}. {purpose}", lines[:1]))
        show(*(Text(line, theme.ACCENT) for line in lines[1:]), Text())
        return words


def flags(settings: dict[str, Any]) -> list[object]:
    """
    >>> flags({"batch_tokens": 512, "tie_embeddings": False})
    ['--batch-tokens', 512, '--no-tie-embeddings']
    """
    words: list[object] = []
    for key, value in settings.items():
        name = key.replace("_", "-")
        words += [f"--no-{name}"] if value is False else [f"--{name}", value]
    return words
