"""The one way in to generation, for the command and for programs alike.

The model decides the task, and the settings decide how its tokens are chosen (tasks.py):

    model             task                  done by
    decoder           continue, or chat     sampling.py; with --beam or --n-best, beam_search.py
    encoder-decoder   translate             beam_search.py; with a flag of chance, sampling.py
    encoder           fill in each [MASK]   blanks.py
    classifier        label a text          labels.py
    tagger            label each word       labels.py
"""

import dataclasses
import functools
import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from tfm.model.hooks import Hooks
from tfm.model.inference import translation
from tfm.model.inference.beam_search import beam_search
from tfm.model.inference.blanks import Filled, guess_blanks
from tfm.model.inference.chat import (
    ChatTemplate,
    ChatWithTools,
    Conversation,
    Message,
    is_conversation,
    with_system,
)
from tfm.model.inference.completion import NOTHING, Completion
from tfm.model.inference.encoder_input import TextPair, check_texts
from tfm.model.inference.labels import classify, tag
from tfm.model.inference.new_only import NewOnly
from tfm.model.inference.prompts import Prompt, read_prompt, token_limit
from tfm.model.inference.sampling import sample, sample_whole
from tfm.model.inference.settings import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_BEAM,
    DEFAULT_GUESSES,
    DEFAULT_LENGTH_PENALTY,
    Framing,
    Sampling,
    Search,
    Steering,
)
from tfm.model.inference.steering import SteeringVector
from tfm.model.inference.tasks import WRITING, check_settings, choose_search, require_task, task_of
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, ignore

Input = str | Sequence[int] | TextPair | Sequence[Message] | ChatWithTools
Progress = Callable[[int], None]  # told how many more texts are done

# The default settings
_SAMPLING, _SEARCH, _FRAMING, _STEERING = Sampling(), Search(), Framing(), Steering()


