"""The flags of `tfm evaluate`. Each objective lists those that it takes. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tfm.model.inference.settings import (
    DEFAULT_BEAM,
    DEFAULT_LENGTH_PENALTY,
    PREFIX_HELP,
    Sampling,
    Search,
)
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.flags import flag


@dataclass(frozen=True)
class PairFiles:
    """Pairs, in place of FILE."""

    source: Path | None = flag(None, "Sentences to translate, one on each line.", "FILE")
    target: Path | None = flag(None, "Their right translations, line for line.", "FILE")
    pairs: Path | None = flag(None, "Both in one table.", "FILE")

    def __post_init__(self) -> None:
        if (self.source is None) != (self.target is None):
            raise UsageError("--source and --target go together. Give both.")


@dataclass(frozen=True)
class Scoring:
    """Scoring."""

    surprise: bool = flag(False, "Also show the text, with each token coloured by its loss.")
    context: int | None = flag(None, "Score in windows shorter than the model's context.", "N")
    beam: int = flag(DEFAULT_BEAM, "For pairs: the hypotheses to keep; 1 is greedy.", "N")
    length_penalty: float = flag(DEFAULT_LENGTH_PENALTY, "Higher favours longer outputs.", "A")
    prefix: str | None = flag(None, PREFIX_HELP, "TEXT")
    bleu_tokenizer: Literal["13a", "zh", "char", "intl", "none"] | None = flag(
        None, "How sacreBLEU cuts words. Default: what suits the targets' script."
    )
    template: str | None = flag(
        None, "For multiple choice: how to ask, such as 'Question: {question}\\nAnswer:'.", "TEXT"
    )
    reward: str | None = flag(None, "Score the answers to prompts by this.", "exact|FILE.py")
    max_tokens: int | None = flag(None, "With --reward: the longest answer.", "N")

    def __post_init__(self) -> None:
        if self.context is not None and self.context < 1:
            raise UsageError(f"--context must be at least 1, not {self.context}.")
        Sampling(self.max_tokens)
        Search(self.beam, self.length_penalty)


def check_test_files(files: Sequence[Path], pair_files: PairFiles) -> None:
    if sum(map(bool, (files, pair_files.source, pair_files.pairs))) != 1:
        raise UsageError("Give one thing to score on: FILE, --source with --target, or --pairs.")
    for path in filter(None, [*files, *vars(pair_files).values()]):
        if path != Path("-") and not path.exists():
            raise TfmError(f"{path} does not exist. Check the path.")
