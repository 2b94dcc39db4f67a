"""`tfm evaluate`: reads the test data, has `training.evaluation` score it, and shows the scores."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tfm.cli import options
from tfm.cli.console import note, show, warn, write_json
from tfm.model.inference.settings import (
    DEFAULT_BEAM,
    DEFAULT_LENGTH_PENALTY,
    PREFIX_HELP,
    Machine,
    Search,
    changed_flags,
    device_for,
)
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.flags import flag
from tfm.tokenizer.readers.settings import ReadSettings

if TYPE_CHECKING:
    from tfm.model.storage.run import Model
    from tfm.tokenizer.corpus import Corpus
    from tfm.tokenizer.readers.pairs import Pair

EXAMPLES = options.examples(
    "tfm evaluate book another-book.txt",
    "tfm evaluate openai-community/gpt2 poem.txt --surprise",
    "tfm evaluate tuned more-chats.jsonl",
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
    prefix: str | None = flag(None, PREFIX_HELP, "TEXT")
    bleu_tokenizer: Literal["13a", "zh", "char", "intl", "none"] | None = flag(
        None, "How sacreBLEU cuts words. Default: what suits the targets' script."
    )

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
    machine: Machine,
) -> None:
    """Score a model: its loss on text, conversations or a list, or BLEU and chrF on pairs."""
    device = device_for(device, quantize)
    if sum(map(bool, (files, on_pairs.source, on_pairs.pairs))) != 1:
        raise UsageError("Give one thing to score on: FILE, --source with --target, or --pairs.")
    if not files and on_text != OnText():
        raise UsageError("--surprise and --context are for text. Leave them out with pairs.")
    if files and on_pairs != OnPairs():
        raise UsageError(f"{changed_flags(on_pairs)[0]} is for pairs. Leave it out with text.")

    from tfm.model.storage.summary import summarise
    from tfm.model.training.data.as_trained import read_as_trained
    from tfm.tokenizer.readers.pairs import read_aligned, read_pair_table

    summary = summarise(model, note)
    architecture = summary.config.architecture
    if (architecture == "encoder-decoder") == bool(files):
        wanted = "--pairs, or --source and --target" if files else "a FILE of text"
        raise UsageError(f"{model} is a model of the {architecture} kind. Score it on {wanted}.")
    corpus = read_as_trained(files, reading, summary.training, note) if files else None
    pairs = read_pair_table(on_pairs.pairs, reading, note) if on_pairs.pairs else []
    if on_pairs.source and on_pairs.target:
        pairs = read_aligned(on_pairs.source, on_pairs.target, reading, note)

    from tfm.model.inference.loading import load_for_inference

    loaded = load_for_inference(model, device, quantize, note, kernels=machine.kernels)

    from tfm.model.inference.machine import running_on

    with running_on(machine):
        if corpus:
            _on_text(loaded, corpus, on_text, as_json)
        else:
            _on_pairs(loaded, pairs, on_pairs, as_json)


def _on_text(model: "Model", corpus: "Corpus", asked: OnText, as_json: bool) -> None:
    from tfm.cli.views import evaluation as views
    from tfm.cli.views.progress import meter
    from tfm.model.training.evaluation import score_text

    with meter() as bar:
        task = bar.add_task("Scoring tokens", total=None)
        scores = score_text(
            model,
            corpus,
            context=asked.context,
            surprise=asked.surprise,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
            notify=warn,
        )
    if as_json:
        write_json(scores.to_json())
    else:
        show(*views.text_scores(scores, model.tokenizer))


def _on_pairs(model: "Model", pairs: "list[Pair]", asked: OnPairs, as_json: bool) -> None:
    from tfm.cli.views import evaluation as views
    from tfm.cli.views.progress import progress
    from tfm.model.training.evaluation import score_pairs

    search = Search(asked.beam, asked.length_penalty)
    with progress("Translating", len(pairs)) as advance:
        scores = score_pairs(
            model,
            pairs,
            search,
            prefix=asked.prefix,
            bleu_tokenizer=asked.bleu_tokenizer,
            progress=advance,
            notify=warn,
        )
    if as_json:
        write_json(dataclasses.asdict(scores))
    else:
        show(*views.translation_scores(scores))
