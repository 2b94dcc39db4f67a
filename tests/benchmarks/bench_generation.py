"""Generation beside transformers, llama.cpp and CTranslate2; then what int8 costs in quality.

    python -m tests.benchmarks.bench_generation DATA [--models NAME ...] [--threads 2]

DATA holds shakespeare/valid.txt. llama.cpp is looked for on PATH, and CTranslate2 is optional.
Decoding is greedy and never ends early. One text is written at the speed of memory, which drifts
on a shared machine, so the engines take --turns turns at it and the median counts. The other
figures are the best of --repeats runs. Engines other than llama.cpp are timed from outside, and a
run of one token is subtracted for the prompt.
"""

import argparse
import copy
import dataclasses
import functools
import importlib.util
import json
import math
import multiprocessing
import shutil
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional as F

from tests.benchmarks.measuring import row, table
from tests.support.pretrained import GPT2, SMOL
from tfm.model.inference.generate import Generator
from tfm.model.inference.settings import Sampling
from tfm.model.kernels.packing import pack, quantize
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.loading import load_model
from tfm.model.storage.locate import locate

SHORT_PROMPT, LONG_PROMPT, TOKENS = 16, 256, 128
BATCH, BATCH_TOKENS = 16, 24


class Speeds(NamedTuple):
    prompt: float  # tokens a second
    first: float  # seconds
    batch: float  # tokens a second


class Timed:
    """An engine whose `write(prompts, count)` makes `count` tokens for each prompt."""

    def __init__(self, write, ids):
        self.write, self.long = write, [ids[:LONG_PROMPT]]
        self.prompts = [ids[at * SHORT_PROMPT :][:SHORT_PROMPT] for at in range(BATCH)]

    def alone(self):
        return self._writing(self.prompts[:1], TOKENS, 1)

    def speeds(self, repeats):
        return Speeds(
            first=self._seconds(self.prompts[:1], 1, repeats + 2),
            prompt=LONG_PROMPT / self._seconds(self.long, 1, repeats),
            batch=self._writing(self.prompts, BATCH_TOKENS, repeats),
        )

    def _writing(self, prompts, count, runs):
        seconds = self._seconds(prompts, count, runs) - self._seconds(prompts, 1, runs)
        return len(prompts) * (count - 1) / seconds

    def _seconds(self, prompts, count, runs):
        times = []
        for _ in range(runs):
            began = time.perf_counter()
            written = self.write(prompts, count)
            times.append(time.perf_counter() - began)
            assert [len(text) for text in written] == [count] * len(prompts)
        return min(times)


class LlamaCpp:
    """By its own benchmarks, which leave out the choice of a token."""

    def __init__(self, model, folder, kind, threads):
        from tfm.model.storage.gguf.export import export_gguf

        self.path, self.threads = folder / f"{kind}.gguf", threads
        export_gguf(model, self.path, kind)

    def alone(self):
        return self._bench("-p", 0, "-n", TOKENS, "-r", 1)[0]

    def speeds(self, repeats):
        short, long = self._bench("-p", f"{SHORT_PROMPT},{LONG_PROMPT}", "-n", 0, "-r", repeats)
        batches = ",".join([str(BATCH)] * repeats)
        sizes = ("-c", 4096, "-npp", SHORT_PROMPT, "-ntg", BATCH_TOKENS, "-npl", batches)
        batched = self._records("llama-batched-bench", *sizes, "--output-format", "jsonl")
        return Speeds(long, SHORT_PROMPT / short, max(record["speed_tg"] for record in batched))

    def _bench(self, *flags):
        return [max(r["samples_ts"]) for r in self._records("llama-bench", *flags, "-o", "jsonl")]

    def _records(self, program, *flags):
        command = map(str, [program, "-m", self.path, "-t", self.threads, *flags])
        done = subprocess.run(list(command), capture_output=True, text=True, check=True)
        lines = (done.stdout + done.stderr).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]


def tfm_writer(alone, batched):
    def write(prompts, count):
        model = alone if len(prompts) == 1 else batched
        sampling = Sampling(max_tokens=count, temperature=0)
        return [found.ids for found in Generator(model, sampling).run(prompts, BATCH)]

    return write


def transformers_writer(name):
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(locate(name), dtype=torch.float32)
    model.generation_config.update(eos_token_id=None, pad_token_id=0, do_sample=False)

    @torch.inference_mode()
    def write(prompts, count):
        ids = torch.tensor(prompts)
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)
        return out[:, ids.size(1) :].tolist()

    return write


def ctranslate2_writer(model, folder, kind, threads):
    """In a process of its own: two teams of OpenMP threads in one would slow each other by half."""
    import ctranslate2

    if not folder.exists():
        ctranslate2.converters.TransformersConverter(str(locate(model.name))).convert(str(folder))
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def write(prompts, count):
        tokens = [list(map(model.tokenizer.backend.id_to_token, prompt)) for prompt in prompts]
        return process.submit(ctranslate2_write, tokens, count, str(folder), kind, threads).result()

    return write


