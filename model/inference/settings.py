"""How text is generated. These are also the flags of `tfm generate`, so torch is not imported."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from tfm.tokenizer.errors import UsageError

DEFAULT_TEMPERATURE = 0.8
DEFAULT_MAX_TOKENS = 200
CHAT_MAX_TOKENS = 1_000
CHAT_TEMPERATURE = 0.3  # an answer should be right, more than surprising
DEFAULT_BEAM = 4
DEFAULT_LENGTH_PENALTY = 1.0
DEFAULT_BATCH_SIZE = 16
MAX_BEAM = 1_024


def _option(default: Any, metavar: str | None, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, "metavar": metavar})


@dataclass(frozen=True)
class Sampling:
    """Choosing tokens."""

    max_tokens: int | None = _option(
        None,
        "N",
        f"The most new tokens. Default: {DEFAULT_MAX_TOKENS}; {CHAT_MAX_TOKENS:,} with --chat; "
        "a whole translation.",
    )
    temperature: float | None = _option(
        None,
        "T",
        f"0 always takes the likeliest token; higher is wilder. Default: {DEFAULT_TEMPERATURE}; "
        f"{CHAT_TEMPERATURE} with --chat.",
    )
    top_k: int = _option(0, "K", "Choose among the K likeliest tokens, or list K for a blank.")
    top_p: float = _option(1.0, "P", "Keep the fewest tokens whose probabilities add up to P.")
    min_p: float = _option(0.0, "P", "Drop tokens below P times the likeliest's probability.")
    repetition_penalty: float = _option(1.0, "R", "Above 1 discourages tokens already used.")
    stop: list[str] | None = dataclasses.field(
        default=None, metadata={"help": "End before this text. May be repeated.", "metavar": "TEXT"}
    )
    seed: int | None = _option(None, "N", "The same seed gives the same text.")
    samples: int = _option(1, "N", "How many texts to draw for each prompt.")
    back_up: bool = _option(
        True, None, "Let the model finish the token that a prompt breaks off in."
    )

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            _check("max_tokens", self.max_tokens, self.max_tokens >= 1, "at least 1")
        if self.temperature is not None:
            _check("temperature", self.temperature, 0 <= self.temperature < math.inf, "0 or more")
        _check("top_k", self.top_k, self.top_k >= 0, "0 or more")
        _check("top_p", self.top_p, 0 < self.top_p <= 1, "above 0 and at most 1")
        _check("min_p", self.min_p, 0 <= self.min_p <= 1, "from 0 to 1")
        penalty = self.repetition_penalty
        _check("repetition_penalty", penalty, 0.01 <= penalty <= 100, "from 0.01 to 100")
        _check("samples", self.samples, 1 <= self.samples <= 1_000_000, "from 1 to 1,000,000")
        stops = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        if "" in stops:
            raise UsageError("--stop is empty. Give the text to end before.")
        object.__setattr__(self, "stop", stops or None)

    def for_chat(self) -> "Sampling":
        """The same settings, with the defaults of a conversation."""
        return dataclasses.replace(
            self,
            max_tokens=self.max_tokens or CHAT_MAX_TOKENS,
            temperature=CHAT_TEMPERATURE if self.temperature is None else self.temperature,
        )

    @property
    def asks_for_chance(self) -> bool:
        """Whether something was set that only a random draw can honour, and a search cannot."""
        filtered = self.top_k > 0 or self.top_p < 1 or self.min_p > 0
        return bool(self.temperature) or filtered or self.samples > 1


@dataclass(frozen=True)
class Search:
    """Beam search."""

    beam: int | None = _option(
        None,
        "N",
        f"Search with N candidates at once, without chance. Default: {DEFAULT_BEAM} to translate.",
    )
    length_penalty: float = _option(
        DEFAULT_LENGTH_PENALTY, "A", "Higher favours longer texts; 0 ranks by probability alone."
    )
    n_best: int = _option(1, "N", "Give the N best texts that the search found.")

    def __post_init__(self) -> None:
        _check("n_best", self.n_best, 1 <= self.n_best <= MAX_BEAM, f"from 1 to {MAX_BEAM:,}")
        _check("beam", self.width, 1 <= self.width <= MAX_BEAM, f"from 1 to {MAX_BEAM:,}")
        _check("n_best", self.n_best, self.n_best <= self.width, f"at most --beam ({self.width})")
        penalty = self.length_penalty
        _check("length_penalty", penalty, -10 <= penalty <= 10, "from -10 to 10")

    @property
    def width(self) -> int:
        return max(DEFAULT_BEAM, self.n_best) if self.beam is None else self.beam

    @property
    def is_wanted(self) -> bool:
        return self.beam is not None or self.n_best > 1


def _check(name: str, value: float, valid: bool, rule: str) -> None:
    """NaN fails every comparison, so it is never `valid`."""
    if not valid:
        raise UsageError(f"--{name.replace('_', '-')} must be {rule}, not {value}.")
