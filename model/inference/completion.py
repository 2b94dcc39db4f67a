"""A generated text: while its tokens arrive (`Draft`), and when it is done (`Completion`)."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tfm.model.inference.decoding import end_ids
from tfm.tokenizer.stream import TextStream
from tfm.tokenizer.tokenizer import Tokenizer

StopReason = Literal["eos", "stop", "length", "filled", "labelled"]


@dataclass(frozen=True)
class Completion:
    """The new part of a text. The token that marks the end is in neither `text` nor `ids`."""

    text: str
    ids: list[int]
    stop_reason: StopReason
    tokens_per_second: float = 0.0  # after the prompt
    score: float | None = None  # from beam search: the log-probability over the length penalty
    alternatives: tuple["Completion", ...] = ()  # the other samples, or the next best of a search
    end_id: int | None = None  # the token that marked the end, if the model wrote one


NOTHING = Completion("", [], "eos")  # the answer to an empty line


class StopStrings:
    """Passes text on up to the first stop string, holding back what may be the start of one.

    >>> stops = StopStrings(["END"])
    >>> [stops.push(piece) for piece in ("an E", "gg. E", "ND.")], stops.found
    (['an ', 'Egg. ', ''], True)
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.held = ""
        self.found = False

    def push(self, piece: str) -> str:
        if not self.stops:
            return piece
        text = self.held + piece
        if starts := [text.index(stop) for stop in self.stops if stop in text]:
            self.found, self.held = True, ""
            return text[: min(starts)]
        may_begin_a_stop = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self.stops)
        )
        cut = next(may_begin_a_stop, len(text))
        self.held = text[cut:]
        return text[:cut]


class Draft:
    """Collects one text's tokens, turns them into characters and decides when it has ended.

    `prefix` is the end of the prompt that the first token repeats; see prompts.py.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_tokens: int,
        stops: Sequence[str] | None = None,
        *,
        prefix: str = "",
        continues: bool = True,
    ) -> None:
        self.ids: list[int] = []
        self.stop_reason: StopReason | None = None
        self._tokenizer = tokenizer
        self._ends = end_ids(tokenizer)
        self._end_id: int | None = None
        self._max_tokens = max_tokens
        self._prefix = prefix
        self._stream = TextStream(tokenizer, continues=continues)
        self._stops = StopStrings(stops or ())
        self._pieces: list[str] = []

    def add(self, token: int) -> str:
        """Take the next token, and return the text that is now certain."""
        prefix, self._prefix = self._prefix, ""
        if prefix and self._tokenizer.token_bytes(token) == prefix.encode():
            return ""  # only what the prompt had already
        piece = ""
        if token in self._ends:
            self.stop_reason, self._end_id = "eos", token
        else:
            self.ids.append(token)
            piece = self._stops.push(self._stream.push(token).removeprefix(prefix))
            if len(self.ids) >= self._max_tokens:
                self.stop_reason = "length"
        if self.stop_reason and not self._stops.found:
            piece += self._stops.push(self._stream.flush()) + self._stops.held
        if self._stops.found:
            self.stop_reason = "stop"
        self._pieces.append(piece)
        return piece

    def finish(self, tokens_per_second: float = 0.0, score: float | None = None) -> Completion:
        text, reason = "".join(self._pieces), self.stop_reason or "length"
        return Completion(text, self.ids, reason, tokens_per_second, score, end_id=self._end_id)


class Stopwatch:
    """Measures tokens a second after the prompt. The first token comes with the prompt."""

    def __init__(self) -> None:
        self._steps = 0
        self._began = self._first = self._latest = time.perf_counter()

    def step(self) -> None:
        self._steps += 1
        self._latest = time.perf_counter()
        if self._steps == 1:
            self._first = self._latest

    @property
    def tokens_per_second(self) -> float:
        seconds = self._latest - (self._first if self._steps > 1 else self._began)
        return max(self._steps - 1, 1) / max(seconds, 1e-9)
