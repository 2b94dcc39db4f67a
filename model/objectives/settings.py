"""The objectives' own flags. They stand here so that `tfm train --help` needs no torch.

An objective lists the flags that it takes in `flags`, and finds their values in `options`.
`least` and `below` bound a number.
"""

from dataclasses import dataclass, fields

from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.flags import flag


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
