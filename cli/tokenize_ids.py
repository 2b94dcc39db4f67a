"""Ids to and from a pipe for `tfm tokenize`, a part at a time, so that any length will do."""

import json
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator

from tfm.cli.console import write, write_json
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.limits import MB
from tfm.tokenizer.readers.source import Source
from tfm.tokenizer.stream import TextStream
from tfm.tokenizer.tokenizer import Tokenizer


def write_ids(batches: Iterable[list[int]]) -> None:
    for number, ids in enumerate(filter(None, batches)):
        write(" " * (number > 0) + " ".join(map(str, ids)))
    write("\n")


def write_json_in_parts(tokenizer: Tokenizer, batches: Iterable[list[int]]) -> None:
    """One JSON object, without ever holding all of it: the labels wait on disk for their turn."""
    with tempfile.SpooledTemporaryFile(16 * MB, mode="w+", encoding="ascii") as labels:
        start = '{"ids": ['
        for number, ids in enumerate(filter(None, batches)):
            comma = ", " * (number > 0)
            write(start + comma + json.dumps(ids)[1:-1])
            labels.write(comma + json.dumps(tokenizer.labels(ids, continues=number > 0))[1:-1])
            start = ""
        write(start + '], "tokens": [')
        labels.seek(0)
        while part := labels.read(MB):
            write(part)
        write("]}\n")


def write_decoded(tokenizer: Tokenizer, typed: str, as_json: bool) -> None:
    ids = _parse_ids(Source("-").blocks() if typed == "-" else [typed + " "], tokenizer.vocab_size)
    if as_json:
        every = [id for part in ids for id in part]
        write_json(
            {"ids": every, "tokens": tokenizer.labels(every), "text": tokenizer.decode(every)}
        )
        return
    stream = TextStream(tokenizer)
    for part in ids:
        write("".join(map(stream.push, part)))
    write(stream.flush() + "\n" * sys.stdout.isatty())  # a pipe gets exactly the text


def _parse_ids(blocks: Iterable[str], vocab_size: int) -> Iterator[list[int]]:
    """Ids between spaces or commas, so that a pasted "[1, 2, 3]" works too."""

    def to_id(word: str) -> int:
        if word.isdecimal() and len(word) < 10 and int(word) < vocab_size:
            return int(word)
        raise UsageError(
            f"'{word[:40]}' is not an id of this tokenizer. Give whole numbers from 0 to "
            f"{vocab_size - 1}, separated by spaces."
        )

    rest = ""
    for block in blocks:
        *words, rest = re.split(r"[\s,\[\]]+", rest + block)
        if len(rest) > 10:  # no id is that long, so refuse it before it can grow
            words.append(rest)
        yield [to_id(word) for word in words if word]
    yield [to_id(rest)] if rest else []
