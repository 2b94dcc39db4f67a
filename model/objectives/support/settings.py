"""The objectives' flags, and those for their data. They stand apart so that --help needs no torch.

An objective lists the flags that it takes in `flags`, and finds their values in `options`.
`least` and `below` bound a number.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.flags import flag


@dataclass(frozen=True)
class DataSettings:
    """Data."""

    valid: Path | None = flag(None, "Validation data. Default: a held-out part.", "FILE")
    source: Path | None = flag(None, "Source sentences, one on each line.", "FILE")
    target: Path | None = flag(None, "Their translations, line for line.", "FILE")
    pairs: Path | None = flag(None, "Sources and targets in one table.", "FILE")
    valid_source: Path | None = flag(None, "Validation sources.", "FILE")
    valid_target: Path | None = flag(None, "Validation targets.", "FILE")
    tokenizer: str | None = flag(
        None, "Use this tokenizer instead of training one.", "FILE_OR_MODEL"
    )

    @property
    def paths(self) -> list[Path]:
        return [value for value in vars(self).values() if isinstance(value, Path)]

    def check(self, files: Sequence[Path]) -> None:
        """Refuse flags that name no data or several kinds, and files that do not exist."""
        sides = {"": (self.source, self.target), "valid-": (self.valid_source, self.valid_target)}
        for prefix, (source, target) in sides.items():
            if (source is None) != (target is None):
                raise UsageError(f"--{prefix}source and --{prefix}target go together. Give both.")
        kinds = "text files, --pairs FILE, or --source FILE --target FILE"
        count = sum(map(bool, (files, self.pairs, self.source)))
        if count == 0:
            raise UsageError(f"There is nothing to train on. Give {kinds}.")
        if count > 1:
            raise UsageError(f"There is more than one kind of data. Give only one of: {kinds}.")
        if self.valid and self.valid_source:
            raise UsageError("Give --valid or --valid-source, not both.")
        if files and self.valid_source:
            raise UsageError("--valid-source is for pairs. With text, use --valid.")
        paths = [*files, *self.paths]
        if paths.count(Path("-")) > 1:
            raise UsageError("Standard input can be read only once. Give a file.")
        if Path() in self.paths:  # which is what "" turns into
            raise UsageError("A file's name is empty, or is the current folder. Name a file.")
        for path in paths:
            if path != Path("-") and not path.exists():
                raise TfmError(f"{path} does not exist. Check the path.")

    def check_design(
        self, encoder_layers: int | None, preset: str | None, has_encoder: bool
    ) -> None:
        """Pairs train an encoder-decoder, and nothing else does. `has_encoder` is the preset's."""
        are_pairs = bool(self.pairs or self.source)
        if encoder_layers and not are_pairs:
            raise UsageError("--encoder-layers is for pairs. Use --layers.")
        if preset and has_encoder != are_pairs:
            kind = "pairs (--pairs, or --source and --target)" if has_encoder else "text"
            raise UsageError(f"--preset {preset} is for {kind}.")


@dataclass(frozen=True)
class ObjectiveSettings:
    """What is learned."""

    objective: str | None = flag(
        None, "masked trains an encoder to fill in blanks. Default: what suits the data.", "NAME"
    )
    system: str | None = flag(None, "The system message of conversations that have none.", "TEXT")
    answer_after: str | None = flag(
        None,
        "In a list such as 1+2=3, learn only what follows this text, and log the accuracy.",
        "TEXT",
    )
    reward: str | None = flag(
        None,
        "Learn from rewards (GRPO): exact, or a file that defines reward(prompt, completion).",
        "exact|FILE.py",
        remembered=False,  # a reward file is code, so it runs only when the command names it
    )
    max_tokens: int | None = flag(None, "With --reward: the longest answer.", "N", least=1)
    group_size: int | None = flag(
        None, "With --reward: the answers drawn for each prompt. Default: 8.", "N", least=2
    )
    beta: float | None = flag(
        None,
        "For preferences and rewards: higher keeps closer to the starting model.",
        "X",
        least=0,
    )
    guard: bool | None = flag(None, "--no-guard lets preferences and rewards ruin the fluency.")

    def __post_init__(self) -> None:
        if self.answer_after == "":
            raise UsageError("--answer-after is empty. Give the text before each answer.")

    def forgotten_flags(self) -> list[str]:
        """The words that a command must repeat to resume this run."""
        given = {name: getattr(self, name) for name in FORGOTTEN if getattr(self, name)}
        return [word for name, value in given.items() for word in (f"--{name}", value)]


# A resumed run must be given these again.
FORGOTTEN = {f.name for f in fields(ObjectiveSettings) if not f.metadata.get("remembered", True)}
