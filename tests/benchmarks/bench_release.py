"""This checkout beside release 2, taken from git: bits per byte in 120 s, and decoding."""

import contextlib
import io
import os
import statistics
import subprocess
import tarfile
import tempfile
from unittest import mock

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


def bits_per_byte(data, seed):
    train, valid = (data / "shakespeare" / f"{split}.txt" for split in ("train", "valid"))
    with tempfile.TemporaryDirectory() as run:
        tfm_json("train", train, "--valid", valid, "--time", "120s", "--seed", seed, "-o", run)
        return tfm_json("evaluate", run, valid)[1]["bits_per_byte"]


def decoding(name, *flags):
    command = ("generate", name, "Once upon a time", "--temperature", 0, "--max-tokens", 128)
    return tfm_json(*command, *flags)[1]["tokens_per_second"]


def main():
    parser = arguments(__doc__)
    parser.add_argument("--turns", type=int, default=3)
    asked = parser.parse_args()
    jobs = {
        "Bits per byte in 120 s": lambda turn: bits_per_byte(asked.data, seed=turn),
        "SmolLM2-135M, tokens a second": lambda turn: decoding(SMOL),
        "The same in int8": lambda turn: decoding(SMOL, "--quantize", "int8"),
        "GPT-2, tokens a second": lambda turn: decoding(GPT2),
    }
    table(f"Median of {asked.turns}", "Release 2", "This checkout")
    with tempfile.TemporaryDirectory() as folder:
        versions = {unpack(RELEASE, folder): [], contextlib.nullcontext: []}
        for name, job in jobs.items():
            for turn in range(asked.turns):
                for running, results in versions.items():
                    with running():
                        results.append(job(turn))
            row(name, *(f"{statistics.median(r[-asked.turns :]):.4g}" for r in versions.values()))


if __name__ == "__main__":
    main()
