"""The words, tracing and neuron views on GPT-2, beside Captum and TransformerLens.

TransformerLens pins its own version of transformers, so give it a folder of its own:

    pip install --target lens transformer-lens
    python -m tests.benchmarks.bench_causes --peer lens

Each engine runs in its own process. Loading is not timed, and a warm-up comes first. Every peer
batches its passes, freezes its weights and computes only the logits or layers that it needs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tests.benchmarks.measuring import row, table

MODEL = "openai-community/gpt2"
TEXTS = [
    "The Eiffel Tower is in the city of",
    "LeBron James plays the sport of",
    "When John and Mary went to the shops, John gave the bag to",
    "The keys to the old cabinet in the hall",
]
FACT, SUBJECT, SUBJECT_TOKENS = "LeBron James plays the sport of", "LeBron James", 3
LAYER, INDEX, CHARACTERS = 6, 2131, 40_000


def timed(work):
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def corpus():
    from pydoc_data.topics import topics

    return " ".join(" ".join(topics.values()).split())[:CHARACTERS]


def tfm_views(views):
    from tfm.model import api

    explain = partial(api.explain_prediction, api.load(MODEL, "cpu"))
    explain("Hello there", view="words")

    def words():
        each = [explain(text, view="words").data["words"] for text in TEXTS]
        return [word["effect"] for words in each for word in words]

    def tracing():
        maps = explain(FACT, subject=SUBJECT).data["tracing"]
        return [maps[kind] for kind in ("residual", "mlp", "attention")]

    def neuron():
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder) / "corpus.txt").write_text(corpus(), encoding="utf-8")
            examples = explain(neuron=f"{LAYER}.{INDEX}", input=file).data["examples"]
        return [example["activation"] for example in examples]

    return {
        work.__name__: timed(work) for work in (words, tracing, neuron) if work.__name__ in views
    }


def captum_words(views):
    """Captum cannot choose its steps, so they are doubled until the effects add up within 2%."""
    from captum.attr import IntegratedGradients
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    tokenizer, embeddings = AutoTokenizer.from_pretrained(MODEL), model.transformer.wte.weight

    def centred_logits(x):
        logits = model(inputs_embeds=x, logits_to_keep=1, use_cache=False).logits[:, -1]
        return logits - logits.mean(dim=1, keepdim=True)

    attribute = IntegratedGradients(centred_logits).attribute
    attribute(embeddings[None, :2], target=0, n_steps=8)
    effects, every_try, last_tries = [], 0.0, 0.0
    for text in TEXTS:
        tokens = tokenizer(text)
        real = embeddings[tokens.input_ids][None]
        baseline = embeddings.mean(dim=0).expand_as(real)
        high, low = centred_logits(torch.cat([real, baseline]))
        answer = int(high.argmax())
        for steps in (16, 32, 64, 128, 256, 512):
            options = {"target": answer, "n_steps": steps, "internal_batch_size": 64}
            seconds, found = timed(partial(attribute, real, baseline, **options))
            every_try += seconds
            if abs(found.sum() / (high - low)[answer] - 1) <= 0.02:
                break
        last_tries += seconds
        effects += np.bincount(tokens.word_ids(), found[0].sum(dim=1)).tolist()
    return {"words": (every_try, effects), "words, told the steps": (last_tries, effects)}


@torch.no_grad()
def lens_views(views):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers("gpt2", device="cpu").eval()
    model("Hello there")

    def tracing():
        ids = model.to_tokens(FACT, prepend_bos=False)
        logits, clean = model.run_with_cache(ids)
        answer, random = logits[0, -1].argmax(), torch.Generator().manual_seed(0)
        noise = 3 * model.W_E.std() * torch.randn(10, SUBJECT_TOKENS, 768, generator=random)

        def add_noise(value, hook):
            value[:, :SUBJECT_TOKENS] += noise.repeat(12, 1, 1)
            return value

        def restore(value, hook, rows, position):
            value[rows, position] = clean[hook.name][0, position]
            return value

        def each_layer(part, reach, position):
            """One pass, in which rows 10 L to 10 L + 9 are restored around layer L."""
            hooks = [("embed.hook_out", add_noise)]
            for layer in range(12):
                rows = slice(10 * max(0, layer - reach), 10 * (layer + reach + 1))
                hook = partial(restore, rows=rows, position=position)
                hooks.append((f"blocks.{layer}.{part}hook_out", hook))
            options = {"logits_to_keep": 1, "use_cache": False}
            logits = model.run_with_hooks(ids.repeat(120, 1), fwd_hooks=hooks, **options)
            return logits[:, -1].softmax(dim=1)[:, answer].view(12, 10).mean(dim=1)

        return [
            torch.stack([each_layer(part, reach, i) for i in range(ids.size(1))], dim=1).tolist()
            for part, reach in (("", 0), ("mlp.", 1), ("attn.", 1))
        ]

    def neuron():
        point, seen = f"blocks.{LAYER}.mlp.out.hook_in", []
        ids = model.to_tokens(corpus(), prepend_bos=False, truncate=False)
        for window in ids.split(1024, dim=1):
            _, cache = model.run_with_cache(window, names_filter=point, stop_at_layer=LAYER + 1)
            seen.append(cache[point][0, :, INDEX].clone())
        return torch.cat(seen).topk(20).values.tolist()

    return {work.__name__: timed(work) for work in (tracing, neuron) if work.__name__ in views}


ENGINES = {"tfm": tfm_views, "Captum": captum_words, "TransformerLens": lens_views}


def measure(engine, views, packages=None):
    command = [sys.executable, "-m", __spec__.name, "--engine", engine, "--only", *views]
    environment = os.environ | ({"PYTHONPATH": packages} if packages else {})
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def race(views, peer):
    ours, peers = measure("tfm", views), {}
    if "words" in views:
        peers["Captum"] = measure("Captum", views)
    if peer and views != ["words"]:
        peers["TransformerLens"] = measure("TransformerLens", views, peer)
    table("View", "tfm, seconds", "Peer", "Seconds", "Times as fast", "Largest difference")
    for name, results in peers.items():
        for work, (their_seconds, theirs) in results.items():
            seconds, values = ours[work.partition(",")[0]]
            apart = np.abs(np.subtract(values, theirs)).max() / np.abs(theirs).max()
            ratio = f"{their_seconds / seconds:.1f}"
            row(work, f"{seconds:.1f}", name, f"{their_seconds:.1f}", ratio, f"{apart:.3%}")
    for work in ours.keys() - {work for results in peers.values() for work in results}:
        row(work, f"{ours[work][0]:.1f}", "not run: give --peer", "", "", "")


if __name__ == "__main__":
    views = ["words", "tracing", "neuron"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="Not used: the texts are built in.")
    parser.add_argument("--peer", help="The folder in which TransformerLens is installed.")
    parser.add_argument("--only", nargs="+", choices=views, default=views)
    parser.add_argument("--engine", choices=ENGINES, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.engine:
        print(json.dumps(ENGINES[given.engine](given.only)))
    else:
        race(given.only, given.peer)
