"""The frame of every "why" demo: state a claim, run the experiment, and draw the evidence."""

import dataclasses
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import typer
from rich.text import Text
from torch import Tensor

from tfm.cli.demos.tour import Tour, beside, flags
from tfm.cli.output.flags import Destination
from tfm.cli.output.show import show_report
from tfm.cli.views import experiment
from tfm.cli.views.curves import colour_of
from tfm.cli.views.experiment_chart import learning_slides
from tfm.cli.views.experiment_progress import follow
from tfm.cli.views.ramps import Scale
from tfm.cli.views.report import Report, Slide
from tfm.cli.views.screen import Lines, Screen
from tfm.model.storage.loading import load_model
from tfm.model.storage.run import Model
from tfm.model.storage.summary import Summary
from tfm.model.training.experiments import design, running
from tfm.model.training.experiments.results import Results
from tfm.model.training.experiments.stored import EXPERIMENT
from tfm.model.training.settings import Settings
from tfm.tokenizer.common.shell import command_line

TRAIN_LINES, UNSEEN_LINES = 4000, 200
# One thread and float32, so that the results do not depend on the machine's cores or number types.
_SHARED = {"threads": 1, "precision": "float32"}
# For tasks with a question and an answer on each line. Each character is a token.
QUESTIONS = {"input_format": "lines", "answer_after": "=", "vocab_size": 257}
# For the random sentences. The vocabulary has room for a token for each of their words.
SENTENCES = {"input_format": "text", "vocab_size": 400, "context": 32, "width": 32, "heads": 2}


@dataclass(frozen=True)
class Evidence:
    slides: Callable[[Screen], list[Slide]]
    data: dict[str, Any]  # its numbers, for --json
    agrees: bool = True  # whether it shows what the claim says


@dataclass(frozen=True)
class Why:
    claim: str
    task: str
    line: Callable[[random.Random], str]  # makes one line of the data
    vary: str  # the Transformer as it is, then without the part in question
    settings: dict[str, Any]
    steps: int  # as few as give a clear result
    evidence: Callable[[Results, list[str]], Evidence]  # from the results and the unseen lines
    limits: str  # where the claim is not true
    seeds: int = 3
    verdict: str = "worse"  # the one that the claim predicts

    def __call__(self, tour: Tour) -> None:
        tour.claim(kind=EXPERIMENT)
        tour.say(f"The claim: {self.claim}", "bold")
        tour.say(self.task)
        train, unseen = self._lines(tour.seed)
        text = tour.write("train.txt", "\n".join(train) + "\n")
        settings = {"valid": tour.write("unseen.txt", "\n".join(unseen) + "\n")} | _SHARED
        # Models this small train sooner on a CPU's cores, side by side, than in turn on a GPU.
        settings["device"] = "cpu" if tour.device == "auto" else tour.device
        settings |= self.settings | tour.budget(steps=self.steps)
        tour.draw([])

        chosen, vary = Settings.from_values(settings), design.parse_vary([self.vary])
        end = follow(running.start([text], tour.run, chosen, vary, self.seeds, force=tour.force))
        if end.signal:
            tour.end("Stopped and saved. To go on", ["train", "--resume", tour.run])
            raise typer.Exit(128 + end.signal)
        again = ["train", str(text), "-o", str(beside(tour.run, "again")), "--vary", self.vary]
        again += map(str, flags({"seeds": self.seeds} | settings))
        report = self._report(end.results, self.evidence(end.results, unseen), again)
        title = "To repeat it, or to try other settings:"
        show_report(report, Destination(as_json=tour.as_json), again, title)

    def _lines(self, seed: int) -> tuple[list[str], list[str]]:
        """Lines to train on, and others that are not among them."""
        draw = random.Random(seed)
        lines = list(dict.fromkeys(self.line(draw) for _ in range(TRAIN_LINES + UNSEEN_LINES)))
        return lines[UNSEEN_LINES:], lines[:UNSEEN_LINES]

    def _report(self, results: Results, evidence: Evidence, again: list[str]) -> Report:
        holds = results.conditions[-1].verdict == self.verdict and evidence.agrees

        def slides(screen: Screen) -> list[Slide]:
            title = "The claim holds here" if holds else "This experiment does not show the claim"
            advice = "" if holds else "Try more --steps, or another --seed."
            words = " ".join(filter(None, [_accuracies(results), advice]))
            return [
                *learning_slides(results, screen),
                *evidence.slides(screen),
                dataclasses.replace(experiment.verdict_slide(results, screen), note=""),
                Slide(title, [], text=words, caption=f"Where it does not hold: {self.limits}"),
            ]

        data = {"claim": self.claim, "holds": holds, "evidence": evidence.data}
        data["command"] = command_line(*again)
        return Report.of_slides(self.claim, slides, lambda: results.data | data)


def _accuracies(results: Results) -> str:
    shares = []
    for condition in results.conditions:
        rows = [run.validation or {} for run in condition.runs]
        if all("valid_accuracy" in row for row in rows):
            share = statistics.fmean(row["valid_accuracy"] for row in rows)
            shares.append(f"{share:.0%} with {condition.label}")
    return f"Unseen questions answered right: {', and '.join(shares)}." if shares else ""


def open_run(run: Summary, step: int | None = None) -> Model:
    """Its best weights, or those of a snapshot."""
    return load_model(str(run.folder) if step is None else f"{run.folder}@{step}", "cpu")


def token_ids(model: Model, lines: Sequence[str]) -> Tensor:
    """Lines of one length, each after the start token."""
    start = model.tokenizer.specials.bos
    return torch.tensor([[start, *model.tokenizer.encode(line)] for line in lines])


def shares_table(
    header: Sequence[str], rows: Sequence[tuple[int, str, str, Sequence[float]]], screen: Screen
) -> Lines:
    """Shaded percentages. A row has its condition's number, two labels, and its shares."""
    table = [
        [
            Text(condition, colour_of(index)),
            Text(name),
            Text.assemble(*((f"{share:5.0%} ", screen.fill(share, Scale())) for share in shares)),
        ]
        for index, condition, name, shares in rows
    ]
    return screen.table(["", "", "".join(f"{name:>5} " for name in header)], table)
