"""t5-small on Multi30k's validation or test sentences, English to German, against transformers."""

import functools
import statistics
import time

import sacrebleu
import torch
import transformers

from tests.benchmarks.measuring import arguments, row, table
from tfm.model.api import generate_many, load
from tfm.model.storage.locate import locate

PREFIX = "translate English to German: "
MOST_TOKENS = 100


def ours(model, sentences, beam, alone):
    how = {"beam": beam, "max_tokens": MOST_TOKENS, "batch_size": 1 if alone else None}
    return [found.text for found in generate_many(model, sentences, **how)]


@torch.inference_mode()
def theirs(network, tokenizer, batch_size, sentences, beam, alone):
    """Sorted by length, like tfm's batches, and with the early stopping of T5's own settings."""
    order = sorted(range(len(sentences)), key=lambda i: len(tokenizer.encode(sentences[i])))
    outputs, size = [""] * len(sentences), 1 if alone else batch_size
    search = {"num_beams": beam, "early_stopping": True} if beam > 1 else {}
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        inputs = tokenizer([sentences[i] for i in batch], return_tensors="pt", padding=True)
        ids = network.generate(**inputs, max_new_tokens=MOST_TOKENS, **search)
        for i, text in zip(
            batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True
        ):
            outputs[i] = text
    return outputs


def main():
    parser = arguments(__doc__)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--split", default="test2016")
    parser.add_argument("--sentences", type=int, default=256, help="A sixteenth go one by one.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--their-batch", type=int, default=32)
    asked = parser.parse_args()
    english, german = (
        (asked.data / f"multi30k/{asked.split}.{side}").read_text(encoding="utf-8").splitlines()
        for side in ("en", "de")
    )
    model, folder = load(asked.model, "cpu"), locate(asked.model)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    engines = [
        functools.partial(ours, model),
        functools.partial(theirs, network.eval(), tokenizer, asked.their_batch),
    ]
    print(f"{torch.get_num_threads()} threads, transformers {transformers.__version__}")
    table("Sentences a second", "tfm", "transformers", "Ratio", "BLEU of each", "Same text")
    for alone, beam in ((False, 4), (False, 1), (True, 4), (True, 1)):
        count = asked.sentences // 16 if alone else asked.sentences
        sentences = [PREFIX + line for line in english[:count]]
        speeds, outputs = [[], []], [[], []]
        for engine in engines:
            engine(sentences[:1], beam, alone)  # warms up
        for _ in range(asked.rounds):  # in turns, since a machine's speed drifts
            for number, engine in enumerate(engines):
                began = time.perf_counter()
                outputs[number] = engine(sentences, beam, alone)
                speeds[number].append(count / (time.perf_counter() - began))
        first, second = map(statistics.median, speeds)
        scores = [sacrebleu.corpus_bleu(texts, [german[:count]]).score for texts in outputs]
        row(
            f"{'One by one' if alone else 'A file'}, {f'beam {beam}' if beam > 1 else 'greedy'}",
            *(f"{first:.1f}", f"{second:.1f}", f"{first / second:.2f}"),
            f"{scores[0]:.1f}, {scores[1]:.1f}",
            f"{sum(a == b for a, b in zip(*outputs, strict=True))} of {count}",
        )


if __name__ == "__main__":
    main()