class Generator:
    """A model that is ready to answer prompts, with settings that were checked against it."""

    def __init__(
        self,
        model: Model,
        sampling: Sampling = _SAMPLING,
        search: Search = _SEARCH,
        framing: Framing = _FRAMING,
        notify: Notify = ignore,
        inform: Notify | None = None,
        *,
        steering: Steering = _STEERING,
        hooks: Hooks | None = None,
    ) -> None:
        """`notify` gets the warnings. `inform` gets the other notices, or else `notify` does.

        `hooks` act in every forward pass: first on the prompts, then on each step's new tokens.
        """
        self.task = task_of(model)
        self.notify, self.inform = notify, inform or notify
        self.search = choose_search(self.task, sampling, search)
        check_settings(model, sampling, search, framing, steering, notify)
        self.hooks = hooks or {}
        self.template = ChatTemplate.of(model) if framing.chat else None
        self.system, self.pair, self.prefix = framing.system, framing.pair, framing.prefix
        if steering.steer and sampling.seed is None:  # both texts need the same random numbers
            sampling = dataclasses.replace(sampling, seed=secrets.randbits(32))
        self.sampling = sampling.for_chat() if framing.chat else sampling
        self.new_only = NewOnly(model, sampling.stop) if sampling.new_only else None
        new_tokens = token_limit(model, self.sampling) if self.writes else 0
        self.model = dataclasses.replace(
            model, network=with_kernels(model.network, self.inform, new_tokens)
        )
        self.steering = SteeringVector.of(self.model, steering) if steering.steer else None

    @property
    def writes(self) -> bool:
        return self.task in WRITING

    def run(
        self,
        prompts: Sequence[Input],
        batch_size: int | None = None,
        progress: Progress = lambda count: None,
    ) -> Iterator[Completion]:
        """Each prompt's samples, in order. A prompt gets what it would get alone."""
        if self.task == "translate":
            yield from self._translate(prompts, batch_size, progress)
        elif self.new_only:
            yield from self._continue_new_only(self.new_only, prompts, batch_size, progress)
        elif self.task == "continue":
            yield from self._continue(prompts, batch_size, progress)
        else:
            yield from self._run_encoder(prompts, batch_size, progress)

    def stream(self, prompt: Input) -> Iterator[str | Completion]:
        """For each of a prompt's texts in turn: its pieces as they come, then its Completion."""
        if self.task == "continue" and not (self.search or self.new_only or self.steering):
            for start in self._samples_of(self._read(prompt)):
                events = sample(self.model, [start], self.sampling, self.hooks)
                yield from (event for _, event in events)
            return
        for best in self.run([prompt]):  # these texts are known only when they are whole
            for found in (best, *best.alternatives):
                yield from (found.text, found)

    def conversation(self) -> Conversation:
        if self.sampling.samples > 1 or (self.search and self.search.n_best > 1):
            raise UsageError(
                "A conversation has one answer a turn. Leave out --samples and --n-best."
            )
        return Conversation(self.model, self.system)

    def _continue(
        self, prompts: Sequence[Input], batch_size: int | None, progress: Progress
    ) -> Iterator[Completion]:
        starts = (start for prompt in prompts for start in self._samples_of(self._read(prompt)))
        for completion in self._in_batches(starts, batch_size):
            yield completion
            progress(1)

    def _continue_new_only(
        self, new: NewOnly, prompts: Sequence[Input], batch_size: int | None, progress: Progress
    ) -> Iterator[Completion]:
        """Samples that were not found are NOTHING, so that the results stay in step."""
        wanted = self.sampling.samples
        for prompt in prompts:
            start = self._read(prompt)
            starts = (dataclasses.replace(start, sample=n) for n in itertools.count())
            draws = self._in_batches(starts, batch_size)
            text = prompt if isinstance(prompt, str) else self.model.tokenizer.decode(start.ids)
            kept = new.keep(text, draws, wanted, self.inform, self.notify)
            yield from kept + [NOTHING] * (wanted - len(kept))
            progress(wanted)

    def _in_batches(self, starts: Iterator[Prompt], size: int | None) -> Iterator[Completion]:
        size = max(1, (size or DEFAULT_BATCH_SIZE) // self._beam)
        while batch := list(itertools.islice(starts, size)):
            yield from self._complete(batch)

    def _translate(
        self, prompts: Sequence[Input], batch_size: int | None, progress: Progress
    ) -> list[Completion]:
        sources = translation.read_sources(self.model, prompts, self.prefix, self.notify)
        starts = [start for source in sources for start in self._samples_of(source)]
        results = [NOTHING] * len(starts)
        progress(sum(not start.source for start in starts))
        for batch in translation.batches_by_length(starts, self._beam, batch_size):
            search = self.search
            if search and starts[batch[0]].has_blanks and not search.is_wanted:
                search = dataclasses.replace(search, beam=1)  # a wider beam leaves T5's blanks out
            found = self._decode([starts[index] for index in batch], self.hooks, search)
            for index, completion in zip(batch, found, strict=True):
                results[index] = translation.on_one_line(completion)
            progress(len(batch))
        if self.sampling.max_tokens is None:
            translation.report_unfinished(self.model, results, self.notify)
        return results

    def _run_encoder(
        self, prompts: Sequence[Input], batch_size: int | None, progress: Progress
    ) -> Iterator[Completion]:
        model, pair, notify, hooks = self.model, self.pair, self.notify, self.hooks
        pairs = [one.pair if isinstance(one, TextPair) else pair for one in prompts]
        firsts = [one.text if isinstance(one, TextPair) else one for one in prompts]
        texts = check_texts(model, firsts, pair, notify)
        size, top = batch_size or DEFAULT_BATCH_SIZE, self.sampling.top_k or DEFAULT_GUESSES
        for start in range(0, len(texts), size):
            batch = texts[start : start + size]
            # An empty line among many stays empty.
            wanted = [text for text in batch if text.strip() or len(texts) == 1]
            found: Iterator[Completion]
            if self.task == "classify":
                with_pairs = zip(batch, pairs[start : start + size], strict=True)
                both = [(text, second) for text, second in with_pairs if text in wanted]
                found = iter(classify(model, both, notify, hooks) if both else ())
            elif self.task == "tag":
                found = (tag(model, text, hooks) for text in wanted)
            else:
                found = (guess_blanks(model, text, pair, top, notify, hooks) for text in wanted)
            yield from (next(found) if text in wanted else NOTHING for text in batch)
            progress(len(batch))

    def _complete(self, batch: Sequence[Prompt]) -> Sequence[Completion]:
        if self.steering:
            decode = functools.partial(self._decode, search=self.search)
            return self.steering.compare(batch, decode, self.hooks)
        return self._decode(batch, self.hooks, self.search)

    def _decode(
        self, batch: Sequence[Prompt], hooks: Hooks, search: Search | None
    ) -> list[Completion]:
        if search:
            return beam_search(self.model, batch, search, self.sampling, hooks)
        return sample_whole(self.model, batch, self.sampling, hooks)

    def _read(self, prompt: Input) -> Prompt:
        tools = None
        if isinstance(prompt, ChatWithTools):
            tools = prompt.tools
            prompt = prompt.messages
        if self.template and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if self.template and is_conversation(prompt):
            messages = with_system(cast(Sequence[Message], prompt), self.system)
            prompt = self.template.prompt(messages, tools)
        return read_prompt(self.model, prompt, self.sampling.back_up, self.notify)

    def _samples_of(self, start: Prompt) -> Iterator[Prompt]:
        return (dataclasses.replace(start, sample=n) for n in range(self.sampling.samples))

    @property
    def _beam(self) -> int:
        return self.search.width if self.search else 1


def generate(
    model: Model,
    prompt: Input,
    sampling: Sampling = _SAMPLING,
    search: Search = _SEARCH,
    notify: Notify = ignore,
) -> Completion:
    """The first result for one prompt."""
    return next(Generator(model, sampling, search, notify=notify).run([prompt], batch_size=1))


def translate(
    model: Model,
    sentences: Sequence[str],
    *,
    beam: int = DEFAULT_BEAM,
    length_penalty: float = DEFAULT_LENGTH_PENALTY,
    n_best: int = 1,
    max_tokens: int | None = None,
    progress: Progress = lambda count: None,
    notify: Notify = ignore,
) -> list[Completion]:
    """One translation for each sentence, in order. Each is one line; a blank sentence gives ""."""
    require_task(model, "translate")
    sampling, search = Sampling(max_tokens=max_tokens), Search(beam, length_penalty, n_best)
    return list(Generator(model, sampling, search, notify=notify).run(sentences, progress=progress))


def fill_blanks(
    model: Model, text: str, top: int = DEFAULT_GUESSES, notify: Notify = ignore
) -> Filled:
    """The `top` likeliest tokens for each [MASK] in `text`."""
    require_task(model, "fill")
    return cast(Filled, generate(model, text, Sampling(top_k=top), notify=notify))
