"""The errors that tfm raises on purpose. Each message names the cause and the remedy.

They live here because `tokenizer` is the one package that every other may import.
"""

import difflib
from collections.abc import Iterable


class TfmError(Exception):
    """Something the user can put right: a bad file, a missing model, a full disk."""


class UsageError(TfmError):
    """An argument or a setting that is wrong in itself, whatever the files hold."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the known name that is nearest to a mistyped one.

    >>> did_you_mean("layer", ["layers", "width"])
    "Did you mean 'layers'?"
    """
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
