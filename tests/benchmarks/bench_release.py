"""This checkout beside release 2, taken from git: bits per byte in equal time, and decoding."""

import contextlib
import functools
import io
import os
import statistics
import subprocess
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from tests.benchmarks.bench_training import other_texts
from tests.benchmarks.measuring import arguments, row, table, tfm_json, timed
from tests.support.pretrained import GPT2, SMOL

RELEASE = "7e1f148"


def unpack(commit, folder):
    """Lay the commit out as tfm is installed, and return a context in which commands run it."""
    command = ["git", "archive", "--prefix=tfm/", commit, "cli", "model", "tokenizer"]
    archive = subprocess.run(command, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")

    def running():
        return mock.patch.dict(os.environ, PYTHONPATH=str(folder))

    with running():
        assert str(folder) in timed("-c", "import tfm.cli; print(tfm.cli.__file__)")[1]
    return running


def bits_per_byte(files, seconds, seed):
    train, valid = files
    with tempfile.TemporaryDirectory() as run:
        tfm_json("train", train, "--valid", valid, "--time", seconds, "--seed", seed, "-o", run)
        return tfm_json("evaluate", run, valid)[1]["bits_per_byte"]


def decoding(name, *flags):
    command = ("generate", name, "Once upon a time", "--temperature", 0, "--max-tokens", 128)
    return tfm_json(*command, *flags)[1]["tokens_per_second"]


def main():
    parser = arguments(__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=30, help="For each training.")
    asked = parser.parse_args()
    jobs = {
        "SmolLM2-135M, tokens a second": lambda turn: decoding(SMOL),
        "The same in int8": lambda turn: decoding(SMOL, "--quantize", "int8"),
        "GPT-2, tokens a second": lambda turn: decoding(GPT2),
    }
    table(f"Median of {asked.turns}", "Release 2", "This checkout")
    with tempfile.TemporaryDirectory() as folder:
        shakespeare = [asked.data / "shakespeare" / f"{split}.txt" for split in ("train", "valid")]
        for text, files in [("Shakespeare", shakespeare), *other_texts(Path(folder))]:
            name = f"{text}, bits per byte in {asked.seconds} s"
            jobs[name] = functools.partial(bits_per_byte, files, asked.seconds)
        versions = {unpack(RELEASE, folder): [], contextlib.nullcontext: []}
        for name, job in jobs.items():
            for turn in range(asked.turns):
                for running, results in versions.items():
                    with running():
                        results.append(job(turn))
            row(name, *(f"{statistics.median(r[-asked.turns :]):.4g}" for r in versions.values()))


if __name__ == "__main__":
    main()
