"""Multi30k, English to German: the default recipe and paper-tiny, scored on test2016."""

import tempfile
from pathlib import Path

import sacrebleu
from sacremoses import MosesPunctNormalizer, MosesTokenizer

from tests.benchmarks.measuring import arguments, row, table, tfm_json, timed
from tests.support.training import config


def moses(lines):
    """Multi30k's own preparation, on which published scores rest."""
    normaliser, tokenizer = MosesPunctNormalizer("de"), MosesTokenizer("de")
    return [tokenizer.tokenize(normaliser.normalize(s.lower()), return_str=True) for s in lines]


def measure(data, name, run):
    preset, _, budget = name.rpartition(":")
    flags = ["--time", budget, *(["--preset", preset] if preset else [])]
    for flag, file in (("--", "train"), ("--valid-", "val")):
        flags += [f"{flag}source", data / f"{file}.en", f"{flag}target", data / f"{file}.de"]
    seconds, end = tfm_json("train", "-o", run, *flags)
    translating, printed = timed("-m", "tfm.cli", "generate", run, "--input", data / "test2016.en")
    outputs, references = printed.splitlines(), (data / "test2016.de").read_text().splitlines()
    assert len(outputs) == len(references)
    tokenised = sacrebleu.corpus_bleu(
        moses(outputs), [moses(references)], tokenize="none", force=True
    )
    model, training = config(run)["model"], config(run)["training"]
    row(
        f"{preset or 'default'}, {budget}",
        training["execution"]["threads"],
        f"{model['encoder_layers']}+{model['layers']} × {model['width']}",
        f"{seconds:.0f} s",
        f"{end['tokens'] / training['data']['train_tokens']:.0f}",
        f"{end['translation']['bleu']:.1f}",
        f"{sacrebleu.corpus_bleu(outputs, [references]).score:.1f}",
        f"{sacrebleu.corpus_chrf(outputs, [references]).score:.1f}",
        f"{tokenised.score:.1f}",
        f"{translating:.1f} s ({translating / seconds:.1%})",
    )


def main():
    parser = arguments(__doc__)
    parser.add_argument("--runs", nargs="+", default=["10m", "20m", "paper-tiny:10m"])
    parser.add_argument("--keep", type=Path, help="A folder in which to keep the runs.")
    asked = parser.parse_args()
    table(
        *("Recipe", "Threads", "Layers × width", "Took", "Epochs", "Validation BLEU"),
        *("Test BLEU", "chrF", "Lowercased, Moses", "Translating, beam 4"),
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in asked.runs:
            measure(asked.data / "multi30k", name, (asked.keep or Path(scratch)) / name)
    print("\nPublished, on two GPUs: 41.02, lowercased and Moses-tokenised (Wu et al. 2021).")


if __name__ == "__main__":
    main()
