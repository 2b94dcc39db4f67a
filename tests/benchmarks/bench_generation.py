"""Generation beside llama.cpp, transformers and CTranslate2; then quality and memory.

    python -m tests.benchmarks.bench_generation DATA [--llama FOLDER] [--models NAME ...]

FOLDER, or else LLAMA_CPP in the environment, holds the programs of a llama.cpp that was built for
this machine; docs/performance.md has the recipe. CTranslate2 is used if it is installed. The speed
of memory drifts on a shared machine, so the engines take turns, and ratios are those of a turn.
On a processor with AVX-512, the race is run again with every engine held to AVX2.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from tests.benchmarks import engines
from tests.benchmarks.engines import SHORT_PROMPT, TOKENS, WINDOW, LlamaCpp, Timed
from tests.benchmarks.measuring import arguments, row, table, usage
from tests.support.pretrained import GPT2, SMOL
from tests.support.processors import AVX2
from tfm.model.device import choose_precision
from tfm.model.inference.loading import load_for_inference
from tfm.model.kernels.packed import PackedMatrix
from tfm.model.kernels.switch import no_kernels, with_kernels
from tfm.model.storage.gguf.export import export_gguf
from tfm.model.storage.loading import load_model

QUANTIZE = {"tfm": None, "tfm int8": "int8", "tfm int4": "int4"}
JOBS = {"one_text": f"One text of {TOKENS}", "prompt": "Prompt of 256", "batch": "Batch of 16"}
RATIOS = [
    *((job, "tfm", peer) for job in JOBS for peer in ("transformers", "transformers bf16")),
    *((job, "tfm int8", "CTranslate2 int8") for job in JOBS),
    *(("one_text", "tfm", f"llama.cpp {kind}") for kind in ("F32", "BF16", "F16")),
    ("one_text", "tfm int8", "llama.cpp Q8_0"),
    ("one_text", "tfm int4", "llama.cpp Q4_0"),
]


def has_avx512():
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def bandwidth():
    """Bytes a second that torch can read from huge pages, by the better of a sum and a product."""
    numbers, times = torch.from_numpy(np.ones((2**16, 2**12), np.float32)), []
    for read in (numbers.sum, lambda: numbers @ numbers[0]) * 3:
        began = time.perf_counter()
        read()
        times.append(time.perf_counter() - began)
    return numbers.nbytes / min(times)


def bytes_a_token(network):
    """Every matrix is read once for each token. Of a table of positions, only a row is."""
    packed = [part.tiles for part in network.modules() if isinstance(part, PackedMatrix)]
    plain = [weight for name, weight in network.named_parameters() if "positions" not in name]
    return sum(tensor.nbytes for tensor in packed + plain)


def peers(exact, packs, ids, folder, options):
    yield "transformers", Timed(engines.transformers_writer(exact.name, torch.float32), ids)
    if has_avx512() and choose_precision(torch.device("cpu")) == "bf16":  # it multiplies in bf16
        write = engines.transformers_writer(exact.name, torch.bfloat16)
        yield "transformers bf16", Timed(write, ids)
    if options.llama:
        export_gguf(exact, folder / "F32.gguf", "f32")
        for kind in (*(("BF16", "F16") if packs else ("F32",)), "Q8_0", "Q4_0"):
            engine = LlamaCpp(Path(options.llama), folder / "F32.gguf", kind, options.threads)
            yield f"llama.cpp {kind}", engine
    else:
        print("Skipped llama.cpp: give --llama.")
    if importlib.util.find_spec("ctranslate2"):
        write = engines.ctranslate2_writer(exact, folder / "ct2", "int8", options.threads)
        yield "CTranslate2 int8", Timed(write, ids)
    else:
        print("Skipped CTranslate2: it is not installed.")


def race(racers, models, turns):
    speeds, limits = {job: [] for job in JOBS}, []
    for _ in range(turns):
        limits.append(bandwidth())
        for job in JOBS:
            speeds[job].append({name: getattr(racer, job)() for name, racer in racers.items()})
    limit = statistics.median(limits)
    read = f"Read, of {limit / 1e9:.1f} GB/s"
    table("Tokens a second", *JOBS.values(), read)
    for name in racers:
        medians = [statistics.median(turn[name] or 0 for turn in job) for job in speeds.values()]
        flow = medians[0] * bytes_a_token(models[name].network) if name in models else 0
        share = f"{flow / 1e9:.1f} GB/s, {flow / limit:.0%}" if flow else ""
        row(name, *(f"{median:,.1f}" if median else "" for median in medians), share)
    table("Work", "Engine", "Peer", "Ratio", "Lowest to highest")
    for job, ours, theirs in RATIOS:
        if theirs in racers:
            ratios = [turn[ours] / turn[theirs] for turn in speeds[job]]
            median, spread = statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
            row(JOBS[job], ours, theirs, f"{median:.2f}", spread)
    print()


@torch.inference_mode()
def loss(model, ids):
    """Nats a token on the second half of each window, as llama-perplexity scores."""
    network, losses = with_kernels(model.network), []
    for window in torch.tensor(ids).unfold(0, WINDOW, WINDOW):
        hidden = network.hidden(window[None])[0, WINDOW // 2 : -1]
        losses.append(F.cross_entropy(network.logits(hidden), window[WINDOW // 2 + 1 :]).item())
    return statistics.mean(losses)


def quality(exact, models, racers, ids, file):
    with no_kernels():
        readable = engines.tfm_writer(exact)
    texts = [write([ids[:SHORT_PROMPT]], TOKENS)[0] for write in (readable, racers["tfm"].write)]
    same = sum(a == b for a, b in zip(*texts, strict=True))
    print(f"- {same} of tfm's {TOKENS} greedy tokens are those of --no-kernels.")
    before = loss(exact, ids)
    losses = {name: loss(models[name], ids) for name in ("tfm int8", "tfm int4")}
    losses |= {name: r.loss(file) for name, r in racers.items() if isinstance(r, LlamaCpp)}
    table("Engine", f"Nats a token, from {before:.4f}", "Change")
    for name, after in losses.items():
        row(name, f"{after:.4f}", f"{after / before - 1:+.2%}")


def memory(name):
    table("tfm generate", "Peak memory", "Whole command")
    for flags in (["--no-kernels"], [], ["--quantize", "int8"], ["--quantize", "int4"]):
        seconds, _, peak = usage("generate", name, "Once upon", "--temperature", 0, *flags)
        row(" ".join(flags), f"{peak / 1e6:,.0f} MB", f"{seconds:.1f} s")


def compare(name, file, options):
    print(f"\n### {name}, {options.threads} threads, {torch.backends.cpu.get_cpu_capability()}")
    exact = load_model(name, "cpu")
    ids = exact.tokenizer.encode(file.read_text(encoding="utf-8"))
    models = {
        label: load_for_inference(name, "cpu", bits, new_tokens=TOKENS)
        for label, bits in QUANTIZE.items()
    }
    racers = {label: Timed(engines.tfm_writer(model), ids) for label, model in models.items()}
    packs = any(isinstance(part, PackedMatrix) for part in models["tfm"].network.modules())
    with tempfile.TemporaryDirectory() as folder:
        racers |= peers(exact, packs, ids, Path(folder), options)
        race(racers, models, options.turns)
        if options.characters:
            quality(exact, models, racers, ids, file)
            memory(name)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--llama", default=os.environ.get("LLAMA_CPP"))
    parser.add_argument("--models", nargs="+", default=[SMOL, GPT2])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--characters", type=int, default=14_000, help="to score; 0 for speed only")
    parser.add_argument("--no-avx2", action="store_true", help="skip the second race")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    text = (options.data / "shakespeare" / "valid.txt").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "scored.txt"
        file.write_text(text[: options.characters or 14_000].rstrip(), encoding="utf-8")
        for name in options.models:
            compare(name, file, options)
    if has_avx512() and not options.no_avx2:  # llama.cpp was built for all of this processor
        again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--characters=0", "--llama="]
        subprocess.run(again, env=os.environ | AVX2, check=True)


if __name__ == "__main__":
    main()
