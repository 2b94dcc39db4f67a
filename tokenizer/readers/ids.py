"""Reading token ids that a user typed or piped in."""

import re
from collections.abc import Iterator

from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.readers.source import Source


def read_ids(typed: str, vocab_size: int) -> Iterator[list[int]]:
    """Ids between spaces or commas, so that "[1, 2, 3]" works too. "-" is standard input."""

    def to_id(word: str) -> int:
        if word.isdecimal() and len(word) < 10 and int(word) < vocab_size:
            return int(word)
        raise UsageError(
            f"'{word[:40]}' is not an id of this tokenizer. Give whole numbers from 0 to "
            f"{vocab_size - 1}, separated by spaces."
        )

    rest = ""
    for block in Source("-").blocks() if typed == "-" else [typed + " "]:
        *words, rest = re.split(r"[\s,\[\]]+", rest + block)
        if len(rest) > 10:  # no id is that long, so refuse it before it can grow
            words.append(rest)
        yield [to_id(word) for word in words if word]
    yield [to_id(rest)] if rest else []
