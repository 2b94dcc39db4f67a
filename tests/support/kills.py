"""Kill a training at a random moment, recover as a user would, and compare the outcome."""

import random
import time

from tests.support.training import TINY_TEXT, same_files, spawn, wait_for

# A save after every step makes most moments fall inside one.
SETTINGS = (*TINY_TEXT, "--steps", 30, "--eval-every", 1, "--dropout", 0.1, "--threads", 1)


def train_whole(text, run):
    """Returns the seconds from claiming the folder to the last save."""
    process = spawn("train", text, "-o", run, *SETTINGS)
    wait_for(run, process)
    began = time.time()
    assert process.communicate() and process.returncode == 0
    return (run / "checkpoint.safetensors").stat().st_mtime - began


def survives_kill(text, run, whole, seconds, seed, tfm):
    """Returns what the kill hit, and whether the run ended with the same weights as `whole`."""
    process = spawn("train", text, "-o", run, *SETTINGS)
    wait_for(run, process)
    time.sleep(random.Random(seed).uniform(0, seconds))
    process.kill()
    process.communicate()
    saving = any(run.glob(".tfm-partial-*"))
    if (run / "checkpoint.safetensors").exists():
        hit = "during a save" if saving else "between saves"
        code, errors = tfm("train", "--resume", run)
        if "has finished" in errors:
            hit, code = "after the last save", 0
    else:
        hit = "before the first checkpoint"
        code, _ = tfm("train", text, "-o", run, *SETTINGS)
    return hit, code == 0 and same_files(run, whole) and not any(run.glob(".tfm-partial-*"))
