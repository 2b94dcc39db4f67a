"""How `tfm generate` prints a text: as a stream, as a line of a batch, or as JSON."""

import dataclasses
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.text import Text

from tfm.cli.console import console, note, write, write_json
from tfm.cli.output.show import print_lines
from tfm.cli.views import guesses, theme
from tfm.cli.views.facts import plural
from tfm.cli.views.progress import progress
from tfm.cli.views.report import Slide, stacked
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import BLANK, MIN_WIDTH, Lines, Screen
from tfm.cli.views.steering import side_by_side
from tfm.model.inference.blanks import Filled
from tfm.model.inference.chat import ChatWithTools
from tfm.model.inference.completion import NOTHING, Completion
from tfm.model.inference.encoder_input import TextPair, split_at_blanks, whole_text
from tfm.model.inference.generate import Generator
from tfm.model.inference.labels import Classified, Tagged
from tfm.model.inference.novelty import Copied, longest_copied, training_tokens
from tfm.model.inference.openings import learned_a_list
from tfm.model.inference.steering import Steered
from tfm.model.inference.tasks import require_task
from tfm.tokenizer.readers.fields import find_named
from tfm.tokenizer.readers.layout import Example

ENDINGS = {
    "eos": "the model ended the text",
    "stop": "reached a --stop text",
    "length": "reached --max-tokens",
}
LINE_BREAK = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # all that `splitlines` knows
ID_FIELDS = ("id", "idx", "uid", "uuid")


@dataclass(frozen=True)
class Row:
    """One prompt as the user gave it."""

    text: str  # of a conversation, the last message
    record: dict[str, Any] = field(default_factory=dict)  # its whole row of a table, if it has one
    conversation: ChatWithTools | None = None
    pair: TextPair | None = None
    delimiter: str = ","  # of its table

    @classmethod
    def of(cls, example: Example) -> "Row":
        prompt, chat, pair = example["prompt"], None, None
        if "text_pair" in example.values:
            pair = TextPair(prompt, example["text_pair"])
        elif not isinstance(prompt, str):
            chat = ChatWithTools(prompt, example.get("tools")) if prompt else None
            prompt = prompt[-1]["content"] if prompt else ""
        return cls(prompt, example.record, chat, pair, example.get("delimiter", ","))

    @property
    def id(self) -> Any:
        """The value in the row's id column, such as `id` or `review_id`, or None."""
        names = find_named(list(self.record), ID_FIELDS)
        names = names or [name for name in self.record if re.search(r"[\W_](?i:id)$", name)]
        return self.record[names[0]] if names else None


@dataclass(frozen=True)
class Result:
    row: Row
    index: int  # of the row
    sample: int  # the number of the sample, or the rank in an n-best list
    found: Completion
    deciding_words: list[str] | None = None  # with --words


