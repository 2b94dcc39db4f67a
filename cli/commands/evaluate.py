"""`tfm evaluate`: its flags, and the checks that need no model. The work is in `evaluating`."""

from dataclasses import dataclass
from pathlib import Path

from tfm.cli import options
from tfm.cli.console import note
from tfm.model.inference.settings import DEFAULT_BEAM, DEFAULT_LENGTH_PENALTY, Search
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.flags import flag
from tfm.tokenizer.readers.settings import ReadSettings

EXAMPLES = options.examples(
    "tfm evaluate book another-book.txt",
    "tfm evaluate openai-community/gpt2 poem.txt --surprise",
    "tfm evaluate translator --source test.en --target test.de --json",
)


@dataclass(frozen=True)
class OnText:
    """On text."""

    surprise: bool = flag(False, "Also show the text, with each token coloured by its loss.")
    context: int | None = flag(None, "Score in windows shorter than the model's context.", "N")

    def __post_init__(self) -> None:
        if self.context is not None and self.context < 1:
            raise UsageError(f"--context must be at least 1, not {self.context}.")


@dataclass(frozen=True)
class OnPairs:
    """On pairs."""

    source: Path | None = flag(None, "Sentences to translate, one on each line.", "FILE")
    target: Path | None = flag(None, "Their right translations, line for line.", "FILE")
    pairs: Path | None = flag(None, "Both in one TSV, CSV or JSON Lines file.", "FILE")
    beam: int = flag(DEFAULT_BEAM, "Hypotheses to keep; 1 is greedy.", "N")
    length_penalty: float = flag(DEFAULT_LENGTH_PENALTY, "Higher favours longer outputs.", "A")

    def __post_init__(self) -> None:
        if (self.source is None) != (self.target is None):
            raise UsageError("--source and --target go together. Give both.")
        Search(self.beam, self.length_penalty)


@options.with_settings
def command(
    model: options.Model,
    files: options.Files = None,
    *,
    quantize: options.Quantize = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
    on_text: OnText,
    on_pairs: OnPairs,
    reading: ReadSettings,
) -> None:
    """Score a model: bits per byte on a text, or BLEU and chrF on pairs."""
    device = options.device_for(device, quantize)
    if sum(map(bool, (files, on_pairs.source, on_pairs.pairs))) != 1:
        raise UsageError("Give one thing to score on: FILE, --source with --target, or --pairs.")
    if not files and on_text != OnText():
        raise UsageError("--surprise and --context are for text. Leave them out with pairs.")
    if files and on_pairs != OnPairs():
        raise UsageError("--beam and --length-penalty are for pairs. Leave them out with text.")

    from tfm.model.storage.summary import summarise
    from tfm.tokenizer.corpus import Corpus
    from tfm.tokenizer.readers.pairs import read_aligned, read_pair_table

    architecture = summarise(model, note).config.architecture
    if (architecture == "encoder-decoder") == bool(files):
        wanted = "--pairs, or --source and --target" if files else "a FILE of text"
        raise UsageError(f"{model} is a model of the {architecture} kind. Score it on {wanted}.")
    corpus = Corpus(files, reading, note) if files else None
    pairs = read_pair_table(on_pairs.pairs, reading, note) if on_pairs.pairs else []
    if on_pairs.source and on_pairs.target:
        pairs = read_aligned(on_pairs.source, on_pairs.target, reading, note)

    from tfm.model.storage.loading import load_model

    loaded = load_model(model, device, note)

    from tfm.cli import evaluating

    if quantize:
        from tfm.model.inference import int8

        loaded = int8.quantize(loaded, note, consume=True)
    if corpus:
        evaluating.on_text(loaded, corpus, on_text, as_json)
    else:
        evaluating.on_pairs(loaded, pairs, on_pairs, as_json)
