"""Pictures of a tokenizer at work: coloured tokens, merges, and the progress of training."""

import codecs
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import Facts, plural
from tfm.cli.views.safe import visible
from tfm.tokenizer import bpe
from tfm.tokenizer.merges import Merge, Step
from tfm.tokenizer.tokenizer import Tokenizer

# Dark letters on pale chips read the same on dark and on light terminals.
_CHIPS = [f"#14171c on {c}" for c in ("#9ed2f2", "#f7c98b", "#a6e0b5", "#f4aeb4", "#cdbdf5")]
_NEW_CHIP = f"bold {_CHIPS[1]}"
_RAISED = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
_SHOWN_TOKENS = 400  # of a file: about a screenful
_STAGES = {"reading": "Reading", "counting": "Counting words", "merging": "Merging pairs"}


@dataclass(frozen=True)
class TokenView:
    """The first tokens of a text of `count` tokens and `size` bytes, each above its id."""

    tokenizer: Tokenizer
    ids: Sequence[int]
    count: int
    size: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        labels = self.tokenizer.labels(self.ids)
        marks = _part_marks(self.tokenizer.pieces(self.ids))
        above, below = Text(), Text(style=theme.MUTED)
        for id, label, mark, style in zip(self.ids, labels, marks, itertools.cycle(_CHIPS)):
            chip = _chip(label + mark, style)
            chip.truncate(options.max_width, overflow="ellipsis")
            width = max(chip.cell_len, len(str(id)))
            if above and above.cell_len + width > options.max_width:
                yield from _finished(above, below)
                above, below = Text(), Text(style=theme.MUTED)
            above += chip + " " * (width - chip.cell_len + 1)
            below.append(str(id).ljust(width + 1))
        if above:
            yield from _finished(above, below)
        yield self._totals()
        if self.ids:
            yield _caption(self._key(any(marks)))

    def _totals(self) -> Text:
        totals = Text(f"{plural(self.count, 'token')} for {plural(self.size, 'byte')}")
        if self.count:
            totals.append(": ").append(
                f"{self.size / self.count:.2f} bytes per token", theme.ACCENT
            )
        return totals

    def _key(self, has_parts: bool) -> str:
        key = "Each token stands above its id, and · is a space."
        if has_parts:
            key += " ¹ ² ³ mark tokens that hold only some bytes of a character."
        if len(self.ids) < self.count:
            key += f" These are the first {len(self.ids):,}; --ids or --json prints all."
        return key


def preview(tokenizer: Tokenizer, batches: Iterable[list[int]]) -> TokenView:
    """The first tokens of a text of any length, with the totals of all of it."""
    shown: list[int] = []
    count = size = 0
    for ids in batches:
        shown += ids[: _SHOWN_TOKENS - len(shown)]
        count += len(ids)
        size += sum(len(tokenizer.token_bytes(id)) for id in ids if id not in tokenizer.special_ids)
    return TokenView(tokenizer, shown, count, size)


def report(vocab_size: int, size: int, count: int, whole: bool) -> RenderableType:
    """What training gave. `size` bytes, the `whole` text or its start, became `count` tokens."""
    measured = f"{'' if whole else 'the first '}{plural(size, 'byte')}"
    vocabulary = Text.assemble((f"{vocab_size:,}", theme.ACCENT), " tokens")
    compression = Text.assemble(
        (f"{size / count:.2f}", theme.ACCENT),
        " bytes per token",
        (f" ({measured} in {plural(count, 'token')})", theme.MUTED),
    )
    return Facts([("Vocabulary", vocabulary), ("Compression", compression)])


def merge_list(merges: Sequence[Merge]) -> RenderableType:
    if not merges:
        return _caption("This tokenizer has no merges: every token is a single byte.")
    table = Table.grid(padding=(0, 1))
    for justify in ("right", "right", "left", "left", "left", "left", "left"):
        table.add_column(justify=justify, overflow="fold")
    for merge in merges:
        table.add_row(
            Text(f"{merge.number:>3} ", theme.MUTED),
            _chip(merge.left, _CHIPS[0]),
            "+",
            _chip(merge.right, _CHIPS[2]),
            "→",
            _chip(merge.joined, _CHIPS[1]),
            Text(f" id {merge.id}", theme.MUTED),
        )
    return Group(
        Text(
            f"The first {len(merges):,} merges" if merges[1:] else "The first merge", theme.HEADING
        ),
        table,
        _caption("Each joined the pair that was then the commonest. · is a space."),
    )


def word_steps(word: str, steps: Sequence[Step], ids: Sequence[int]) -> RenderableType:
    rows = []
    for index, step in enumerate(steps):
        made = step.merge.joined if step.merge else None
        chips = [_chip(part, _NEW_CHIP if part == made else "") for part in step.parts]
        name = f"merge {step.merge.number:,}" if step.merge else "looked up" if index else "start"
        rows.append((name, Text(" ").join(chips)))
    rows.append(("ids", Text(" ".join(map(str, ids)), theme.ACCENT)))
    key = "Each row applies the earliest merge that fits, until none does. "
    if word[0].isspace():
        key += "· is a space."
    else:
        key += "Within a sentence a word begins with a space, and may be built another way."
    return Group(Text(f"How '{visible(word)}' is built", theme.HEADING), Facts(rows), _caption(key))


@contextlib.contextmanager
def training_progress(console: Console) -> Iterator[bpe.Progress]:
    """A live bar on a terminal; elsewhere, one plain line as each stage begins."""
    bar = Progress(
        TextColumn("{task.description}"),
        BarColumn(complete_style=theme.ACCENT, pulse_style=theme.ACCENT),
        TextColumn("{task.fields[amount]}", style=theme.MUTED),
        TimeElapsedColumn(),
        console=console,
        transient=True,
    )
    tasks = {}

    def update(stage: str, done: int, total: int | None) -> None:
        if stage not in tasks:
            for earlier in bar.task_ids:
                bar.remove_task(earlier)
            tasks[stage] = bar.add_task(_STAGES[stage], total=total, amount="")
            if not console.is_terminal:
                console.print(f"{_STAGES[stage]}...")
        bar.update(tasks[stage], completed=done, amount=f"{done:,} characters" if done else "")

    with bar if console.is_terminal else contextlib.nullcontext():
        yield update


def _chip(token: str, style: str) -> Text:
    """Spaces are made visible, so a plain space can part the chips where there is no colour."""
    shown = visible(token).replace(" ", "·")
    if shown and cell_len(shown[0]) == 0:  # an accent by itself needs something to sit on
        shown = "◌" + shown
    return Text.assemble((shown, style))


def _part_marks(pieces: Sequence[bytes]) -> list[str]:
    """Raised numbers for the tokens of a character that is split; "" for all others."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    marks, part = [], 0
    for piece in pieces:
        decoder.decode(piece)
        unfinished = bool(decoder.getstate()[0])
        marks.append(str(part + 1).translate(_RAISED) if part or unfinished else "")
        part = part + 1 if unfinished else 0
    return marks


def _finished(above: Text, below: Text) -> Iterator[Text]:
    above.rstrip()
    below.rstrip()
    yield from (above, below, Text())


def _caption(text: str) -> Text:
    return Text(text, theme.MUTED)
