"""SIGKILL at 50 seeded moments of a training. Each must end with the uninterrupted weights."""

import collections
import contextlib
import io
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.measuring import row, table
from tests.support import kills
from tests.support.training import write_text
from tfm.cli import app


def tfm(*arguments):
    code, printed = 0, io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            app.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
    return code, printed.getvalue()


def main():
    outcomes = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        text, whole = write_text(Path(scratch)), Path(scratch, "whole")
        seconds = kills.train_whole(text, whole)
        for seed in range(50):
            hit, survived = kills.survives_kill(
                text, Path(scratch, str(seed)), whole, seconds, seed, tfm
            )
            outcomes[hit].append(survived)
    table("The kill came", "Times", "Survived")
    for hit, results in sorted(outcomes.items()):
        row(hit, len(results), sum(results))
    sys.exit(not all(map(all, outcomes.values())))


if __name__ == "__main__":
    main()
