"""How `tfm generate` prints a text: as a stream, as a line of a batch, or as JSON."""

import dataclasses
import re
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfm.cli.commands.generate import Request
from tfm.cli.console import note, write, write_json
from tfm.cli.views import generation as views
from tfm.model.inference.completion import Completion
from tfm.model.inference.copying import longest_copied
from tfm.model.storage.locate import is_run, locate
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError

LINE_BREAK = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # all that `splitlines` knows


class Printer:
    def __init__(self, model: Model, request: Request) -> None:
        self.tokenizer = model.tokenizer
        self.json = request.output.json
        self.n_best = request.search.n_best
        continues = model.config.architecture == "decoder" and not request.chat.chat
        self.echo = request.output.echo and continues
        self.corpus = _training_tokens(model) if request.output.copied else None

    @property
    def is_quiet(self) -> bool:
        """Whether the results go elsewhere, so that only a progress bar would show any life."""
        return not sys.stdout.isatty()

    def stream(self, prompt: str, events: Iterable[str | Completion], index: int = 0) -> Completion:
        """Print texts as they are written, with a rule between them. Return the last."""
        count, begun = 0, False
        for event in events:
            if not begun and not self.json:
                write("---\n" if count else "")
                views.echo(prompt if self.echo else "")
            begun = isinstance(event, str)
            if isinstance(event, str):
                write("" if self.json else event)
                continue
            if self.json:
                self.result(prompt, event, index, count)
            else:
                write("\n")
                self._remark(event)
            count, last = count + 1, event
        return last

    def result(self, prompt: str, completion: Completion, index: int, sample: int) -> None:
        """One line for each text, so that the output stays in step with the input."""
        ranked = [completion, *completion.alternatives]
        # A blank sentence has no alternatives, and must still fill its lines.
        ranked += [Completion("", [], "eos")] * (self.n_best - len(ranked))
        for rank, found in enumerate(ranked):
            if self.json:
                place = {"prompt": prompt, "index": index, "sample": sample + rank}
                write_json(self._as_json(found) | place)
            else:
                text = (prompt if self.echo else "") + found.text
                write(LINE_BREAK.sub(lambda end: repr(end[0])[1:-1], text) + "\n")
                self._report_copying(found)

    def _as_json(self, completion: Completion) -> dict[str, Any]:
        values: dict[str, Any] = {
            "text": completion.text,
            "ids": completion.ids,
            "stop_reason": completion.stop_reason,
            "tokens_per_second": round(completion.tokens_per_second, 2),
        }
        if completion.score is not None:
            values["score"] = completion.score
        if self.corpus is not None:
            copied = longest_copied(self.tokenizer, completion.text, self.corpus)
            values["copied"] = dataclasses.asdict(copied)
        return values

    def _remark(self, completion: Completion) -> None:
        if sys.stderr.isatty() and sys.stdout.isatty():
            note(views.summary(completion))
        self._report_copying(completion)

    def _report_copying(self, completion: Completion) -> None:
        if self.corpus is not None:
            note(views.copying(longest_copied(self.tokenizer, completion.text, self.corpus)))


def _training_tokens(model: Model) -> np.ndarray:
    folder = locate(model.name)
    if not (is_run(folder) and model.training):
        raise TfmError(
            f"--copied needs the training text, which only a run of tfm train keeps, and "
            f"{model.name} is not one. Leave out --copied."
        )
    from tfm.model.training.data.tokens import read_tokens

    return read_tokens(folder, "train")
