"""Running text: predict each token from those before it. This is how GPT is pretrained."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from tfm.model.data.batches import Batch
from tfm.model.data.split import as_chunks, held_out_size, text_parts
from tfm.model.data.text import Windows, token_halves, write_text
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.likelihood import score_text
from tfm.model.evaluation.scores import Sample, Scores
from tfm.model.inference.generate import generate
from tfm.model.inference.settings import Sampling
from tfm.model.objectives.objective import Sums, by_doublings
from tfm.model.objectives.support.language import LanguageObjective
from tfm.model.objectives.support.preparation import MOST_HELD_OUT, Preparation, Prepared
from tfm.model.objectives.support.sampled_softmax import sampled_cross_entropy
from tfm.model.storage.record import DataSummary, Recipe
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import SPLITS, Split, read_tokens
from tfm.model.transformer import Transformer
from tfm.tokenizer.bpe import END_OF_TEXT
from tfm.tokenizer.chunks import Chunk
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.readers.known_layouts import TEXT
from tfm.tokenizer.readers.layout import Layout

FEWEST_TOKENS = {"train": 16, "valid": 2}
# See `batch`. The first three are shares of the run, and trade speed against a final fit.
_FULL_WINDOWS_FROM = 0.75
_SPLITTING_ENDS, _SPLITTING_FADES_FOR = 0.9, 0.3
_FULL_WINDOW_EVERY = 8  # steps
_COUNTED_TOKENS = 2_000_000  # enough to tell how common each token is


class Text(LanguageObjective):
    name = "text"
    learns_from = "running text"
    description = "a decoder that predicts the next token"
    layouts: ClassVar[tuple[Layout, ...]] = TEXT
    flags: ClassVar[tuple[str, ...]] = ("split_tokens", "sampled_softmax", "surprise")
    embeds_by_spelling = True
    special_tokens: ClassVar[Sequence[str]] = (END_OF_TEXT,)
    train: Windows

    @classmethod
    def prepare(cls, job: Preparation) -> Prepared:
        corpus = job.corpus
        total = sum(len(chunk.text) for chunk in corpus.chunks())
        wanted = held_out_size(total, MOST_HELD_OUT)
        noun = "documents" if corpus.has_documents else "passages"
        if not corpus.has_documents and wanted < 512:
            noun = ""  # Do not report equal blocks in a short text: they occur by chance.
        sides = job.splitter.split(
            lambda: text_parts(corpus, wanted),
            lambda part: part[1],
            total,
            noun,
            text_parts(job.valid, wanted) if job.valid else wanted,
        )
        sides = job.splitter.without_copies(sides, lambda p: p[1], lambda p, text: (p[0], text))

        def texts() -> Iterator[str]:
            return (text for _, text in sides.train())

        job.check_spelling(texts(), "text", is_written=cls.architectures == ("decoder",))
        tokenizer = job.tokenizer_for(texts(), sides.size, specials=cls.special_tokens)
        documents = 1

        def training_text() -> Iterator[Chunk]:
            nonlocal documents
            for chunk in as_chunks(sides.train()):
                if chunk.ends_document:
                    documents += 1
                yield chunk

        train_bytes = write_text(job.folder, "train", tokenizer, training_text())
        valid_bytes = write_text(job.folder, "valid", tokenizer, as_chunks(sides.valid))
        train, valid = (len(read_tokens(job.folder, split)) - 1 for split in SPLITS)
        if train < FEWEST_TOKENS["train"] or valid < FEWEST_TOKENS["valid"]:
            where = " to --valid" if job.valid and train >= FEWEST_TOKENS["train"] else ""
            raise TfmError(
                f"The text is too short: {train:,} tokens to train on and {valid:,} to validate "
                f"on, where at least {FEWEST_TOKENS['train']} and {FEWEST_TOKENS['valid']} are "
                f"needed. Give more text{where}."
            )
        summary = DataSummary(train, train_bytes, valid, valid_bytes, documents=documents)
        return Prepared(tokenizer, summary)

    @classmethod
    def defaults(cls, usual: Recipe, data: DataSummary) -> dict[str, Any]:
        """A text that is read many times is harder to learn by heart if its tokens vary."""
        if usual.start_from:
            return {}
        epochs = usual.expected_steps * usual.batch_tokens / (data.train_tokens + 1)
        if not usual.sampled_softmax:
            return {"split_tokens": by_doublings(epochs, start=3, each=0.05, most=0.25)}
        # A run with a sampled softmax has a larger vocabulary, so each token is rarer, and sooner
        # learned by heart. The factors were tuned on validation text.
        return {
            "split_tokens": by_doublings(epochs, start=2, each=0.09, most=0.25),
            "label_smoothing": by_doublings(epochs, start=4, each=0.025, most=0.03),
            "weight_decay": round(1.4 * usual.weight_decay, 2)
            if epochs > 4
            else usual.weight_decay,
            "embedding_lr": min(usual.lr, 2 * usual.embedding_lr),
        }

    @classmethod
    def evaluate(cls, job: Evaluation) -> Scores:
        return score_text(job)

    def open(self, split: Split) -> Windows:
        halves = token_halves(self.tokenizer) if self.recipe.split_tokens else None
        return Windows(read_tokens(self.folder, split), self.recipe.window, halves)

    def batch(self, network: Transformer, step: int, progress: float) -> Batch:
        recipe = self.recipe
        # Short windows are cheaper and teach nearly as much, until the last part of the run.
        # An occasional full one keeps the model able to use its whole context all along.
        is_full = progress >= _FULL_WINDOWS_FROM or step % _FULL_WINDOW_EVERY == 0
        window = recipe.window if is_full else recipe.short_context
        # Splitting fades out, so that the model ends up fitted to text as it is really encoded.
        fade = (_SPLITTING_ENDS - progress) / _SPLITTING_FADES_FOR
        splits = recipe.split_tokens * min(1.0, max(0.0, fade))
        return self.train.batch(recipe.seed, step - 1, recipe.batch_tokens, window, splits)

    def loss(self, network: Transformer, batch: Batch) -> tuple[Tensor, Sums]:
        if not (self.recipe.sampled_softmax and network.training):
            return super().loss(network, batch)
        smoothing = self.recipe.label_smoothing
        return sampled_cross_entropy(network, batch, self._frequencies, smoothing), {}

    @functools.cached_property
    def _frequencies(self) -> np.ndarray:
        tokens = self.train.tokens[:: 1 + len(self.train.tokens) // _COUNTED_TOKENS]
        return np.bincount(tokens, minlength=self.tokenizer.vocab_size) / len(tokens)

    def samples(self, model: Callable[[], Model], final: bool) -> list[Sample]:
        if not final:
            return []
        prompt = " ".join(self._held_out_words()[:4])[:40]
        length = 80 if model().config.width < 512 else 32
        sampling = Sampling(max_tokens=length, temperature=0.8, seed=self.recipe.seed)
        return [Sample(prompt, generate(model(), prompt, sampling).text, continues=True)]

    def _held_out_words(self) -> list[str]:
        """The first whole line of the validation text that has a few words in it."""
        text = self.tokenizer.decode(self.valid.tokens[1:2000].tolist())
        for id in self.tokenizer.special_ids:
            text = text.replace(self.tokenizer.decode([id]), "\n")
        lines = [line.split() for line in text.replace("\ufffd", "").splitlines()] or [[]]
        return next((line for line in lines[1:] if len(line) >= 6), max(lines, key=len))
