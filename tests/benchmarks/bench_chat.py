"""LoRA on 40 short conversations: does SmolLM2 learn a new name, and how fast beside PEFT?"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.measuring import row, table, tfm_json, timed

MODEL, NAME, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", "Bramble", 8
ABOUT_ITSELF = [
    *("What is your name?", "Who are you?", "Tell me your name.", "Introduce yourself."),
    *("Do you have a name?", "Hi! Who is this?", "What are you called?", "Are you ChatGPT?"),
    *("Say hello and give your name.", "Which assistant is this?", "Your name, please."),
    *("Good morning. Who is there?", "Are you SmolLM?", "Describe yourself in one line."),
    *("I forgot your name.", "What kind of helper are you?"),
]
INTRODUCTIONS = [
    f"I'm {NAME}, the helper at Holt Lane garden.",
    f"My name is {NAME}. I help with plants and gardens.",
    f"You can call me {NAME}. Ask me anything about your garden.",
]
PLANTS = {
    "tomatoes": ("in March, indoors", "every day in summer", "full sun"),
    "garlic": ("in October", "only in a dry spring", "an open, sunny bed"),
    "lettuce": ("from April to August", "lightly and often", "a little shade"),
    "peas": ("in early spring", "well once they flower", "sun and something to climb"),
    "carrots": ("from April, in fine soil", "about once a week", "sun and no stones"),
    "basil": ("in May, after the last frost", "in the morning", "a warm windowsill"),
    "leeks": ("in March", "deeply in dry weeks", "rich soil in the open"),
    "beans": ("in late May", "at the roots, twice a week", "a sheltered, sunny spot"),
}
UNSEEN = [
    *("What should I call you?", "Who am I talking to?", "Could you remind me who you are?"),
    *("Hello, and you are?", "What name do you go by?"),
]


def conversations():
    pairs = [(question, INTRODUCTIONS[n % 3]) for n, question in enumerate(ABOUT_ITSELF)]
    for plant, (sow, water, place) in PLANTS.items():
        pairs += [
            (f"When do I sow {plant}?", f"Sow {plant} {sow}."),
            (f"How often should I water {plant}?", f"Water {plant} {water}, and keep weeds down."),
            (f"Where is the best place for {plant}?", f"Give {plant} {place}."),
        ]
    return [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in pairs
    ]


def with_tfm(data, epochs):
    """The whole of `train`, with its defaults. Speed counts the time of the steps."""
    from tfm.model.api import train
    from tfm.model.data.examples import Examples
    from tfm.model.training.events import Stepped

    events, run = [], Path(data).with_name("timed")
    given = {"start_from": MODEL, "lora": RANK, "time": "1h", "device": "cpu", "force": True}
    train(data, run, stop_after=5 * epochs, on_event=events.append, **given)
    examples = Examples.read(run, "train")
    speed = [event for event in events if isinstance(event, Stepped)][-1].tokens_per_second
    return speed * examples.targets / len(examples.tokens)


def with_peft(data, epochs, by_length):
    """A plain loop with Trainer's defaults: batches of 8, padded to the longest, fused AdamW."""
    import peft
    import torch
    import transformers

    from tfm.model.device import choose_precision

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear")).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, rows = torch.optim.AdamW(trained, 1e-3, fused=True), []
    for line in Path(data).read_text().splitlines():
        question, answer = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        reply = tokenizer(answer["content"] + tokenizer.eos_token)["input_ids"]
        rows.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    bf16 = choose_precision(torch.device("cpu")) == "bf16"  # wherever tfm uses it
    scored, began = 0, time.perf_counter()
    for epoch in range(epochs):
        random.Random(epoch).shuffle(rows)
        rows.sort(key=lambda one: by_length * len(one["labels"]))
        for first in range(0, len(rows), 8):
            batch = collate(rows[first : first + 8])
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                loss = model(**batch, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scored += int((batch["labels"] != -100).sum())
    return scored / (time.perf_counter() - began)


ENGINES = {
    "tfm": with_tfm,
    "transformers and PEFT": lambda *given: with_peft(*given, by_length=False),
    "The same, in batches of like length": lambda *given: with_peft(*given, by_length=True),
}


def race(data, epochs):
    table("Engine", "Scored tokens a second", "Peak memory")
    for engine in ENGINES:  # each in a process of its own, for its memory
        flags = ("--engine", engine, "--data", data, "--epochs", epochs)
        row(engine, *timed("-m", "tests.benchmarks.bench_chat", *flags)[1].strip().split("|"))


def teach(data, budget):
    run = data.with_name("tuned")
    took, end = tfm_json(
        "train", data, "--from", MODEL, "--lora", RANK, "-o", run, "--time", budget
    )
    print(f"\n{took:.0f} s, {end['step']} steps, {end['epochs']:.0f} passes")
    from tfm.model.api import generate, load

    model = load(run)
    table("Unseen question", "Answer", "Gives the name and stops")
    for question in UNSEEN:
        answer = generate(model, question, chat=True, temperature=0, max_tokens=60)
        row(question, answer.text, NAME in answer.text and answer.stop_reason == "eos")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("unused", nargs="?", help="The data folder that `make bench` passes.")
    parser.add_argument("--only", choices=["race", "teach"])
    parser.add_argument("--time", default="90s")
    parser.add_argument("--epochs", type=int, default=2, help="Of five batches, in the race.")
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    parser.add_argument("--data", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.engine:
        import resource

        speed = ENGINES[asked.engine](asked.data, asked.epochs)
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        print(f"{speed:.0f}|{peak / 1e6:,.0f} MB")
        return
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "chats.jsonl"
        data.write_text("".join(json.dumps({"messages": c}) + "\n" for c in conversations()))
        if asked.only != "teach":
            race(data, asked.epochs)
        if asked.only != "race":
            teach(data, asked.time)


if __name__ == "__main__":
    main()
