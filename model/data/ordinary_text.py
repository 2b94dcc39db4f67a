"""Ordinary held-out text, on which to see whether tuning has cost a model its fluency.

The best is the text that the model was validated on when it learned to write. A published model
comes without that, so it gets a passage of everyday English.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfm.model.data.batches import spread
from tfm.model.data.examples import Examples, Row
from tfm.model.data.prompts import read_stored, write_stored
from tfm.model.shapes import count_parameters
from tfm.model.storage import layout
from tfm.model.storage.locate import is_run, split_checkpoint
from tfm.model.storage.record import Record
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import read_tokens
from tfm.tokenizer.common.errors import TfmError

FILE = "ordinary.json"
_WINDOW = 128  # tokens
_MOST_ANCESTORS = 10  # runs that were replaced by --force may name each other as their base

_PASSAGE = """\
The town stands where the river widens and slows before it meets the sea. For three hundred \
years its people lived by fishing and by carrying timber down from the hills, and the oldest \
houses still face the water. When the railway came, the trade moved inland, and the harbour \
began to fill with mud. Today most visitors arrive by bus, walk along the wall, and leave before \
dark.

Bread needs only flour, water, salt and yeast. Mix them until no dry flour is left, cover the \
bowl, and let it rest for an hour. The yeast feeds on sugars in the flour and gives off a gas, \
which is trapped in the dough and makes it rise. A cold kitchen slows this down, but the loaf \
will taste better for the wait.

"Did you lock the door?" she asked.
"I thought you had the key," he said, and began to search his pockets.
They had been driving for almost two hours. Neither of them wanted to turn back, so she called a \
neighbour, who promised to go and look as soon as the rain stopped.

The Moon has no light of its own. We see the half that faces the Sun, and as the Moon travels \
round the Earth, we see more or less of that half. Its gravity also pulls on the oceans, which \
is why most coasts have two high tides a day, each about fifty minutes later than the day \
before.

The council voted on Tuesday to keep the library open in the evenings. Several members had \
argued that the money would be better spent on roads, but more than two thousand people signed a \
letter in support. The new hours will begin in March, and will be reviewed after one year.

I have never been good at getting up early. For a while I kept the alarm clock on the other side \
of the room, so that I would have to leave my bed to stop it. It worked for about a week. After \
that I learned to cross the floor, press the button and lie down again without really waking up.

If the machine does not start, first check that it is plugged in and that the door is firmly \
closed. Do not try to repair the motor yourself. Most faults are caused by a blocked filter, \
which should be taken out and rinsed in warm water once a month.
"""


@dataclass(frozen=True)
class OrdinaryText:
    source: str  # in words
    rows: list[Row]

    @classmethod
    def of(cls, model: Model) -> "OrdinaryText":
        # Enough tokens to measure a rise to about half a percent, or what a second allows.
        tokens = int(np.clip(1e11 / count_parameters(model.config), 1024, 8192))
        window = min(_WINDOW, model.config.context)
        with contextlib.suppress(TfmError, OSError):  # such as a run that was shared without data/
            if found := _from_earlier_runs(model, window, tokens):
                return found
        ids = np.array(model.tokenizer.frame(model.tokenizer.encode(_PASSAGE)))
        return cls("a passage of everyday English", _windows(ids, window, tokens))

    @classmethod
    def read(cls, folder: Path) -> "OrdinaryText":
        return read_stored(folder, FILE, lambda content: cls(**content))

    def write(self, folder: Path) -> None:
        write_stored(folder, FILE, vars(self))


def _from_earlier_runs(model: Model, window: int, tokens: int) -> OrdinaryText | None:
    """Go back along --from, to the run that read running text or that began from nothing."""
    name, vocabulary = model.name, model.tokenizer.backend.get_vocab()
    for _ in range(_MOST_ANCESTORS):
        folder = Path(split_checkpoint(name)[0]).expanduser()
        if not (folder.is_dir() and is_run(folder)):
            return None
        config = layout.read_config(folder)
        if layout.read_tokenizer(folder, config).backend.get_vocab() != vocabulary:
            return None
        if (folder / layout.DATA / FILE).is_file():
            return OrdinaryText.read(folder)
        record = Record.of(folder, config)
        if record.objective == "text":
            rows = _windows(read_tokens(folder, "valid"), window, tokens)
            return OrdinaryText(f"the held-out text of {folder.name}", rows)
        if record.recipe.start_from is None:
            valid = Examples.read(folder, "valid")
            numbers = spread(len(valid), len(valid) * tokens // len(valid.tokens))
            rows = [valid.row(number) for number in numbers]
            return OrdinaryText(f"the held-out {record.data.noun}s of {folder.name}", rows)
        # A relative path was typed in some other folder, which is likely the one above the run.
        beside = folder.parent / Path(record.recipe.start_from).name
        name = record.recipe.start_from
        name = name if Path(split_checkpoint(name)[0]).exists() else str(beside)
    return None


def _windows(ids: np.ndarray, window: int, tokens: int) -> list[Row]:
    starts = spread(max(1, (len(ids) - 1) // window), tokens // window) * window
    rows = (ids[start : start + window + 1].tolist() for start in starts)
    return [(row, [True] * len(row)) for row in rows]