def ctranslate2_write(tokens, count, *settings):
    results = ctranslate2_generator(*settings).generate_batch(
        tokens, max_length=count, min_length=count, include_prompt_in_result=False
    )
    return [result.sequences_ids[0] for result in results]


@functools.cache
def ctranslate2_generator(folder, kind, threads):
    import ctranslate2

    return ctranslate2.Generator(folder, compute_type=kind, intra_threads=threads)


@torch.inference_mode()
def bits_per_byte(model, text):
    network, context = with_kernels(model.network), model.config.context
    ids, nats = torch.tensor(model.tokenizer.encode(text)), 0.0
    for window, targets in zip(ids[:-1].split(context), ids[1:].split(context), strict=True):
        hidden = network.hidden(window[None])[0]
        for states, wanted in zip(hidden.split(512), targets.split(512), strict=True):
            nats += F.cross_entropy(network.logits(states), wanted, reduction="sum").item()
    return nats / math.log(2) / len(text.encode())


def load_without_end(name):
    model = load_model(name, "cpu")
    tokenizer = copy.copy(model.tokenizer)
    tokenizer.specials = dataclasses.replace(tokenizer.specials, eos=None, extra_eos=())
    return model, dataclasses.replace(model, tokenizer=tokenizer)


def peers(model, ids, folder, threads):
    yield "transformers float32", Timed(transformers_writer(model.name), ids)
    if shutil.which("llama-bench") and importlib.util.find_spec("gguf"):
        for kind in ("f32", "q8_0"):
            yield f"llama.cpp {kind}", LlamaCpp(model, folder, kind, threads)
    else:
        print("Skipped llama.cpp: it needs llama-bench on PATH, and gguf.")
    if importlib.util.find_spec("ctranslate2"):
        for kind in ("float32", "int8"):
            write = ctranslate2_writer(model, folder / "ct2", kind, threads)
            yield f"CTranslate2 {kind}", Timed(write, ids)
    else:
        print("Skipped CTranslate2: it is not installed.")


def race(engines, options):
    speeds = {name: engine.speeds(options.repeats) for name, engine in engines.items()}
    turns = [{name: e.alone() for name, e in engines.items()} for _ in range(options.turns)]
    table(
        *("Engine", f"Tokens/s, one text of {TOKENS}", f"Prompt of {LONG_PROMPT}, tokens/s"),
        *(f"First token after {SHORT_PROMPT}, ms", f"Batch of {BATCH}, tokens/s"),
    )
    for name, found in speeds.items():
        alone = f"{statistics.median(turn[name] for turn in turns):.1f}"
        row(name, alone, f"{found.prompt:,.0f}", f"{found.first * 1e3:.0f}", f"{found.batch:,.0f}")
    print()
    for ours, theirs in [
        ("tfm float32", "transformers float32"),
        ("tfm float32", "llama.cpp f32"),
        ("tfm int8", "llama.cpp q8_0"),
    ]:
        if theirs in engines:
            ratios = [turn[ours] / turn[theirs] for turn in turns]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"- {ours} is {statistics.median(ratios):.2f} times {theirs} ({spread}).")


def compare(name, text, folder, options):
    print(f"\n### {name}, {options.threads} threads")
    model, endless = load_without_end(name)
    ids = model.tokenizer.encode(text)
    # As in the command, float32 is packed for one text and left as it is for a batch.
    exact = tfm_writer(pack(endless), endless)
    small = quantize(endless, print)
    ours = {"tfm int8": Timed(tfm_writer(small, small), ids), "tfm float32": Timed(exact, ids)}
    race(ours | dict(peers(model, ids, folder, options.threads)), options)
    fast = exact([ids[:SHORT_PROMPT]], TOKENS)[0]
    with torch.inference_mode():
        logits = model.network(torch.tensor([ids[:SHORT_PROMPT] + fast[:-1]]))[0, -TOKENS:]
    same = int((logits.argmax(dim=-1) == torch.tensor(fast)).sum())
    print(f"- {same} of its {TOKENS} greedy float32 tokens are those of the plain network.")
    before, after = bits_per_byte(model, text), bits_per_byte(small, text)
    print(f"- Bits per byte on {len(text.encode()):,} bytes: {before:.4f} in float32, ", end="")
    print(f"{after:.4f} in int8 ({after / before - 1:+.2%}).")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=[SMOL, GPT2])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--characters", type=int, default=8_000, help="to score; 0 for all")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    text = (options.data / "shakespeare" / "valid.txt").read_text(encoding="utf-8")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, text[: options.characters or None], Path(folder), options)


if __name__ == "__main__":
    main()
