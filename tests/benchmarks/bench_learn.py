"""Seconds from saving an answer to seeing its verdict under `tfm learn --watch`.

python -m tests.benchmarks.bench_learn
"""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.benchmarks.measuring import row, table
from tests.support.training import spawn
from tfm.model.exercises.chapters import EXERCISES
from tfm.model.exercises.syllabus import file_name
from tfm.model.exercises.texts import solution

LOOPS = Path(__file__).parent.parent / "model" / "exercises" / "with_loops.py"


def answers(exercise):
    """Each kind of answer, with the status that it must get."""
    head = f"def {exercise.name}({', '.join(exercise.parameters)}):\n    "
    known = (
        "from tfm.model.exercises.chapters import EXERCISES\n"
        "from tfm.model.exercises.exercise import Attempt\n"
        f"{head}return EXERCISES[{exercise.name!r}].imitate("
        f"Attempt({[*exercise.mistakes][-1]!r}), {', '.join(exercise.parameters)})\n"
    )
    yield "The solution", solution(exercise), "passed"
    yield "Right, in Python loops", LOOPS.read_text(encoding="utf-8"), "passed"
    yield "A known mistake", known, "failed"
    yield "An unknown mistake", f"{head}return {exercise.parameters[0]} * 2\n", "failed"
    yield "An exception", f"{head}return undefined\n", "failed"


def main():
    seconds = {}
    with tempfile.TemporaryDirectory() as temporary:
        course, draft = Path(temporary, "course"), Path(temporary, "draft")
        process = spawn("learn", course, "--watch", "--json", stderr=subprocess.DEVNULL)

        def save(name, text):
            draft.write_text(text, encoding="utf-8")
            began = time.perf_counter()
            draft.replace(course / file_name(name))
            shown = json.loads(process.stdout.readline())["exercises"]
            return time.perf_counter() - began, {e["name"]: e["status"] for e in shown}[name]

        try:
            process.stdout.readline()
            time.sleep(5)  # the learner reads the first exercise, while torch is imported
            for name, exercise in EXERCISES.items():
                for kind, text, expected in answers(exercise):
                    taken, status = save(name, text)
                    assert status == expected, (name, kind)
                    seconds.setdefault(kind, {})[name] = taken
        finally:
            process.terminate()
    table("Answer", "Median (s)", "Slowest (s)", "Slowest exercise")
    for kind, times in seconds.items():
        slowest = max(times, key=times.get)
        row(kind, f"{statistics.median(times.values()):.2f}", f"{times[slowest]:.2f}", slowest)


if __name__ == "__main__":
    main()
