"""How soon GPT-2's overview appears, beside transformers; and the memory for one head.

python -m tests.benchmarks.bench_attention [--repeats 5]
"""

import argparse
import statistics
import subprocess
import sys
import time

from tfm.model.storage.locate import load_tokenizer, locate

MODEL = "openai-community/gpt2"
SENTENCE = "The grass was tall and it needed cutting, but the mower was old and it would not start."
LONG = 1024

# The peer gets the folder, which spares it asking the hub, and skips the language-model head.
TRANSFORMERS = """
import sys, torch
from transformers import AutoModel, AutoTokenizer
model = AutoModel.from_pretrained(sys.argv[1], attn_implementation="eager")
inputs = AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt")
with torch.inference_mode():
    assert len(model(**inputs, output_attentions=True).attentions) == 12
"""
TFM = "from tfm.cli.app import main; main()"
# Each process reports its own peak, in kilobytes on Linux and in bytes on macOS.
REPORT_PEAK = """
import atexit, resource, sys
unit = 1 if sys.platform == "darwin" else 1024
atexit.register(
    lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, file=sys.stderr)
)
"""


def measure(program, *arguments):
    """The whole process's seconds and peak megabytes."""
    command = [sys.executable, "-c", REPORT_PEAK + program, *map(str, arguments)]
    started = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    return time.perf_counter() - started, int(done.stderr.split()[-1]) / 1e6


def explain(*arguments):
    return measure(TFM, "explain-attention", MODEL, *arguments, "--device", "cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="Not needed by this benchmark.")
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    folder, tokenizer = locate(MODEL), load_tokenizer(MODEL)
    long_text = tokenizer.decode(tokenizer.encode(f" {SENTENCE}" * 60)[:LONG])
    assert len(tokenizer.encode(long_text)) == LONG

    # They take turns, so that a drifting machine slows both alike. The first round warms the disk.
    rounds = [
        (explain(SENTENCE)[0], measure(TRANSFORMERS, folder, SENTENCE)[0])
        for _ in range(repeats + 1)
    ]
    ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
    print("| GPT-2, one sentence, whole process | Seconds |\n| --- | --- |")
    print(f"| tfm explain-attention: the overview, drawn | {ours:.2f} |")
    print(f"| transformers: load and return attentions | {theirs:.2f} |\n")

    print(f"| Peak memory | One sentence | {LONG:,} tokens | More |\n| --- | --- | --- | --- |")
    programs = {
        "tfm, head 11.5 drawn": lambda text: explain(text, "--head", "11.5"),
        "tfm, head 11.5 as JSON": lambda text: explain(text, "--head", "11.5", "--json"),
        "transformers, which returns every head": lambda text: measure(TRANSFORMERS, folder, text),
    }
    for name, program in programs.items():
        short, long = (program(text)[1] for text in (SENTENCE, long_text))
        print(f"| {name} | {short:,.0f} MB | {long:,.0f} MB | {long - short:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
