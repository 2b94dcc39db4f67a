"""Bits per byte in a given time, beside nanoGPT's CPU recipe, whose whole-process time is T."""

import dataclasses
import statistics
import sysconfig
import tempfile
from pathlib import Path

import torch

from tests.benchmarks.measuring import arguments, row, table, tfm_json, timed
from tfm.cli.demos.data import python_documentation
from tfm.model.device import choose_precision
from tfm.model.storage import layout
from tfm.model.training.execution import matmul_speed
from tfm.model.training.scaling import SAMPLED_LOGITS, operations_per_token


def baseline(name, files):
    seconds, printed = timed("-m", "tests.benchmarks.nanogpt", *files)
    row(
        name,
        "nanoGPT",
        "T",
        f"{seconds:.1f} s",
        f"{float(printed):.3f}",
        "4 × 128, characters",
        "",
        "",
    )
    return seconds


def ours(name, files, budget, seconds, seeds=1, flags=()):
    results = []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as run:
            given = (files[0], "--valid", files[1], "--time", f"{seconds:.2f}s", "--seed", seed)
            took, _ = tfm_json("train", *given, "-o", run, *flags)
            scores = tfm_json("evaluate", run, files[1])[1]
            results.append((scores["bits_per_byte"], took, *described(Path(run))))
    results.sort()
    figures = ", ".join(f"{result[0]:.3f}" for result in results)
    median = f"{statistics.median(r[0] for r in results):.3f}" + f" ({figures})" * (seeds > 1)
    longest = f"{max(result[1] for result in results):.1f} s"
    row(
        name, " ".join(["tfm", *map(str, flags)]), budget, longest, median, *results[seeds // 2][2:]
    )


def described(run):
    """The model's size, its speed, and the share of the peak that its own products reach.

    The optimizer's products, the masked half of attention and the longer late windows do not
    count as work, though their time does.
    """
    config = layout.read_config(run)
    speed = [r["tokens_per_second"] for r in layout.read_metrics(run) if "train_loss" in r][-1]
    recipe, scored = config.training["recipe"], config.model
    if recipe["sampled_softmax"]:
        scored = dataclasses.replace(scored, vocab_size=SAMPLED_LOGITS)
    work = speed * operations_per_token(scored, recipe["short_context"])
    precision = config.training["execution"]["precision"]
    peak = matmul_speed(torch.device("cpu"), precision, seconds=0.5)
    model = f"{config.model.layers} × {config.model.width}, {config.model.vocab_size:,} tokens"
    return model, f"{speed:,}", f"{work / peak:.0%} of {peak / 1e9:.0f} GFLOP/s in {precision}"


def other_texts(folder):
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code = "".join(path.read_text(encoding="utf-8") for path in modules)[:2_000_000]
    for name, text in (("Python's manual", python_documentation()), ("Python source", code)):
        cut, files = len(text) * 9 // 10, [folder / f"{name}.{part}.txt" for part in range(2)]
        for file, part in zip(files, (text[:cut], text[cut:]), strict=True):
            file.write_text(part, encoding="utf-8")
        yield name, files


def main():
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seeds-at-t", type=int, default=3)
    parser.add_argument("--parts", nargs="+", default=["shakespeare", "others"])
    asked = parser.parse_args()
    table("Text", "System", "Budget", "Took", "Bits per byte", "Model", "Tokens a second", "Peak")
    if "shakespeare" in asked.parts:
        files = [asked.data / "shakespeare" / f"{split}.txt" for split in ("train", "valid")]
        t = baseline("Shakespeare", files)
        has_bf16 = choose_precision(torch.device("cpu")) != "float32"
        for flags in [("--precision", "float32"), ()] if has_bf16 else [()]:
            for share, seeds in ((3, asked.seeds), (1, asked.seeds_at_t)):
                if seeds:
                    ours("Shakespeare", files, f"T / {share}", t / share, seeds, flags)
    if "others" in asked.parts:
        with tempfile.TemporaryDirectory() as scratch:
            for name, files in other_texts(Path(scratch)):
                t = baseline(name, files)
                ours(name, files, "T / 3", t / 3)


if __name__ == "__main__":
    main()
