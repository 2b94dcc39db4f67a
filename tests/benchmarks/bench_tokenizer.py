"""Training and encoding beside bare `tokenizers`; then time and memory on large corpora.

    python -m tests.benchmarks.bench_tokenizer DATA [--megabytes 100 1000]

DATA holds shakespeare/train.txt. The larger texts are generated in a temporary folder.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import tokenizers

from tests.benchmarks.measuring import row, table, usage
from tfm.tokenizer.bpe import END_OF_TEXT, train_bpe
from tfm.tokenizer.corpus import Corpus, encode_chunks

VOCAB_SIZE = 8192
MB = 1_000_000


def write_prose(path, size):
    """Invented words with Zipf's frequencies, so that new ones keep coming as in real text."""
    random = np.random.default_rng(0)
    syllables = np.array(
        [c + v for c in "bcdfghklmnprstvw" for v in ("a", "e", "i", "o", "u", "ou")]
    )
    lengths = 1 + np.log10(np.arange(1, 2_000_001)).astype(int) * 2 // 3
    picks = random.choice(syllables, (len(lengths), lengths.max())).tolist()
    words = np.array(["".join(p[:n]) for p, n in zip(picks, lengths, strict=True)], dtype=object)
    ends = np.array([" "] * 17 + [", ", ". ", ".\n"], dtype=object)
    with path.open("w", newline="\n") as file:
        while (left := size - file.tell()) > 0:
            ranks = (len(words) ** random.random(200_000)).astype(int) - 1
            file.write("".join(words[ranks] + random.choice(ends, len(ranks)))[:left])


def write_dna(path, size):
    letters = np.frombuffer(b"ACGT", np.uint8)
    path.write_bytes(np.random.default_rng(0).choice(letters, size).tobytes())


def write_chinese(path, size):
    ranks = (3000 ** np.random.default_rng(0).random(size // 3)).astype("<u2")
    path.write_bytes((ranks + 0x4E00).tobytes().decode("utf-16-le").encode())


def bare_train(path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[END_OF_TEXT],
        show_progress=False,
    )
    backend.train([str(path)], trainer)
    return backend


def bare_encode(backend, path):
    """The library at its best: its fastest call, on all cores, with pieces of a good size."""
    with path.open(encoding="utf-8") as file:
        pieces = ["".join(lines) for lines in iter(lambda: file.readlines(1 << 16), [])]
    encodings = backend.encode_batch_fast(pieces, add_special_tokens=False)
    return sum(len(np.array(encoding.ids, dtype=np.int32)) for encoding in encodings)


def our_train(path):
    return train_bpe((chunk.text for chunk in Corpus([path]).chunks()), VOCAB_SIZE)


def our_encode(tokenizer, path):
    return sum(map(len, encode_chunks(tokenizer, Corpus([path]).chunks())))


def race(ours, bare, repeats):
    """Median seconds of each, taking turns so that a drifting machine slows both alike."""
    times = [[], []]
    for _ in range(repeats):
        for record, action in zip(times, (ours, bare), strict=True):
            started = time.perf_counter()
            action()
            record.append(time.perf_counter() - started)
    return map(statistics.median, times)


def compare(name, path, repeats):
    tokenizer = our_train(path)
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    tasks = {
        "train": (lambda: our_train(path), lambda: bare_train(path)),
        "encode": (lambda: our_encode(tokenizer, path), lambda: bare_encode(backend, path)),
    }
    for task, actions in tasks.items():
        ours, bare = race(*actions, repeats)
        row(name, task, f"{ours:.2f} s", f"{bare:.2f} s", f"{ours / bare:.2f}")


def measure(name, write, megabytes, folder):
    """A whole `tfm train` of one step: the split, the tokenizer, and every id stored."""
    write(path := folder / "large.txt", megabytes * MB)
    tiny = ("--steps", 1, "--layers", 1, "--width", 64, "--vocab-size", VOCAB_SIZE)
    _, seconds, peak = usage("train", path, "-o", folder / "run", "--force", *tiny)
    cells = f"{seconds:.0f} s", f"{seconds / megabytes:.2f}", f"{peak / MB:,.0f} MB"
    row(f"{name}, {megabytes:,} MB", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000], help="of prose")
    parser.add_argument("--unspaced", type=int, default=50, help="MB of DNA and of Chinese, or 0")
    parser.add_argument("--race", type=int, default=10, help="MB of prose beside tokenizers")
    parser.add_argument("--repeats", type=int, default=3, help="of the race, or 0")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.repeats:
            table("Text", "Task", "tfm", "tokenizers", "Ratio")
            compare("Tiny Shakespeare", arguments.data / "shakespeare/train.txt", arguments.repeats)
            write_prose(prose := folder / "race.txt", arguments.race * MB)
            compare(f"Generated prose, {arguments.race} MB", prose, arguments.repeats)
        table("Corpus", "Processor time", "Seconds per MB", "Peak memory")
        for megabytes in arguments.megabytes:
            measure("Generated prose", write_prose, megabytes, folder)
        if arguments.unspaced:
            measure("ACGT on one line", write_dna, arguments.unspaced, folder)
            measure("Chinese without spaces", write_chinese, arguments.unspaced, folder)


if __name__ == "__main__":
    main()
