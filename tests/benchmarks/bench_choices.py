"""GPT-2 on ARC-Easy in float32, beside lm-eval, which reads the same file through a local task."""

import argparse
import json
import tempfile
from pathlib import Path

from tests.benchmarks.measuring import row, table, timed

MODEL = "openai-community/gpt2"
# Each program prints its seconds of scoring, both accuracies, and every choice's log-probability.
TFM = """
import json, sys, time
from tfm.model import api
model = api.load(sys.argv[1], "cpu")
began = time.perf_counter()
scores = api.evaluate(model, sys.argv[2])
figures = [scores[name] for name in ("accuracy", "accuracy_norm", "log_probabilities")]
print(json.dumps([time.perf_counter() - began, *figures]))
"""
LM_EVAL = r"""
import json, sys, time
sys.path[:0] = sys.argv[3:]
import datasets
from lm_eval import evaluate
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
model = HFLM(sys.argv[1], device="cpu", dtype="float32", batch_size=32)
records = datasets.Dataset.from_list([json.loads(line) for line in open(sys.argv[2])])
task = ConfigurableTask(config={
    "task": "arc", "custom_dataset": lambda **_: {"test": records}, "test_split": "test",
    "output_type": "multiple_choice", "doc_to_text": "{{query}}\nAnswer:",
    "doc_to_choice": "choices", "doc_to_target": "gold", "num_fewshot": 0,
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
})
task.set_fewshot_seed(0)
began = time.perf_counter()
found = evaluate(model, {"arc": task}, bootstrap_iters=0)
seconds, figures = time.perf_counter() - began, found["results"]["arc"]
samples = sorted(found["samples"]["arc"], key=lambda sample: sample["doc_id"])
sums = [[float(total) for total, _ in sample["filtered_resps"]] for sample in samples]
print(json.dumps([seconds, figures["acc,none"], figures["acc_norm,none"], sums]))
"""


def measure(name, program, *arguments):
    whole, printed = timed("-c", program, MODEL, *arguments)
    seconds, accuracy, normalised, sums = json.loads(printed.splitlines()[-1])
    row(name, len(sums), f"{accuracy:.2%}", f"{normalised:.2%}", f"{seconds:.1f}", f"{whole:.1f}")
    return [total for question in sums for total in question]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder with arc-easy.jsonl.")
    parser.add_argument("--every", type=int, default=1, help="Take only every Nth question.")
    parser.add_argument("--peer", help="A folder with lm-eval. Without it, only tfm is measured.")
    asked = parser.parse_args()
    lines = (asked.data / "arc-easy.jsonl").read_text(encoding="utf-8").splitlines()
    table("Program", "Questions", "accuracy", "accuracy_norm", "Seconds scoring", "In all")
    with tempfile.TemporaryDirectory() as scratch:
        questions = Path(scratch) / "questions.jsonl"
        questions.write_text("\n".join(lines[:: asked.every]), encoding="utf-8")
        ours = measure("tfm", TFM, questions)
        if asked.peer:
            theirs = measure("lm-eval", LM_EVAL, questions, asked.peer)
            gap = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
            print(f"\nThe log-probabilities differ by at most {gap:.1e}.")


if __name__ == "__main__":
    main()
