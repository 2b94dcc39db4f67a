"""What `tfm generate` does with each kind of model."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence

from tfm.cli.commands.generate import Request
from tfm.cli.console import note, show, warn, write_json
from tfm.cli.generate_output import Printer
from tfm.cli.views import generation as views
from tfm.model.inference.blanks import BLANK, fill_blanks
from tfm.model.inference.chat import Conversation
from tfm.model.inference.completion import Completion
from tfm.model.inference.generate import generate_many, require_architecture, stream
from tfm.model.inference.int8 import quantize
from tfm.model.inference.packing import pack, packing_pays
from tfm.model.inference.search import search_many
from tfm.model.inference.settings import DEFAULT_BATCH_SIZE, DEFAULT_MAX_TOKENS, Sampling, Search
from tfm.model.inference.translation import translate_with
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.corpus import read_lines

GUESSES = 5


def run(model: Model, request: Request, *, int8: bool) -> None:
    if request.chat.chat or request.output.copied:
        require_architecture(model, "decoder")
    if request.chat.chat:
        Conversation(model)  # refuses a model with no template before anything is typed
        request = dataclasses.replace(request, sampling=request.sampling.for_chat())
    printer = Printer(model, request)
    if int8:
        model = quantize(model, warn, consume=True)
    elif packing_pays(model, _tokens_one_at_a_time(model, request)):
        model = pack(model, consume=True)
    if model.config.architecture == "encoder":
        _fill(model, request)
    elif model.config.architecture == "encoder-decoder":
        _translate(model, request, printer)
    elif request.chat.chat and request.texts is None:
        _converse(model, request, printer)
    else:
        _continue(model, request, printer)


def _tokens_one_at_a_time(model: Model, request: Request) -> int:
    """How many tokens may be written outside a batch."""
    texts = len(request.texts or [""]) * request.sampling.samples
    streamed = request.batch.input is None and not request.output.json
    alone = texts == 1 or streamed or request.batch.batch_size == 1
    if model.config.architecture != "decoder" or request.search.is_wanted or not alone:
        return 0
    return texts * (request.sampling.max_tokens or DEFAULT_MAX_TOKENS)


def _continue(model: Model, request: Request, printer: Printer) -> None:
    if request.texts is None and not sys.stdin.isatty():
        note("There is no PROMPT, so the model starts afresh. To read one from stdin, give -.")
    if not request.search.is_wanted:
        _warn_of_unused(request.search, "without --beam")
    texts = [""] if request.texts is None else request.texts
    prompts: Sequence[str | list[int]] = texts
    if request.chat.chat:
        prompts = [Conversation(model, request.chat.system).ask(text) for text in texts]
    if request.batch.input is None and not request.output.json:
        printer.stream(texts[0], _events(model, prompts[0], request))
        return
    samples = request.sampling.samples
    with views.progress("Generating", len(texts) * samples, shown=printer.is_quiet) as advance:
        for index, completion in enumerate(_completions(model, prompts, request)):
            printer.result(texts[index // samples], completion, *divmod(index, samples))
            advance(1)


def _completions(
    model: Model, prompts: Sequence[str | list[int]], request: Request
) -> Iterator[Completion]:
    size = request.batch.batch_size or DEFAULT_BATCH_SIZE
    if request.search.is_wanted:
        return search_many(model, prompts, request.search, request.sampling, warn, size)
    return generate_many(model, prompts, request.sampling, warn, size)


def _events(model: Model, prompt: str | list[int], request: Request) -> Iterator[str | Completion]:
    """A search knows no text until its end, so each of its results comes as one piece."""
    if not request.search.is_wanted:
        return stream(model, prompt, request.sampling, warn)
    (best,) = _completions(model, [prompt], request)
    return (event for found in (best, *best.alternatives) for event in (found.text, found))


def _converse(model: Model, request: Request, printer: Printer) -> None:
    if request.sampling.samples > 1 or request.search.n_best > 1:
        raise UsageError("A conversation has one answer a turn. Leave out --samples and --n-best.")
    conversation = Conversation(model, request.chat.system)
    for turn, question in enumerate(_questions(request)):
        if question.strip():
            events = _events(model, conversation.ask(question, note), request)
            conversation.answered(printer.stream(question, events, turn).text)


def _questions(request: Request) -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from read_lines("-", request.reading, note)
        return
    note("Type a message and press Enter. Ctrl-D ends the conversation.")
    while True:
        views.invite()
        if not (line := sys.stdin.readline()):
            note("")
            return
        yield line.removesuffix("\n")


def _translate(model: Model, request: Request, printer: Printer) -> None:
    sentences = _lines(request, f"{model.name} translates. Give it a sentence")
    sampling, search = request.sampling, request.search
    if sampling.temperature == 0 and not search.is_wanted:
        search = dataclasses.replace(search, beam=1)
    drawn = sampling.asks_for_chance
    with views.progress("Translating", len(sentences) * sampling.samples) as advance:
        translations = translate_with(
            model,
            sentences,
            None if drawn else search,
            sampling,
            progress=advance,
            notify=warn,
            batch_size=request.batch.batch_size,
        )
    for index, translation in enumerate(translations):
        line, sample = divmod(index, sampling.samples)
        printer.result(sentences[line], translation, line, sample)
    unfinished = sum(translation.stop_reason == "length" for translation in translations)
    if unfinished and sampling.max_tokens is None:
        warn(
            f"{unfinished:,} of {len(translations):,} translations were cut, because they repeated "
            "themselves or filled the context. More training usually mends that."
        )


def _fill(model: Model, request: Request) -> None:
    if request.search.is_wanted:
        raise UsageError(f"{model.name} fills in blanks without a search. Use --top-k for a list.")
    _warn_of_unused(dataclasses.replace(request.sampling, top_k=0), "on a blank")
    texts = _lines(request, f"{model.name} fills in blanks. Give it a text with {BLANK} in it")
    for number, text in enumerate(texts, start=1):
        if len(texts) > 1 and text.strip() and BLANK not in text:
            raise UsageError(f"Line {number:,} has no {BLANK} to fill in. Add one, or empty it.")
    for index, text in enumerate(texts):
        if len(texts) > 1 and not text.strip():
            continue
        filled = fill_blanks(model, text, request.sampling.top_k or GUESSES, warn)
        if request.output.json:
            write_json({"prompt": text, "index": index, **views.blanks_json(filled)})
        else:
            show(views.blanks(text.split(BLANK), filled))


def _warn_of_unused(settings: Sampling | Search, where: str) -> None:
    for field in dataclasses.fields(settings):
        if getattr(settings, field.name) != field.default:
            warn(f"--{field.name.replace('_', '-')} has no effect {where}.")


def _lines(request: Request, hint: str) -> list[str]:
    """The texts for a model that has nothing to say without one, so that stdin is implied."""
    if request.texts is None and sys.stdin.isatty():
        raise UsageError(f"{hint}, or --input FILE.")
    if request.texts is None:
        return list(read_lines("-", request.reading, note))
    if request.batch.input is None:
        return request.texts[0].split("\n")
    return request.texts
