"""The rewards demo on five seeds, and what the guard does to a small Shakespeare model."""

import json
import tempfile
from pathlib import Path

from tests.benchmarks.measuring import arguments, row, table, tfm_json, timed

REWARDS = {"no comma": "',' not in completion", "asks a question": "'?' in completion"}
ANSWER = ("--max-tokens", 12)  # about a line of verse


def demo(folder, seeds):
    table("Seed", "Half trained", "With rewards", "Gain", "Seconds")
    for seed in seeds:
        run = folder / f"sorter-{seed}"
        seconds, _ = timed("-m", "tfm.cli", "demo", "--task", "rewards", "-o", run, "--seed", seed)
        before, after = (
            tfm_json("evaluate", model, f"{run}-data/unseen.jsonl", "--reward", "exact")[1][
                "accuracy"
            ]
            for model in (f"{run}-base", run)
        )
        row(
            seed,
            f"{before:.1%}",
            f"{after:.1%}",
            f"{100 * (after - before):+.1f}",
            f"{seconds:.0f}",
        )


def write_data(text, folder):
    """Speakers' names as prompts. A first line with no comma is chosen over one with a comma."""
    speeches = [speech.split("\n") for speech in text.split("\n\n")]
    lines = [(f"{one[0]}\n", one[1]) for one in speeches if len(one) > 1 and len(one[1]) > 25]
    plain = [(speaker, line) for speaker, line in lines if "," not in line]
    commas = [line for _, line in lines if "," in line]
    pairs = [
        {"prompt": speaker, "chosen": line, "rejected": other}
        for (speaker, line), other in zip(plain, commas, strict=False)
    ]
    prompts = [{"prompt": speaker} for speaker in dict(lines)]
    for name, records in (("pairs", pairs), ("prompts", prompts)):
        (folder / f"{name}.json").write_text(json.dumps(records), encoding="utf-8")
    for name, test in REWARDS.items():
        (folder / f"{name}.py").write_text(f"def reward(prompt, completion):\n    return {test}\n")


def fluency(data, folder, base):
    text, held_out = data / "shakespeare" / "train.txt", data / "shakespeare" / "valid.txt"
    write_data(text.read_text(encoding="utf-8"), folder)
    if base is None:
        base = folder / "bard"
        tfm_json("train", text, "-o", base, "--steps", 500, "--width", 128, "--layers", 2)
    prompts, run = folder / "prompts.json", folder / "tuned"

    def loss(model):
        return tfm_json("evaluate", model, held_out)[1]["loss"]

    def share(model, reward):
        return f"{tfm_json('evaluate', model, prompts, *reward)[1]['reward']:.0%}"

    table("Method", "Goal", "Guard", "Before", "After", "Rise in loss on valid.txt")
    first_loss = loss(base)
    for method, goal in zip(("DPO", "GRPO"), REWARDS, strict=True):
        reward = ("--reward", folder / f"{goal}.py", *ANSWER)
        task = (folder / "pairs.json",) if method == "DPO" else (prompts, *reward)
        before = share(base, reward)
        for guard in ("--guard", "--no-guard"):
            tfm_json("train", *task, "--from", base, "-o", run, "--steps", 100, guard, "--force")
            rise = f"{loss(run) / first_loss - 1:.1%}"
            row(
                method,
                goal,
                "on" if guard == "--guard" else "off",
                before,
                share(run, reward),
                rise,
            )


def main():
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=range(5), help="Of the demo.")
    parser.add_argument("--base", type=Path, help="A run on train.txt, to spare training one.")
    parser.add_argument("--demo-only", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        demo(Path(scratch), options.seeds)
        if not options.demo_only:
            fluency(options.data, Path(scratch), options.base)


if __name__ == "__main__":
    main()
