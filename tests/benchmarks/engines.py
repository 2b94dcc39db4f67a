"""tfm and its peers behind one interface, for the generation benchmark. All decode greedily."""

import copy
import dataclasses
import functools
import json
import math
import multiprocessing
import re
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from tfm.model.inference.generate import Generator
from tfm.model.inference.settings import Sampling
from tfm.model.storage.locate import locate

SHORT_PROMPT, LONG_PROMPT, TOKENS = 16, 256, 128
BATCH, BATCH_TOKENS = 16, 24
WINDOW = 512  # of the texts that are scored


class Timed:
    """An engine whose `write(prompts, count)` makes `count` tokens for each prompt.

    It is timed from outside, and a run of one token is subtracted for the prompt.
    """

    def __init__(self, write, ids):
        self.write, self.long = write, [ids[:LONG_PROMPT]]
        self.prompts = [ids[at * SHORT_PROMPT :][:SHORT_PROMPT] for at in range(BATCH)]
        write(self.long, 1)  # the first calls are slower
        write(self.prompts, 2)

    def one_text(self):
        return self._writing(self.prompts[:1], TOKENS)

    def prompt(self):
        return LONG_PROMPT / min(self._seconds(self.long, 1) for _ in range(2))

    def batch(self):
        return self._writing(self.prompts, BATCH_TOKENS)

    def _writing(self, prompts, count):
        reading = min(self._seconds(prompts, 1) for _ in range(2))
        return len(prompts) * (count - 1) / (self._seconds(prompts, count) - reading)

    def _seconds(self, prompts, count):
        began = time.perf_counter()
        written = self.write(prompts, count)
        seconds = time.perf_counter() - began
        assert [len(text) for text in written] == [count] * len(prompts)
        return seconds


class LlamaCpp:
    """By its own benchmark, which leaves out the choice of a token."""

    def __init__(self, programs, float32, kind, threads):
        self.programs, self.threads = programs, threads
        self.path = float32.with_stem(kind)
        if self.path != float32:
            self._run("llama-quantize", float32, self.path, kind)

    def one_text(self):
        return self._bench("-p", 0, "-n", TOKENS)

    def prompt(self):
        return self._bench("-p", LONG_PROMPT, "-n", 0)

    def batch(self):
        return None

    def loss(self, file):
        """Nats a token, on the second half of each window."""
        flags = ("-m", self.path, "-t", self.threads, "-f", file, "-c", WINDOW, "-b", WINDOW)
        printed = self._run("llama-perplexity", *flags)
        return math.log(float(re.search(r"Final estimate: PPL = ([\d.]+)", printed)[1]))

    def _bench(self, *flags):
        flags = ("-m", self.path, "-t", self.threads, *flags, "-r", 1, "-o", "jsonl")
        lines = self._run("llama-bench", *flags).splitlines()
        return json.loads(next(line for line in lines if line.startswith("{")))["avg_ts"]

    def _run(self, program, *flags):
        command = list(map(str, [self.programs / program, *flags]))
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
        return done.stdout + done.stderr


def tfm_writer(model):
    tokenizer = copy.copy(model.tokenizer)
    tokenizer.specials = dataclasses.replace(tokenizer.specials, eos=None, extra_eos=())
    endless = dataclasses.replace(model, tokenizer=tokenizer)
    # It is set up for a text of TOKENS, so a prompt's time is the wait for that text's first token.
    generator = Generator(endless, Sampling(max_tokens=TOKENS), notify=print)

    def write(prompts, count):
        generator.sampling = Sampling(max_tokens=count, temperature=0)
        return [found.ids for found in generator.run(prompts, BATCH)]

    return write


def transformers_writer(name, dtype):
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(locate(name), dtype=dtype)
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

    ctranslate2.converters.TransformersConverter(str(locate(model.name))).convert(str(folder))
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def write(prompts, count):
        tokens = [list(map(model.tokenizer.backend.id_to_token, prompt)) for prompt in prompts]
        job = process.submit(_ctranslate2_write, tokens, count, str(folder), kind, threads)
        return job.result()

    return write


def _ctranslate2_write(tokens, count, *settings):
    results = _ctranslate2_generator(*settings).generate_batch(
        tokens, max_length=count, min_length=count, include_prompt_in_result=False
    )
    return [result.sequences_ids[0] for result in results]


@functools.cache
def _ctranslate2_generator(folder, kind, threads):
    import ctranslate2

    return ctranslate2.Generator(folder, compute_type=kind, intra_threads=threads)
