"""Patching GPT-2's 144 heads against TransformerLens, and two published circuits.

TransformerLens pins its own version of transformers, so give it an environment of its own:

    python -m venv lens && lens/bin/pip install transformer-lens
    python -m tests.benchmarks.bench_prediction --peer lens/bin/python
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.measuring import row, table, usage
from tests.support import prompt_pairs

MODEL = "openai-community/gpt2"


def tfm_patching():
    import torch

    from tfm.model import api
    from tfm.model.inspection.forward import frozen_with_kernels
    from tfm.model.inspection.prediction.case import read_case
    from tfm.model.inspection.prediction.patching import TermPatches
    from tfm.model.inspection.settings import TextSettings

    torch.set_grad_enabled(False)
    model = frozen_with_kernels(api.load(MODEL, "cpu"))

    def patch():
        case = read_case(
            model, prompt_pairs.TEXT, TextSettings(), "Mary", "John", prompt_pairs.COMPARE
        )
        patches = TermPatches(model, case.terms[0])
        return (patches.heads() / (case.score - patches.patcher.unpatched)).tolist()

    return patch


def transformer_lens_patching():
    import torch
    from transformer_lens import patching
    from transformer_lens.model_bridge import TransformerBridge

    torch.set_grad_enabled(False)
    model = TransformerBridge.boot_transformers("gpt2", device="cpu").eval()
    texts = prompt_pairs.TEXT, prompt_pairs.COMPARE
    text, compare = (model.to_tokens(x, prepend_bos=False) for x in texts)
    mary, john = (model.to_single_token(name) for name in (" Mary", " John"))

    def difference(logits):
        return logits[0, -1, mary] - logits[0, -1, john]

    def patch():
        logits, cache = model.run_with_cache(text)
        high, low = difference(logits), difference(model(compare))
        patched = patching.get_act_patch_attn_head_out_all_pos(model, compare, cache, difference)
        return ((patched - low) / (high - low)).flatten().tolist()

    return patch


ENGINES = {"tfm": tfm_patching, "TransformerLens": transformer_lens_patching}


def time_engine(name, repeats):
    """Runs in a process of its own. Loading is not timed; tokenizing and the clean runs are."""
    patch, seconds = ENGINES[name](), []
    for _ in range(repeats):
        began = time.perf_counter()
        shares = patch()
        seconds.append(time.perf_counter() - began)
    print(json.dumps([statistics.median(seconds), shares]))


def race(peer, repeats):
    def measure(name, python):
        command = [python, "-m", __spec__.name, "--engine", name, "--repeats", str(repeats)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        seconds, shares = json.loads(done.stdout.splitlines()[-1])
        row(name, f"{seconds:.2f}")
        return seconds, shares

    table("Patching 144 heads", "Seconds")
    seconds, shares = measure("tfm", sys.executable)
    if peer is None:
        row("TransformerLens", "not run: give --peer")
        return
    their_seconds, their_shares = measure("TransformerLens", peer)
    apart = max(abs(a - b) for a, b in zip(shares, their_shares, strict=True))
    print(f"\ntfm takes {seconds / their_seconds:.2f} of the time; shares differ by {apart:.0e}.")


def run_circuit(pairs):
    """The whole command's seconds and peak memory, and the circuit that it printed."""
    with tempfile.TemporaryDirectory() as folder:
        file = prompt_pairs.write_pairs(Path(folder) / "pairs.jsonl", pairs)
        output = Path(folder) / "circuit.json"
        flags = ["--input", file, "--device", "cpu", "-o", output]
        seconds, _, peak = usage("explain-prediction", MODEL, *flags)
        return seconds, peak, json.loads(output.read_text(encoding="ascii"))["circuit"]


def circuits(seed):
    from tfm.model import api

    tokenizer = api.load(MODEL, "cpu").tokenizer
    tasks = {
        "Indirect object": (prompt_pairs.indirect_object_pairs(60, seed), prompt_pairs.IOI_HEADS),
        "Greater-than": (
            prompt_pairs.greater_than_pairs(tokenizer, 60, seed),
            {"published": prompt_pairs.GREATER_THAN_HEADS},
        ),
    }
    table("60 prompts", "Seconds", "GB", "Heads", "Faithfulness", "Random", "Published heads found")
    for name, (pairs, published) in tasks.items():
        seconds, peak, circuit = run_circuit(pairs)
        heads = circuit["heads"]
        found = "; ".join(
            f"{role} {', '.join(x for x in heads if x in known) or 'none'} (of {len(known)})"
            for role, known in published.items()
        )
        scores = (f"{circuit[key]:.2f}" for key in ("faithfulness", "random_faithfulness"))
        row(name, f"{seconds:.0f}", f"{peak / 1e9:.1f}", len(heads), *scores, found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="Not used: the prompts are generated.")
    parser.add_argument("--peer", help="The python of an environment with TransformerLens.")
    parser.add_argument("--only", choices=["patching", "circuits"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="For the prompts.")
    parser.add_argument("--engine", choices=ENGINES, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.engine:
        time_engine(given.engine, given.repeats)
    else:
        if given.only != "circuits":
            race(given.peer, given.repeats)
        if given.only != "patching":
            circuits(given.seed)
