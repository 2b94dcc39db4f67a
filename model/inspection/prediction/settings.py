"""The settings of `tfm explain-prediction` and of the API, checked without loading anything."""

from dataclasses import dataclass
from typing import ClassVar

from tfm.model.inference.settings import Sampling
from tfm.model.inspection.settings import ViewSettings, check_text
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.flags import flag


@dataclass(frozen=True)
class PredictionSettings(ViewSettings):
    """What to explain."""

    command: ClassVar[str] = "explain-prediction"

    view: str | None = flag(
        None,
        "overview, next, lens, attribution, patching, circuit, words, tracing or neuron. The other "
        "flags imply one.",
        "VIEW",
    )
    answer: str | None = flag(None, "The answer to explain. Default: the likeliest token.", "WORDS")
    versus: str | None = flag(None, "Explain why the answer beats this one.", "WORDS")
    input: str | None = flag(
        None,
        "Prompts to average over, or to find a circuit from: a table or JSON Lines with text, "
        "answer, versus, compare or subject. With --neuron, a corpus.",
        "FILE",
        implies="circuit",
    )
    encoding: str | None = flag(None, "That file's encoding, if it cannot be told.", "NAME")
    compare: str | None = flag(
        None, "For patching: the text with the key word changed.", "TEXT", implies="patching"
    )
    subject: str | None = flag(
        None,
        "For tracing: the words that the fact is about.",
        "WORDS",
        views=("tracing",),
        implies="tracing",
    )
    neuron: str | None = flag(
        None,
        "Show what excites this neuron in the text of --input.",
        "L.I",
        views=("neuron",),
        implies="neuron",
    )
    head: str | None = flag(None, "Show what this head looked at, not the strongest.", "L.H")
    temperature: float | None = flag(
        None, "A temperature to show. Default: 0.5 and 2.", "T", implies="next"
    )
    top_k: int | None = flag(None, "A top-k to show. Default: 3.", "K", implies="next")
    top_p: float | None = flag(None, "A top-p to show. Default: 0.9.", "P", implies="next")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("answer", "versus", "subject"):
            if getattr(self, name) == "":
                raise UsageError(f"--{name} is empty. Give a word, or a few.")
        if self.compare is not None:
            check_text(self.compare)
        top_p = 1.0 if self.top_p is None else self.top_p
        Sampling(temperature=self.temperature, top_k=self.top_k or 0, top_p=top_p)  # checks them
