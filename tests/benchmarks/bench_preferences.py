"""DPO on politeness.json with SmolLM2-135M-Instruct: what is learned, and how fast beside TRL."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from tests.benchmarks.measuring import row, table, timed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEST_PAIRS = 110  # which the run never sees, not even to validate
TRL_STEPS, TRL_WARMUP, TRL_BATCH = 5, 1, 8


def read_pairs(data):
    """In TRL's layout, so that both read the very same prompts."""
    pairs = [
        {
            "prompt": [{"role": "user", "content": f"{r['instruction']}\n\n{r['input']}".strip()}],
            **{
                side: [{"role": "assistant", "content": r[side]}] for side in ("chosen", "rejected")
            },
        }
        for r in json.loads((data / "politeness.json").read_text(encoding="utf-8"))
        if r["chosen"] != r["rejected"]
    ]
    random.Random(0).shuffle(pairs)
    return pairs[TEST_PAIRS:], pairs[:TEST_PAIRS]


def with_tfm(pairs, folder, budget):
    """Seconds a pair for the reference and for training. tfm's include its validations."""
    from safetensors import safe_open

    from tfm.model import api

    (folder / "train.json").write_text(json.dumps(pairs), encoding="utf-8")
    log = {}

    def note(event):
        log.setdefault(type(event).__name__, []).append((time.perf_counter(), event))

    run = folder / "run"
    api.train(folder / "train.json", run, start_from=MODEL, time=budget, on_event=note)
    (planned, plan), (began, _) = log["Planned"][0], log["Validated"][0]
    end = log["Finished"][0][1]
    with safe_open(run / "checkpoint.safetensors", "pt") as file:
        scored = len(file.get_tensor("objective/reference")) // 2
    trained = end.epochs * plan.data.documents
    return (began - planned) / scored, (log["Stepped"][-1][0] - began) / trained, trained, log


def held_out_margins(pairs, folder):
    """The polite answer's reward less the other's, for each pair, without beta."""
    from tfm.model import api
    from tfm.model.data.examples import Examples
    from tfm.model.evaluation.preferences import in_file_order
    from tfm.model.inference.chat import ChatTemplate
    from tfm.model.inference.rollouts import for_inference

    found = []
    for model in map(api.load, (folder / "run", MODEL)):
        chats = (pair["prompt"] + pair[side] for pair in pairs for side in ("chosen", "rejected"))
        data = Examples.of(map(ChatTemplate.of(model).encode, chats), group_size=2)
        found.append(in_file_order(for_inference(model.network), data).view(-1, 2))
    rewards = found[0] - found[1]
    return rewards[:, 0] - rewards[:, 1]


def with_trl(pairs, precision):
    """At its best on a CPU: the reference computed once, no recomputing, and hardly any padding."""
    import datasets
    import transformers
    import trl

    # Every batch is of one length, as when a whole data set is sorted. The lengths are typical.
    pairs = sorted(pairs, key=lambda pair: len(str(pair)))
    starts = [len(pairs) * (2 * n + 1) // (2 * TRL_STEPS) for n in range(TRL_STEPS)]
    starts = starts[:TRL_WARMUP] + starts
    chosen = [pair for start in starts for pair in pairs[start : start + TRL_BATCH]]
    marks, reference = [], []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **options):
            marks.append(time.perf_counter())

    class Trainer(trl.DPOTrainer):
        def compute_ref_log_probs(self, *arguments, **options):
            began = time.perf_counter()
            found = super().compute_ref_log_probs(*arguments, **options)
            reference.append(time.perf_counter() - began)
            return found

    with tempfile.TemporaryDirectory() as scratch:
        settings = trl.DPOConfig(
            scratch,
            model_init_kwargs={"dtype": "float32"},
            loss_type=["sigmoid", "sft"],
            learning_rate=4e-5,
            beta=0.5,
            per_device_train_batch_size=TRL_BATCH,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            precompute_ref_log_probs=True,
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            bf16=precision == "bf16",
            use_cpu=True,
            save_strategy="no",
            report_to=[],
        )
        data = datasets.Dataset.from_list(chosen)
        Trainer(MODEL, args=settings, train_dataset=data, callbacks=[Clock()]).train()
    count = TRL_STEPS * TRL_BATCH
    return sum(reference[TRL_WARMUP:]) / count, (marks[-1] - marks[TRL_WARMUP - 1]) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder with politeness.json.")
    parser.add_argument("--time", default="5m")
    parser.add_argument("--precisions", nargs="+", default=["bf16", "float32"], help="TRL's.")
    parser.add_argument("--trl", help=argparse.SUPPRESS)  # it gets a process of its own
    options = parser.parse_args()
    train, test = read_pairs(options.data)
    if options.trl:
        print("\n" + json.dumps(with_trl(train, options.trl)))
        return

    def speeds(name, reference, training):
        row(name, *(f"{1 / each:.2f}" for each in (reference, training, reference + training)))

    table("Pairs a second", "Reference", "Training", "Both")
    for precision in options.precisions:
        _, printed = timed("-m", __spec__.name, options.data, "--trl", precision)
        speeds(f"TRL, {precision}", *json.loads(printed.splitlines()[-1]))
    with tempfile.TemporaryDirectory() as scratch:
        reference, training, trained, log = with_tfm(train, Path(scratch), options.time)
        end = log["Finished"][0][1]
        speeds("tfm", reference, training)
        wins = (held_out_margins(test, Path(scratch)) > 0).float().mean()
    table("Seconds", "Pairs trained on", "Validation", "Test", "Rise in text loss")
    shares = (f"{share:.1%}" for share in (end.reward_accuracy, wins, end.text_loss_rise))
    row(f"{end.seconds:.0f}", f"{trained:.0f}", *shares)
    print()
    for when, event in log["Validated"]:
        seconds = when - log["Planned"][0][0]
        print(f"Step {event.step}: {event.reward_accuracy:.1%} after {seconds:.0f} s")
    for sample in end.samples:
        print(f"\n{sample.prompt}\n  before: {sample.before}\n  after:  {sample.output}")


if __name__ == "__main__":
    main()
