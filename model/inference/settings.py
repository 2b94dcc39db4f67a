"""How text is generated. These are also the flags of `tfm generate`, so torch is not imported."""

import dataclasses
import math
import numbers
import typing
from dataclasses import dataclass
from typing import Any, Literal

from tfm.model.device import check_device_name
from tfm.tokenizer.common.errors import UsageError, did_you_mean
from tfm.tokenizer.common.flags import flag

DEFAULT_TEMPERATURE = 0.8
DEFAULT_MAX_TOKENS = 200
CHAT_MAX_TOKENS = 1_000
CHAT_TEMPERATURE = 0.3  # an answer should be right, more than surprising
DEFAULT_BEAM = 4  # as in the 2017 paper
DEFAULT_LENGTH_PENALTY = 1.0
DEFAULT_BATCH_SIZE = 16
DEFAULT_GUESSES = 5  # for a blank
DEFAULT_STRENGTH = 0.25  # more steers harder, and makes the text less fluent
MAX_BEAM = 1_024
PREFIX_HELP = 'Put before each sentence, such as T5\'s task: "translate English to German:".'

Quantization = Literal["int8", "int4"]


@dataclass(frozen=True)
class Sampling:
    """Choosing tokens."""

    max_tokens: int | None = flag(
        None,
        f"The most new tokens. Default: {DEFAULT_MAX_TOKENS}; {CHAT_MAX_TOKENS:,} with --chat; "
        "a whole translation.",
        "N",
    )
    temperature: float | None = flag(
        None,
        f"0 always takes the likeliest token; higher is wilder. Default: {DEFAULT_TEMPERATURE}; "
        f"{CHAT_TEMPERATURE} with --chat.",
        "T",
    )
    top_k: int = flag(0, "Choose among the K likeliest tokens, or list K for a blank.", "K")
    top_p: float = flag(1.0, "Keep the fewest tokens whose probabilities add up to P.", "P")
    min_p: float = flag(0.0, "Drop tokens below P times the likeliest's probability.", "P")
    repetition_penalty: float = flag(1.0, "Above 1 discourages tokens already used.", "R")
    stop: list[str] | None = flag(
        None, "End before this text; \\n is a line break. May be repeated.", "TEXT"
    )
    seed: int | None = flag(None, "The same seed gives the same text.", "N")
    samples: int = flag(1, "How many texts to draw for each prompt.", "N")
    new_only: bool = flag(False, "Give only distinct samples that are not in the training data.")
    back_up: bool = flag(
        True, "Let the model finish the token that a prompt breaks off in. On by default."
    )

    def __post_init__(self) -> None:
        if isinstance(self.stop, str | tuple):
            stops = [self.stop] if isinstance(self.stop, str) else list(self.stop)
            object.__setattr__(self, "stop", stops)
        check_types(self)
        if self.max_tokens is not None:
            _check("max_tokens", self.max_tokens, self.max_tokens >= 1, "at least 1")
        if self.temperature is not None:
            _check("temperature", self.temperature, 0 <= self.temperature < math.inf, "0 or more")
        if self.new_only and (self.temperature == 0 or self.top_k == 1):
            raise UsageError(
                "--new-only draws again and again, and greedy choice always gives the same text. "
                "Raise --temperature and --top-k, or leave out --new-only."
            )
        _check("top_k", self.top_k, self.top_k >= 0, "0 or more")
        _check("top_p", self.top_p, 0 < self.top_p <= 1, "above 0 and at most 1")
        _check("min_p", self.min_p, 0 <= self.min_p <= 1, "from 0 to 1")
        penalty = self.repetition_penalty
        _check("repetition_penalty", penalty, 0.01 <= penalty <= 100, "from 0.01 to 100")
        _check("samples", self.samples, 1 <= self.samples <= 1_000_000, "from 1 to 1,000,000")
        if not all(isinstance(stop, str) for stop in self.stop or ()):
            raise UsageError(f"--stop must be a text or a list of texts, not {self.stop!r}.")
        if "" in (self.stop or ()):
            raise UsageError("--stop is empty. Give the text to end before.")
        object.__setattr__(self, "stop", self.stop or None)

    def for_chat(self) -> "Sampling":
        """The same settings, with the defaults of a conversation."""
        return dataclasses.replace(
            self,
            max_tokens=self.max_tokens or CHAT_MAX_TOKENS,
            temperature=CHAT_TEMPERATURE if self.temperature is None else self.temperature,
        )

    @property
    def is_random(self) -> bool:
        """Whether something was set that only a random draw can honour, and a search cannot."""
        filtered = self.top_k > 0 or self.top_p < 1 or self.min_p > 0
        return bool(self.temperature) or filtered or self.samples > 1 or self.new_only


@dataclass(frozen=True)
class Search:
    """Beam search."""

    beam: int | None = flag(
        None,
        f"Search with N candidates at once, without chance. Default: {DEFAULT_BEAM} to translate.",
        "N",
    )
    length_penalty: float = flag(
        DEFAULT_LENGTH_PENALTY, "Higher favours longer texts; 0 ranks by probability alone.", "A"
    )
    n_best: int = flag(1, "Give the N best texts that the search found.", "N")

    def __post_init__(self) -> None:
        check_types(self)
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


