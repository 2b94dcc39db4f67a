"""`tfm --help` beside importing torch, each the median of ten processes that take turns."""

import statistics

from tests.benchmarks.measuring import row, table, timed


def main():
    commands = (("-m", "tfm.cli", "--help"), ("-c", "import torch"))
    rounds = [[timed(*command)[0] for command in commands] for _ in range(10)]
    ours, torch = map(statistics.median, zip(*rounds, strict=True))
    table("tfm --help", "import torch", "Ratio")
    row(f"{ours:.2f} s", f"{torch:.2f} s", f"{ours / torch:.2f}")


if __name__ == "__main__":
    main()
