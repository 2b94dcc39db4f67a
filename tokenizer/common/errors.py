"""The errors that tfm raises on purpose. Each message names the cause and the remedy.

They live here because `tokenizer` is the one package that every other may import.
"""

import difflib
from collections.abc import Iterable

_MOST_LISTED = 20  # choices; more would bury the message


class TfmError(Exception):
    """Something the user can put right: a bad file, a missing model, a full disk."""


class UsageError(TfmError):
    """An argument or a setting that is wrong in itself, whatever the files hold."""


class NotTextError(TfmError):
    """A file that holds neither text nor records. In a folder, such a file is skipped."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the known name that is nearest to a mistyped one.

    >>> did_you_mean("layer", ["layers", "width"])
    "Did you mean 'layers'?"
    >>> did_you_mean("cosine", ["linear", "constant"])
    'Choose from: constant, linear.'
    """
    choices = sorted(known)
    # One wrong letter in three is a slip. At 0.5, "cosine" would be taken for "linear".
    if nearest := difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.65):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if len(choices) <= _MOST_LISTED else "See --help."
