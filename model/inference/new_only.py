"""--new-only: draw samples until there are enough that the training data does not hold."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tfm.model.inference.completion import Completion, StopStrings
from tfm.model.inference.novelty import training_tokens
from tfm.model.inference.openings import learned_conversations, learned_documents
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import SPLITS
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify

TRIES_PER_SAMPLE = 50  # enough for a model that recites nineteen items in twenty
FEWEST_TRIES = 500

_RECITED, _REPEATED, _CUT = "in the training data", "repeated or empty", "cut by --max-tokens"


class NewOnly:
    """Keeps the samples that are whole, no document of the run's data, and no repeat."""

    def __init__(self, model: Model, stops: Sequence[str] | None) -> None:
        self.known = set[int]()  # hashes, so that a large corpus need not fit in memory
        for document in _documents(model):
            # A sample that recites a document is cut by --stop, so the document is too.
            until_stop = StopStrings(stops or ()).push(document)
            self.known |= {hash(document.strip()), hash(until_stop.strip())}

    def keep(
        self, prompt: str, draws: Iterable[Completion], wanted: int, inform: Notify, warn: Notify
    ) -> list[Completion]:
        kept: dict[str, Completion] = {}
        dropped = Counter({_RECITED: 0})
        limit = max(FEWEST_TRIES, TRIES_PER_SAMPLE * wanted)
        for draw in itertools.islice(draws, limit):
            item = (prompt + draw.text).strip()
            if draw.stop_reason == "length":  # it may be the start of a recited document
                dropped[_CUT] += 1
            elif hash(item) in self.known:
                dropped[_RECITED] += 1
            elif not item or item in kept:
                dropped[_REPEATED] += 1
            else:
                kept[item] = draw
                if len(kept) == wanted:
                    break
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
        tries = dropped.total() + len(kept)
        summary = f"Dropped {dropped.total():,} of {tries:,} samples: {reasons}."
        if len(kept) == wanted:
            inform(f"{summary} The limit was {limit:,} tries.")
            return list(kept.values())
        mostly_cut = 2 * dropped[_CUT] > dropped.total()
        remedy = "--max-tokens" if mostly_cut else "--temperature, or train for less time"
        message = (
            f"Found {len(kept):,} of {wanted:,} new items in the limit of {limit:,} tries. "
            f"{summary} Raise {remedy}."
        )
        if not kept:
            raise TfmError(message)
        warn(message)
        return list(kept.values())


def _documents(model: Model) -> Iterator[str]:
    """The run's training and validation documents."""
    corpora = [training_tokens(model, "--new-only", split) for split in SPLITS]
    if learned_conversations(model) or not learned_documents(model):
        learned = "conversations" if learned_conversations(model) else "one long text"
        raise TfmError(
            f"--new-only compares samples with the items of a list or a table, and "
            f"{model.name} learned {learned}. To see what it recites, give --copied."
        )
    tokenizer = model.tokenizer
    for tokens in corpora:  # a start token, and then documents that each have an end token
        ends = (tokens[1:] == tokenizer.specials.eos).nonzero()[0] + 1
        for before, end in itertools.pairwise([0, *ends.tolist(), len(tokens)]):
            yield tokenizer.decode(tokens[before + 1 : end].tolist(), skip_special=True)
