"""The process in which answers are checked; `checker` starts it, and they talk in lines of JSON.

It sends null when it is ready. For each answer that it gets, it sends null once the answer's file
has run, and then the verdict.
"""

import dataclasses
import faulthandler
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from tfm.model.exercises.chapters import EXERCISES
from tfm.model.exercises.check import check
from tfm.model.exercises.running import Failure, Program


def serve(scratch: str, seconds: float) -> None:
    # A learner's print() or input() must not reach the pipes.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    os.chdir(scratch)
    torch.set_num_threads(1)
    # When the process crashes or is stuck, faulthandler writes down the line where that happened.
    last_words = os.open("stack.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    faulthandler.enable(last_words)

    def send(value: Any) -> None:
        replies.write(json.dumps(value).encode() + b"\n")

    send(None)
    programs: dict[str, Program] = {}
    for line in requests:
        name, file, text, version = json.loads(line)
        faulthandler.dump_traceback_later(seconds, file=last_words, exit=True)
        try:
            if version not in programs:
                programs = {version: Program(Path(file), text)}
            send(None)
            verdict = check(EXERCISES[name], programs[version])
        except Failure as failure:
            verdict = failure.verdict(name, Path(file))
        faulthandler.cancel_dump_traceback_later()
        send(dataclasses.asdict(verdict))


if __name__ == "__main__":
    serve(sys.argv[1], float(sys.argv[2]))
