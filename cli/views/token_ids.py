"""Ids and decoded text for a pipe, a part at a time, so that any length will do."""

import json
import tempfile
from collections.abc import Iterable, Iterator

from tfm.tokenizer.common.limits import MB
from tfm.tokenizer.stream import TextStream
from tfm.tokenizer.tokenizer import Tokenizer


def as_line(batches: Iterable[list[int]]) -> Iterator[str]:
    """All the ids in one line, with spaces between them."""
    for number, ids in enumerate(filter(None, batches)):
        yield (" " if number > 0 else "") + " ".join(map(str, ids))
    yield "\n"


def as_json(tokenizer: Tokenizer, batches: Iterable[list[int]]) -> Iterator[str]:
    """One JSON object. The labels come after all the ids, so they wait in a temporary file."""
    with tempfile.SpooledTemporaryFile(16 * MB, mode="w+", encoding="ascii") as labels:
        start = '{"ids": ['
        for number, ids in enumerate(filter(None, batches)):
            comma = ", " if number > 0 else ""
            yield start + comma + json.dumps(ids)[1:-1]
            labels.write(comma + json.dumps(tokenizer.labels(ids, continues=number > 0))[1:-1])
            start = ""
        yield start + '], "tokens": ['
        labels.seek(0)
        yield from iter(lambda: labels.read(MB), "")
        yield "]}\n"


def as_text(tokenizer: Tokenizer, batches: Iterable[list[int]]) -> Iterator[str]:
    stream = TextStream(tokenizer)
    for ids in batches:
        yield "".join(map(stream.push, ids))
    yield stream.flush()
