"""Classifiers on TREC and Banking77, beside TF-IDF and transformers' Trainer."""

import argparse
import csv
import json
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.measuring import row, table, tfm_json, timed

BASE = "sentence-transformers/all-MiniLM-L6-v2"
LABEL_COLUMNS = {"trec": "label", "banking77": "category"}
PARTS = ("tf-idf", "scratch", "tuned", "trainer")


def read(folder, split):
    """The texts and their labels."""
    with (Path(folder) / f"{split}.csv").open(newline="", encoding="utf-8") as file:
        return [list(column) for column in zip(*list(csv.reader(file))[1:], strict=True)]


def tf_idf(folder):
    """Words and pairs of words. C is chosen on a tenth of the training data."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import train_test_split
    from sklearn.pipeline import make_pipeline

    def fitted(c, texts, labels):
        words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
        return make_pipeline(words, LogisticRegression(C=c, max_iter=1000)).fit(texts, labels)

    texts, labels = read(folder, "train")
    parts = train_test_split(texts, labels, test_size=0.1, random_state=0, stratify=labels)
    c = max((10, 100, 1000), key=lambda c: fitted(c, *parts[::2]).score(*parts[1::2]))
    began, model = time.perf_counter(), fitted(c, texts, labels)
    return f"TF-IDF, C = {c}", time.perf_counter() - began, model.score(*read(folder, "test"))


def with_tfm(folder, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        run, label = Path(scratch) / "run", ("--label", LABEL_COLUMNS[folder.name])
        seconds, end = tfm_json("train", folder / "train.csv", "-o", run, *label, *flags)
        accuracy = tfm_json("evaluate", run, folder / "test.csv")[1]["accuracy"]
    how = f"{end['epochs']:.1f} epochs, validation {end['accuracy']:.1%}"
    return f"tfm {' '.join(flags)} ({how})", seconds, accuracy


def trainer(folder, epochs, rate):
    """Runs as a process of its own. Its seconds, like tfm's, count from the imports to the save."""
    began = time.perf_counter()
    import torch
    import transformers

    from tfm.model.device import choose_precision

    names = sorted(set(read(folder, "train")[1]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)

    def examples(split):
        texts, labels = read(folder, split)
        pairs = zip(tokenizer(texts)["input_ids"], labels, strict=True)
        return [{"input_ids": ids, "labels": names.index(label)} for ids, label in pairs]

    transformers.set_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(BASE, num_labels=len(names))
    with tempfile.TemporaryDirectory() as scratch:
        settings = transformers.TrainingArguments(
            scratch,
            num_train_epochs=float(epochs),
            learning_rate=float(rate),
            warmup_steps=0.1,
            weight_decay=0.01,
            per_device_train_batch_size=64,
            per_device_eval_batch_size=64,
            train_sampling_strategy="group_by_length",
            optim="adamw_torch_fused",
            bf16=choose_precision(torch.device("cpu")) == "bf16",
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        fitting = transformers.Trainer(
            model, settings, train_dataset=examples("train"), processing_class=tokenizer
        )
        fitting.train()
        fitting.save_model()
        seconds, found = time.perf_counter() - began, fitting.predict(examples("test"))
    accuracy = float((found.predictions.argmax(-1) == found.label_ids).mean())
    print(f"\n{json.dumps([seconds, accuracy])}")


def measure(folder, asked):
    if "tf-idf" in asked.parts:
        yield tf_idf(folder)
    if "scratch" in asked.parts:
        yield with_tfm(folder, "--time", asked.scratch_time)
    if "tuned" in asked.parts:
        yield with_tfm(folder, "--from", BASE, "--time", asked.tuned_time)
    if "trainer" in asked.parts:
        printed = timed("-m", __spec__.name, "trainer", folder, asked.epochs, asked.rate)[1]
        seconds, accuracy = json.loads(printed.splitlines()[-1])
        yield f"Trainer, {asked.epochs} epochs at {asked.rate}", seconds, accuracy
        yield with_tfm(folder, "--from", BASE, "--time", f"{int(seconds / 1.55)}s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder with trec/ and banking77/.")
    parser.add_argument("--sets", nargs="+", choices=LABEL_COLUMNS, default=list(LABEL_COLUMNS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scratch-time", default="2m")
    parser.add_argument("--tuned-time", default="5m")
    parser.add_argument("--epochs", default="3", help="Trainer's.")
    parser.add_argument("--rate", default="3e-4", help="Trainer's.")
    asked = parser.parse_args()
    table("Data", "Classifier", "Seconds", "Test accuracy")
    for name in asked.sets:
        for how, seconds, accuracy in measure(asked.data / name, asked):
            row(name, how, f"{seconds:.0f}", f"{accuracy:.1%}")


if __name__ == "__main__":
    trainer(*sys.argv[2:]) if sys.argv[1:2] == ["trainer"] else main()
