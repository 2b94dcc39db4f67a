"""How `tfm generate` prints a text: as a stream, as a line of a batch, or as JSON."""

import dataclasses
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.text import Text

from tfm.cli.console import console, note, show, write, write_json
from tfm.cli.views import guesses, theme
from tfm.cli.views.facts import plural
from tfm.cli.views.progress import progress
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import ASCII, MIN_WIDTH, Lines, Screen
from tfm.model.inference.blanks import Filled
from tfm.model.inference.completion import NOTHING, Completion
from tfm.model.inference.encoder_input import split_at_blanks, whole_text
from tfm.model.inference.generate import Generator
from tfm.model.inference.labels import Classified, Tagged
from tfm.model.inference.novelty import Copied, longest_copied, training_tokens
from tfm.model.inference.openings import learned_a_list
from tfm.model.inference.tasks import require_task

ENDINGS = {
    "eos": "the model ended the text",
    "stop": "reached a --stop text",
    "length": "reached --max-tokens",
}
LINE_BREAK = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # all that `splitlines` knows


class Printer:
    def __init__(self, generator: Generator, *, json: bool, echo: bool, copied: bool) -> None:
        self.generator, self.json = generator, json
        self.echo = echo and generator.task == "continue" and not generator.template
        # Items have no line breaks, so they need no rule between them and can be drawn in batches.
        self.lists = learned_a_list(generator.model) or generator.sampling.new_only
        if copied:
            require_task(generator.model, "continue", "show what it --copied")
        self.corpus = training_tokens(generator.model, "--copied") if copied else None

    def stream(self, prompt: str, events: Iterable[str | Completion], index: int = 0) -> Completion:
        """Print a prompt's texts as they are written, with a rule between them. Return the last."""
        count, begun = 0, False
        for event in events:
            if not begun and not self.json:
                write("---\n" if count else "")
                _echo(prompt if self.echo else "")
            begun = isinstance(event, str)
            if isinstance(event, str):
                write("" if self.json else event)
                continue
            if self.json:
                self._print(prompt, event, index, count)
            else:
                write("\n")
                if sys.stderr.isatty() and sys.stdout.isatty():
                    note(_summary(event))
                self._report_copying(event)
            count, last = count + 1, event
        return last

    def print_all(self, prompts: Sequence[str], batch_size: int | None) -> None:
        """Print the results in batches, one line each, so that they stay in step with the input."""
        generator = self.generator
        translates = generator.task == "translate"
        samples = generator.sampling.samples if generator.writes else 1
        n_best = generator.search.n_best if generator.search else 1
        # Results that reach the terminal one by one show their own progress.
        shown = translates or not sys.stdout.isatty()
        doing = "Translating" if translates else "Generating" if generator.writes else "Reading"
        with progress(doing, len(prompts) * samples, shown=shown) as advance:
            for number, best in enumerate(generator.run(prompts, batch_size, advance)):
                index, sample = divmod(number, samples)
                ranked = [best, *best.alternatives]
                # A blank sentence has no alternatives, and must still fill its lines.
                ranked += [NOTHING] * (n_best - len(ranked))
                for rank, found in enumerate(ranked):
                    self._print(
                        prompts[index], found, index, sample + rank, alone=len(prompts) == 1
                    )

    def _print(
        self, prompt: str, found: Completion, index: int, sample: int, alone: bool = True
    ) -> None:
        generator, out = self.generator, console()
        screen = Screen(max(out.width, MIN_WIDTH))
        if found is NOTHING and (generator.task == "fill" or (generator.new_only and alone)):
            return
        if self.json:
            write_json(self._as_json(found) | {"prompt": prompt, "index": index, "sample": sample})
        elif isinstance(found, Filled):
            parts = split_at_blanks(generator.model.tokenizer, whole_text(prompt, generator.pair))
            _draw(guesses.blanks(screen, parts, found))
        elif isinstance(found, Classified) and alone:
            _draw(guesses.labels(screen, found, generator.model.config, generator.sampling.top_k))
        elif isinstance(found, Classified):
            write(f"{found.text}\t{found.labels[0].probability:.4f}\n")
        elif isinstance(found, Tagged):
            _draw([guesses.tagged_text(prompt, found), *(guesses.tags(screen, found) * alone)])
        else:
            text = (prompt if self.echo and found is not NOTHING else "") + found.text
            write(LINE_BREAK.sub(lambda end: repr(end[0])[1:-1], text) + "\n")
            self._report_copying(found)

    def _as_json(self, found: Completion) -> dict[str, Any]:
        values = dataclasses.asdict(dataclasses.replace(found, alternatives=(), end_id=None))
        values["tokens_per_second"] = round(found.tokens_per_second, 2)
        if copied := self._copied(found):
            values["copied"] = dataclasses.asdict(copied)
        return {key: value for key, value in values.items() if value not in (None, ())}

    def _copied(self, found: Completion) -> Copied | None:
        if self.corpus is None:
            return None
        return longest_copied(self.generator.model.tokenizer, found.text, self.corpus)

    def _report_copying(self, found: Completion) -> None:
        copied = self._copied(found)
        if copied and copied.tokens:
            note(
                "The longest passage copied from the training text has "
                f"{plural(copied.tokens, 'token')} ({copied.share:.0%} of this): "
                f'"{visible(copied.text)}"'
            )
        elif copied:
            note("Nothing here was copied from the training text.")


def _draw(lines: Lines) -> None:
    if console().options.ascii_only:
        for line in lines:
            line.plain = line.plain.translate(ASCII)
    show(*lines)


def _echo(prompt: str) -> None:
    """The prompt before its continuation: in colour on a terminal, and exact in a pipe."""
    if sys.stdout.isatty():
        console().print(Text(visible(prompt, "\n\t"), theme.ACCENT), end="", soft_wrap=True)
    else:
        write(prompt)


def _summary(completion: Completion) -> str:
    parts = [
        plural(len(completion.ids), "token"),
        f"{completion.tokens_per_second:,.0f} a second",
        ENDINGS[completion.stop_reason],
    ]
    if completion.score is not None:
        parts.append(f"score {completion.score:.2f}")
    return f"({', '.join(parts)})"
