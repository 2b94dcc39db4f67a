"""A corpus as batches of passages that fit a model's context, read as a stream."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tfm.model.inference.generate import translate
from tfm.model.inference.openings import learned_a_list
from tfm.model.inspection.heads import StackName
from tfm.model.inspection.tokens import special_ids_around
from tfm.model.inspection.view import ViewInput
from tfm.model.storage.run import Model
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.settings import ReadSettings

LONGEST = 1_024  # tokens in a passage; attention's cost grows with the square of this
TOKENS_AT_ONCE = 1_024  # enough for efficient matrix products; more would leave the CPU's cache
CHARACTERS_AT_ONCE = 20_000  # of a document, to tokenize
SORTED_AT_ONCE = 256  # passages; those of like length share a batch, so that little is padding


class Passage(NamedTuple):
    ids: list[int]
    own: slice  # the text's tokens, without the special ones around them
    source: list[int]  # for a translator's decoder, what its encoder reads; else empty


def read_passages(
    given: ViewInput, path: str, reading: ReadSettings, stack: StackName
) -> Iterator[list[Passage]]:
    """What enters this stack. A translator's decoder reads its own translation of each line."""
    model = given.model
    translates = model.config.architecture == "encoder-decoder"
    by_line = translates or learned_a_list(model)
    corpus = Corpus(
        [path], reading, given.notify, lists="always" if by_line else "never", split=None
    )
    size = sum(file.stat().st_size for file in corpus.files if file.is_file())
    passages, done = _passages(model, corpus), 0
    while pool := list(itertools.islice(passages, SORTED_AT_ONCE)):
        for batch in _batches(pool):
            yield _translated(model, batch) if translates and stack == "decoder" else batch
            done += sum(len(piece) for x in batch for piece in model.tokenizer.pieces(x.ids[x.own]))
            given.progress("Reading the text, in kB", done // 1000, max(size, done) // 1000 + 1)


def _passages(model: Model, corpus: Corpus) -> Iterator[Passage]:
    """Each document starts a new passage, and a long one fills several."""
    opening, closing = _frame(model)
    room = max(1, min(model.config.context, LONGEST) - len(opening) - len(closing))

    def framed(ids: list[int]) -> Passage:
        return Passage(opening + ids + closing, slice(len(opening), len(opening) + len(ids)), [])

    ids: list[int] = []
    for chunk in corpus.chunks(CHARACTERS_AT_ONCE):
        ids += model.tokenizer.encode(chunk.text)
        while len(ids) >= room or (ids and chunk.ends_document):
            yield framed(ids[:room])
            ids = ids[room:]
    if ids:
        yield framed(ids)


def _frame(model: Model) -> tuple[list[int], list[int]]:
    """The special tokens that the model reads before a text, and after it."""
    specials, (opening, closing) = model.tokenizer.specials, special_ids_around(model.tokenizer)
    if model.config.architecture == "encoder-decoder":
        return [], _present(specials.eos)
    if model.config.architecture == "encoder":
        return opening, closing
    return _present(specials.bos) if learned_a_list(model) else opening, []


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch: list[Passage] = []
    for passage in sorted(passages, key=lambda passage: len(passage.ids)):
        if batch and (len(batch) + 1) * len(passage.ids) > TOKENS_AT_ONCE:
            yield batch
            batch = []
        batch.append(passage)
    yield batch


def _translated(model: Model, sources: list[Passage]) -> list[Passage]:
    texts = [model.tokenizer.decode(source.ids[source.own]) for source in sources]
    start = _present(model.tokenizer.specials.bos)
    targets = [[*start, *x.ids][: model.config.context] for x in translate(model, texts, beam=1)]
    pairs = zip(targets, sources, strict=True)
    return [Passage(ids, slice(0, len(ids)), source.ids) for ids, source in pairs]


def _present(id: int | None) -> list[int]:
    return [] if id is None else [id]