@dataclass(frozen=True)
class Framing:
    """Around the prompt."""

    chat: bool = flag(False, "Answer PROMPT as an assistant, or with no PROMPT, converse.")
    system: str | None = flag(None, "With --chat: the assistant's standing instructions.", "TEXT")
    pair: str | None = flag(None, "For an encoder: a second sentence, after a separator.", "TEXT")
    prefix: str | None = flag(None, PREFIX_HELP, "TEXT")

    def __post_init__(self) -> None:
        check_types(self)
        if self.system is not None and not self.chat:
            raise UsageError("--system is part of a conversation. Add --chat.")


@dataclass(frozen=True)
class Steering:
    """Steering."""

    steer: str | None = flag(
        None, "Push the model towards this text's activations, such as 'I love'.", "TEXT"
    )
    away: str | None = flag(None, "And away from this text's, such as 'I hate'.", "TEXT")
    layer: int | None = flag(
        None, "The layer after which to push, from 0. Default: two thirds of the way up.", "N"
    )
    strength: float | None = flag(
        None,
        f"The push, as a share of the residual stream's length. Default: {DEFAULT_STRENGTH}.",
        "X",
    )

    def __post_init__(self) -> None:
        check_types(self)
        if self.steer is None:
            for name in changed_flags(self):
                raise UsageError(f'{name} is part of steering. Add --steer "TEXT".')
        elif not self.steer.strip():
            raise UsageError("--steer is empty. Give a text to steer towards, such as 'I love'.")
        if self.strength is not None:
            _check("strength", self.strength, abs(self.strength) <= 100, "from -100 to 100")


@dataclass(frozen=True)
class Batch:
    """Many prompts."""

    batch_size: int | None = flag(
        None, f"Texts to work on at once. Default: {DEFAULT_BATCH_SIZE}; more to translate.", "N"
    )

    def __post_init__(self) -> None:
        check_types(self)
        if self.batch_size is not None:
            _check("batch_size", self.batch_size, self.batch_size >= 1, "at least 1")


@dataclass(frozen=True)
class Machine:
    """Speed."""

    kernels: bool = flag(True, "--no-kernels runs the readable code alone, which is slower.")
    threads: int | None = flag(None, "CPU threads. Default: one for each core.", "N")

    def __post_init__(self) -> None:
        check_types(self)
        if self.threads is not None:
            _check("threads", self.threads, 1 <= self.threads <= 1_024, "from 1 to 1,024")


def check_together(sampling: Sampling, search: Search) -> None:
    if search.is_wanted and sampling.is_random:
        raise UsageError(
            "Beam search leaves nothing to chance, so it cannot take --temperature, --top-k, "
            "--top-p, --min-p, --samples or --new-only. Leave out those, or --beam and --n-best."
        )


def device_for(name: str, quantize: str | None) -> str:
    """The device to load a model on."""
    if quantize not in (None, *(kinds := typing.get_args(Quantization))):
        raise UsageError(f"--quantize must be {' or '.join(kinds)}, not {quantize!r}.")
    if quantize and check_device_name(name) not in ("auto", "cpu"):
        raise UsageError(
            f"--quantize {quantize} runs on the CPU. Leave it out, or use --device cpu."
        )
    return "cpu" if quantize else check_device_name(name)


def from_values(values: dict[str, Any], *groups: type) -> list[Any]:
    """Share a program's keyword arguments out among the classes of settings."""
    names = [{field.name for field in dataclasses.fields(group)} for group in groups]
    for name in values.keys() - (known := set().union(*names)):
        hint = "Give it to load." if name in ("quantize", "device") else did_you_mean(name, known)
        raise UsageError(f"Unknown setting '{name}'. {hint}")
    return [
        group(**{name: values[name] for name in own & values.keys()})
        for group, own in zip(groups, names, strict=True)
    ]


def changed_flags(settings: Any) -> list[str]:
    """The flags whose values are not their defaults."""
    fields = dataclasses.fields(settings)
    return [_flag(field.name) for field in fields if getattr(settings, field.name) != field.default]


_KINDS: dict[Any, tuple[type, str]] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    bool: (bool, "True or False"),
    str: (str, "a text"),
    list[str]: (list, "a text or a list of texts"),
}


def check_types(settings: Any) -> None:
    """A program may pass anything. numpy's numbers become Python's."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if value is None and field.default is None:
            continue
        wanted: Any = (typing.get_args(field.type) or [field.type])[0]
        wanted = wanted if wanted in _KINDS else str  # a Literal, which is a choice among texts
        kind, words = _KINDS[wanted]
        if not isinstance(value, kind) or isinstance(value, bool) != (wanted is bool):
            raise UsageError(f"{field.name} must be {words}, not {value!r}.")
        object.__setattr__(settings, field.name, wanted(value))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check(name: str, value: float, valid: bool, rule: str) -> None:
    """NaN fails every comparison, so it is never `valid`."""
    if not valid:
        raise UsageError(f"{_flag(name)} must be {rule}, not {value}.")