class Printer:
    def __init__(
        self, generator: Generator, *, json: bool, echo: bool, copied: bool, words: bool
    ) -> None:
        self.generator, self.json, self.words = generator, json, words
        self.echo = echo and generator.task == "continue" and not generator.template
        # Items have no line breaks, so they need no rule between them and can be drawn in batches.
        self.lists = learned_a_list(generator.model) or generator.sampling.new_only
        if copied:
            require_task(generator.model, "continue", "show what it --copied")
        if words:
            require_task(generator.model, "classify", "show the --words that decide a label")
        self.corpus = training_tokens(generator.model, "--copied") if copied else None

    def stream(self, prompt: str, events: Iterable[str | Completion], index: int = 0) -> Completion:
        """Print a prompt's texts as they are written, with a rule between them. Return the last."""
        streams, count, begun = not (self.json or self.generator.steering), 0, False
        for event in events:
            if streams and not begun:
                write("---\n" if count else "")
                _echo(prompt if self.echo else "")
            begun = isinstance(event, str)
            if isinstance(event, str):
                write(event if streams else "")
                continue
            if streams:
                write("\n")
                if sys.stderr.isatty() and sys.stdout.isatty():
                    note(_summary(event))
                self._report_copying(event)
            else:
                self.print(Result(Row(prompt), index, count, event))
            count, last = count + 1, event
        return last

    def results(self, rows: Sequence[Row], batch_size: int | None, quiet: bool) -> Iterator[Result]:
        """Generate in batches, in step with the input. Unless `quiet`, show the progress."""
        generator = self.generator
        translates = generator.task == "translate"
        samples = generator.sampling.samples if generator.writes else 1
        n_best = generator.search.n_best if generator.search else 1
        prompts = [row.conversation or row.pair or row.text for row in rows]
        doing = "Translating" if translates else "Generating" if generator.writes else "Reading"
        # Translations are sorted by length, so they all arrive at the end.
        with progress(doing, len(rows) * samples, shown=translates or not quiet) as advance:
            for number, best in enumerate(generator.run(prompts, batch_size, advance)):
                index, sample = divmod(number, samples)
                ranked = [best, *best.alternatives]
                # A blank sentence has no alternatives, and must still fill its lines.
                ranked += [NOTHING] * (n_best - len(ranked))
                for rank, found in enumerate(ranked):
                    yield Result(
                        rows[index], index, sample + rank, found, self._deciding_words(rows[index])
                    )

    def print(self, result: Result, alone: bool = True) -> None:
        """`alone` is False for one prompt among many, whose result should be one line."""
        generator, found = self.generator, result.found
        screen = Screen(max(console().width, MIN_WIDTH))
        if found is NOTHING and (generator.task == "fill" or (generator.new_only and alone)):
            return
        if self.json:
            write_json(self.as_json(result))
        elif isinstance(found, Steered):
            slide = self.slide(screen, result)
            if result.index or result.sample:  # the caption stands under the first pair alone
                print_lines([BLANK])
                slide = dataclasses.replace(slide, caption="")
            print_lines(stacked([slide], screen))
            self._report_copying(found)
        elif isinstance(found, Classified) and not alone:
            cells = [found.text, f"{found.labels[0].probability:.4f}"]
            cells += [] if result.row.id is None else [_one_line(str(result.row.id))]
            if result.deciding_words is not None:
                cells.append(_one_line(", ".join(result.deciding_words)))
            write("\t".join(cells) + "\n")
        elif isinstance(found, Tagged) and not alone:
            print_lines([guesses.tagged_text(result.row.text, found)])
        elif isinstance(found, Filled | Classified | Tagged):
            print_lines(self._draw(screen, result))
        else:
            write(_one_line(self.whole_text(result)) + "\n")
            self._report_copying(found)

    def whole_text(self, result: Result) -> str:
        """The new text, after its prompt unless --no-echo or the task leaves that out."""
        echoes = self.echo and result.found is not NOTHING
        return result.row.text + result.found.text if echoes else result.found.text

    def slide(self, screen: Screen, result: Result) -> Slide:
        prompt, steering = result.row.text, self.generator.steering
        if isinstance(result.found, Steered) and steering:
            return side_by_side(screen, steering.settings, prompt, self.echo, result.found)
        return Slide(_one_line(prompt) or self.generator.model.name, self._draw(screen, result))

    def _draw(self, screen: Screen, result: Result) -> Lines:
        generator, prompt, found = self.generator, result.row.text, result.found
        if isinstance(found, Filled):
            parts = split_at_blanks(generator.model.tokenizer, whole_text(prompt, generator.pair))
            return guesses.blanks(screen, parts, found)
        if isinstance(found, Classified):
            lines = guesses.labels(screen, found, generator.model.config, generator.sampling.top_k)
            if words := ", ".join(result.deciding_words or ()):
                lines += [BLANK, *screen.prose(f"Most for {found.text}: {words}")]
            return lines
        if isinstance(found, Tagged):
            return [guesses.tagged_text(prompt, found), *guesses.tags(screen, found)]
        text = self.whole_text(result)
        return [wrapped for line in text.splitlines() for wrapped in screen.prose(line)]

    def as_json(self, result: Result) -> dict[str, Any]:
        values = _completion_as_json(result.found)
        if isinstance(result.found, Steered):
            values["unsteered"] = _completion_as_json(result.found.unsteered)
        if copied := self._copied(result.found):
            values["copied"] = dataclasses.asdict(copied)
        if result.deciding_words is not None:
            values["deciding_words"] = result.deciding_words
        values |= {"prompt": result.row.text, "index": result.index, "sample": result.sample}
        return values if result.row.id is None else values | {"id": result.row.id}

    def _deciding_words(self, row: Row) -> list[str] | None:
        if not self.words:
            return None
        from tfm.model.inspection.prediction.words import deciding_words

        pair = row.pair.pair if row.pair else self.generator.pair
        found = deciding_words(self.generator.model, row.text, pair)
        return [word.word for word in found]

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


def _completion_as_json(found: Completion) -> dict[str, Any]:
    values = dataclasses.asdict(dataclasses.replace(found, alternatives=(), end_id=None))
    values["tokens_per_second"] = round(found.tokens_per_second, 2)
    return {key: value for key, value in values.items() if value not in (None, ())}


def _one_line(text: str) -> str:
    return LINE_BREAK.sub(lambda end: repr(end[0])[1:-1], text)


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
