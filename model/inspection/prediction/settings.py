"""What can be asked about a prediction. These are also the command's flags, so no torch here."""

from dataclasses import dataclass
from typing import Literal, get_args

from tfm.model.inference.settings import Sampling, check_types
from tfm.model.inspection.limits import check_text
from tfm.tokenizer.common.errors import UsageError, did_you_mean
from tfm.tokenizer.common.flags import flag

View = Literal["overview", "next", "lens", "attribution", "patching", "circuit"]
VIEWS: tuple[View, ...] = get_args(View)


@dataclass(frozen=True)
class Question:
    """What to explain."""

    view: View | None = flag(
        None,
        "overview, next, lens, attribution, patching or circuit. Other flags imply one.",
        "VIEW",
    )
    answer: str | None = flag(None, "The token to explain. Default: the likeliest.", "WORD")
    versus: str | None = flag(None, "Explain why the answer beats this token.", "WORD")
    compare: str | None = flag(
        None, "For patching: the text with the word that matters changed.", "TEXT"
    )
    input: str | None = flag(
        None, "For a circuit: a table or JSON Lines with text, answer, versus, compare.", "FILE"
    )
    encoding: str | None = flag(None, "That file's encoding, if it cannot be told.", "NAME")
    head: str | None = flag(None, "Show what this head looked at, not the strongest.", "L.H")
    seed: int = flag(0, "For a circuit's held-out prompts and random heads.", "N")

    def __post_init__(self) -> None:
        check_types(self)
        if self.view is not None and self.view not in VIEWS:
            raise UsageError(f"There is no view '{self.view}'. {did_you_mean(self.view, VIEWS)}")
        for name in ("answer", "versus"):
            if getattr(self, name) == "":
                raise UsageError(f"--{name} is empty. Give one token, such as a short word.")
        if self.compare is not None:
            check_text(self.compare)


@dataclass(frozen=True)
class Reading:
    """How the text is read."""

    start_token: bool = flag(False, "Put the begin-of-text token first, as TransformerLens does.")
    chat: bool = flag(False, "TEXT is a user's message; explain the reply's next token.")
    system: str | None = flag(None, "With --chat, the system message.", "TEXT")
    target: str | None = flag(
        None, "A translation or, with --chat, a reply so far. Its next token is explained.", "TEXT"
    )
    pair: str | None = flag(None, "For an encoder, the second of two sentences.", "TEXT")

    def __post_init__(self) -> None:
        check_types(self)
        if self.system is not None and not self.chat:
            raise UsageError("--system belongs to a conversation. Add --chat, or leave it out.")
        for text in filter(None, (self.target, self.pair)):
            check_text(text)


@dataclass(frozen=True)
class Filters:
    """Sampling, as the next view shows it."""

    temperature: float | None = flag(None, "A temperature to show. Default: 0.5 and 2.", "T")
    top_k: int | None = flag(None, "A top-k to show. Default: 3.", "K")
    top_p: float | None = flag(None, "A top-p to show. Default: 0.9.", "P")

    def __post_init__(self) -> None:
        check_types(self)
        top_p = 1.0 if self.top_p is None else self.top_p
        Sampling(temperature=self.temperature, top_k=self.top_k or 0, top_p=top_p)  # checks them
