"""Generation beside transformers, llama.cpp and CTranslate2; then what int8 costs in quality.

    python -m tests.benchmarks.bench_generation DATA [--models NAME ...] [--threads 2]

DATA holds shakespeare/valid.txt. llama.cpp is looked for on PATH, and CTranslate2 is optional.
Decoding is greedy and never ends early. Each figure is the best of --repeats runs. Engines other
than llama.cpp are timed from outside, and a run of one token is subtracted for the prompt.
"""

import argparse
import copy
import dataclasses
import importlib.util
import json
import math
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional as F

from tests.support.pretrained import GPT2, SMOL
from tfm.model.inference.fast import quickened
from tfm.model.inference.generation import generate_many
from tfm.model.inference.int8 import quantize
from tfm.model.inference.packing import pack, packing_pays
from tfm.model.inference.settings import Sampling
from tfm.model.storage.loading import load_model
from tfm.model.storage.locate import locate

SHORT_PROMPT, LONG_PROMPT, TOKENS = 16, 256, 128
BATCH, BATCH_TOKENS = 16, 24


class Speeds(NamedTuple):
    alone: float  # tokens a second
    prompt: float  # tokens a second
    first: float  # seconds
    batch: float  # tokens a second


def measure(write, ids, repeats):
    """`write(prompts, count)` makes `count` tokens for each prompt."""

    def seconds(prompts, count, runs=repeats):
        times = []
        for _ in range(runs):
            began = time.perf_counter()
            written = write(prompts, count)
            times.append(time.perf_counter() - began)
            assert [len(text) for text in written] == [count] * len(prompts)
        return min(times)

    prompts = [ids[at * SHORT_PROMPT :][:SHORT_PROMPT] for at in range(BATCH)]
    first = seconds(prompts[:1], 1, runs=repeats + 2)
    return Speeds(
        alone=(TOKENS - 1) / (seconds(prompts[:1], TOKENS) - first),
        prompt=LONG_PROMPT / seconds([ids[:LONG_PROMPT]], 1),
        first=first,
        batch=BATCH * (BATCH_TOKENS - 1) / (seconds(prompts, BATCH_TOKENS) - seconds(prompts, 1)),
    )


def tfm_writer(alone, batched):
    def write(prompts, count):
        model = alone if len(prompts) == 1 else batched
        sampling = Sampling(max_tokens=count, temperature=0)
        return [found.ids for found in generate_many(model, prompts, sampling, batch_size=BATCH)]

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
    import ctranslate2

    if not folder.exists():
        ctranslate2.converters.TransformersConverter(str(locate(model.name))).convert(str(folder))
    generator = ctranslate2.Generator(str(folder), compute_type=kind, intra_threads=threads)

    def write(prompts, count):
        tokens = [list(map(model.tokenizer.backend.id_to_token, prompt)) for prompt in prompts]
        results = generator.generate_batch(
            tokens, max_length=count, min_length=count, include_prompt_in_result=False
        )
        return [result.sequences_ids[0] for result in results]

    return write


def llama_cpp(model, path, kind, options):
    """By its own benchmarks, which leave out the choice of a token."""
    from tfm.model.storage.gguf_export import export_gguf

    def records(program, *flags):
        command = map(str, [program, "-m", path, "-t", options.threads, *flags])
        done = subprocess.run(list(command), capture_output=True, text=True, check=True)
        lines = (done.stdout + done.stderr).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    export_gguf(model, path, kind)
    sizes = ("-p", f"{SHORT_PROMPT},{LONG_PROMPT}", "-n", TOKENS, "-r", options.repeats)
    short, long, alone = (
        max(r["samples_ts"]) for r in records("llama-bench", *sizes, "-o", "jsonl")
    )
    batches = ",".join([str(BATCH)] * options.repeats)
    sizes = ("-c", 4096, "-npp", SHORT_PROMPT, "-ntg", BATCH_TOKENS, "-npl", batches)
    batched = records("llama-batched-bench", *sizes, "--output-format", "jsonl")
    path.unlink()
    return Speeds(alone, long, SHORT_PROMPT / short, max(record["speed_tg"] for record in batched))


@torch.inference_mode()
def bits_per_byte(model, text):
    network, context = quickened(model.network), model.config.context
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


def compare(name, text, folder, options):
    model, endless = load_without_end(name)
    ids, speeds = model.tokenizer.encode(text), {}

    def report(engine, found):
        speeds[engine] = found.alone
        cells = (f"{found.alone:.1f}", f"{found.prompt:,.0f}", f"{found.first * 1e3:.0f}")
        print(f"| {engine} | {' | '.join(cells)} | {found.batch:,.0f} |", flush=True)

    print(f"\n### {name}, {options.threads} threads\n")
    print(f"| Engine | Tokens/s, one text of {TOKENS} | Prompt of {LONG_PROMPT}, tokens/s ", end="")
    print(f"| First token after {SHORT_PROMPT}, ms | Batch of {BATCH}, tokens/s |")
    print("| --- | ---: | ---: | ---: | ---: |")
    # As in the command, float32 is packed for one text and left as it is for a batch.
    exact = tfm_writer(pack(endless) if packing_pays(endless, TOKENS) else endless, endless)
    small = quantize(endless, print)
    report("tfm float32", measure(exact, ids, options.repeats))
    report("tfm int8", measure(tfm_writer(small, small), ids, options.repeats))
    report("transformers float32", measure(transformers_writer(name), ids, options.repeats))
    for kind in ("f32", "q8_0"):
        if shutil.which("llama-bench") and importlib.util.find_spec("gguf"):
            report(f"llama.cpp {kind}", llama_cpp(model, folder / "model.gguf", kind, options))
        else:
            print(f"| llama.cpp {kind} | skipped: needs llama-bench on PATH, and gguf | | | |")
    for kind in ("float32", "int8"):
        if importlib.util.find_spec("ctranslate2"):
            write = ctranslate2_writer(model, folder / "ct2", kind, options.threads)
            report(f"CTranslate2 {kind}", measure(write, ids, options.repeats))
        else:
            print(f"| CTranslate2 {kind} | skipped: not installed | | | |")

    print()
    for ours, theirs in [
        ("tfm float32", "transformers float32"),
        ("tfm float32", "llama.cpp f32"),
        ("tfm int8", "llama.cpp q8_0"),
    ]:
        if theirs in speeds:
            print(f"- {ours} is {speeds[ours] / speeds[theirs]:.2f} times {theirs}.")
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
