"""Time and peak memory of whole commands, at a usual size and at ten times that."""

import gzip
import json
import tempfile
from pathlib import Path

from tests.benchmarks.bench_tokenizer import write_prose
from tests.benchmarks.measuring import row, table, usage
from tests.support.models import tiny_run


def measure(*arguments):
    seconds, _, peak = usage(*arguments)
    return f"{seconds:.1f} s, {peak / 1e6:,.0f} MB"


def cases(folder, scale):
    """Each is a name, and the command that meets that size."""
    write_prose(prose := folder / "prose.txt", scale * 1_000_000)
    text = prose.read_text()
    (packed := folder / "prose.txt.gz").write_bytes(gzip.compress(text.encode(), 1))
    (record := folder / "record.jsonl").write_text(json.dumps({"text": text}))
    (small := folder / "small.txt").write_text(text[:1_000_000])
    lines = [text[at : at + 30].replace("\n", " ") for at in range(0, scale * 900_000, 30)]
    (pairs := folder / "pairs.tsv").write_text(
        "source\ttarget\n" + "".join(f"{s}\t{s}\n" for s in lines)
    )
    wide = tiny_run(folder / "wide", context=2048)
    tokenize = ("tokenize", "-o", folder / "tokenizer.json", "--force")
    train = ("train", "-o", folder / "run", "--force", "--steps", 1)
    yield "A gzip corpus, 1 MB", (*train, packed)
    yield "One line of JSON, 1 MB", (*tokenize, record)
    yield "Pairs, 30,000", (*train, "--pairs", pairs)
    yield "Vocabulary, 8,000", (*tokenize, prose, "--vocab-size", scale * 8000)
    yield "Model, 2.6M parameters", (*train, small, "--width", 256, "--layers", 4 * scale)
    yield "Text to explain, 200 characters", ("explain-attention", wide, text[: 200 * scale])


def main():
    with tempfile.TemporaryDirectory() as scratch:
        found = [
            {name: measure(*command) for name, command in cases(Path(scratch), n)} for n in (1, 10)
        ]
    table("Usual size", "At that size", "At ten times")
    for name in found[0]:
        row(name, *(results[name] for results in found))


if __name__ == "__main__":
    main()
