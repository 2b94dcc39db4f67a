"""The objectives' own flags. They stand here so that `tfm train --help` needs no torch.

An objective lists the flags that it takes in `flags`, and finds their values in `options`.
`least` and `below` bound a number. A resumed run forgets a flag with `remembered=False`.
"""

from dataclasses import dataclass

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
