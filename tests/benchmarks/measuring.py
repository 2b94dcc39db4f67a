"""What the training benchmarks share."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

# A child's peak counts its parent's memory too, so a small process stands in between.
_WATCH = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "tfm.cli", *sys.argv[1:]], stdout=sys.stderr, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="The folder with shakespeare/ and multi30k/.")
    return parser


def timed(*command):
    """The whole process's seconds, and what it printed."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return time.perf_counter() - began, done.stdout


def tfm_json(*command):
    seconds, printed = timed("-m", "tfm.cli", *command, "--json")
    return seconds, json.loads(printed)


def usage(*command):
    """A tfm command's seconds on the clock, seconds of processor time, and peak bytes."""
    seconds, printed = timed("-c", _WATCH, *command)
    return seconds, *map(float, printed.split())


def table(*header):
    """Start a Markdown table, whose rows are printed as they are measured."""
    print()
    row(*header)
    row(*["---"] * len(header))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
