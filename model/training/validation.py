"""Looking at a model while it trains: its loss on held-out data, and examples of its work."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from tfm.model.config import ModelConfig
from tfm.model.inference.generate import Generator, fill_blanks, generate, translate
from tfm.model.inference.settings import Framing, Sampling
from tfm.model.kernels.switch import no_kernels
from tfm.model.shapes import count_parameters
from tfm.model.storage import layout
from tfm.model.storage.run import Model
from tfm.model.training.accuracy import accuracy
from tfm.model.training.data.batches import Batch, spread
from tfm.model.training.data.datasets import open_dataset
from tfm.model.training.data.examples import Examples
from tfm.model.training.data.pairs import Pairs
from tfm.model.training.evaluation import score_translations
from tfm.model.training.events import Example, TranslationScores
from tfm.model.training.recipe import Record
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import read_json, write_file
from tfm.tokenizer.readers.conversations import Conversation, Message
from tfm.tokenizer.tokenizer import Tokenizer

MOST_VALIDATIONS = 20  # enough points for a curve
_MOST_TRANSLATED = 2048  # about the size of a usual test set
QUESTIONS = f"{layout.DATA}/questions.json"
_ANSWER_TOKENS = 40  # a sentence or two


class Validation:
    """One fixed sample of the validation data, sized to take a few percent of the budget."""

    def __init__(self, folder: Path, record: Record, tokenizer: Tokenizer) -> None:
        data, recipe = open_dataset(folder, "valid", record, tokenizer), record.recipe
        self.folder, self.format, self.data, self.recipe = folder, record.data.format, data, recipe
        trained = recipe.expected_steps * recipe.batch_tokens
        # A 25th of the tokens trained on, but enough for a steady figure. A pretrained model is
        # slow, so against the clock it gets fewer.
        least = 2048 if recipe.start_from and recipe.seconds else 8192
        affordable = min(500_000, max(least, trained // 25))
        limit = len(data.tokens) if len(data.tokens) < 1.5 * affordable else affordable
        self.share = min(1.0, limit / len(data.tokens))
        sample = None if self.share == 1 else limit
        self.batches: list[Batch] = list(
            data.in_order(max(recipe.batch_tokens, recipe.window), sample)
        )
        # With answers to get right, a sample of the training items is scored too.
        self._training_batches: list[Batch] = []
        if record.data.answer_after is not None:
            trained_on = open_dataset(folder, "train", record, tokenizer)
            self._training_batches = list(trained_on.in_order(recipe.batch_tokens, affordable))
        self.count = sum(batch.count for batch in self.batches)
        self.size = sum(batch.size for batch in self.batches)
        # Scoring a token costs a third of training on it, so this spends 4% of the time.
        # Each validation also saves, which for a pretrained model costs as much as 1,000 tokens.
        cost = self.size / 3 + (1000 if recipe.start_from else 0)
        self.rounds = max(2, min(MOST_VALIDATIONS, int(0.04 * trained / cost)))

    def accuracies(self, network: Transformer) -> dict[str, float]:
        batches = {"train_accuracy": self._training_batches, "valid_accuracy": self.batches}
        return {name: round(accuracy(network, own), 5) for name, own in batches.items()}

    @no_kernels()  # here and below: for so few tokens, loading the compiled ones would not repay
    def translations(self, model: Model) -> list[Example]:
        """The same few sentences each time, so that one can watch them improve."""
        if not isinstance(self.data, Pairs):
            return []
        typical = self.data.lengths[:, 0].argsort(kind="stable")[len(self.data) // 4 :][:3]
        sources, references = self._sentences(model, self.data, typical.tolist())
        outputs = translate(model, sources, beam=1)
        return [Example(s, o.text, r) for s, o, r in zip(sources, outputs, references, strict=True)]

    @no_kernels()
    def closing_examples(self, model: Model) -> list[Example]:
        if isinstance(self.data, Pairs):
            return self.translations(model)
        if self.format == "conversations":
            return _answered_again(self.folder, model)
        if isinstance(self.data, Examples) and self._training_batches:
            return [_answered(model, *self.data.row(n)) for n in spread(len(self.data), 3)]
        if self.format == "lines":
            sampling = Sampling(
                temperature=1.0, seed=self.recipe.seed, samples=8, max_tokens=self.recipe.window
            )
            return [Example("", item.text) for item in Generator(model, sampling).run([""])]
        # The prompt is from the first line of the validation text that has a few words in it.
        text = model.tokenizer.decode(self.data.tokens[1:2000].tolist())
        for id in model.tokenizer.special_ids:
            text = text.replace(model.tokenizer.decode([id]), "\n")
        lines = [line.split() for line in text.replace("\ufffd", "").splitlines()] or [[]]
        words = next((line for line in lines[1:] if len(line) >= 6), max(lines, key=len))
        if model.config.architecture == "encoder":
            ids = model.tokenizer.encode(" ".join(words[:12]))[: min(24, model.config.context // 2)]
            return _blank_example(model, ids) if ids else []
        prompt = " ".join(words[:4])[:40]
        length = 80 if model.config.width < 512 else 32
        sampling = Sampling(max_tokens=length, temperature=0.8, seed=self.recipe.seed)
        return [Example(prompt, generate(model, prompt, sampling).text)]

    def scores(self, model: Model, spare: Callable[[], float]) -> TranslationScores | None:
        """BLEU and chrF, on as many of the sentences as the `spare` seconds allow."""
        if not isinstance(self.data, Pairs):
            return None
        chosen = spread(
            len(self.data), min(_MOST_TRANSLATED, max(32, round(len(self.data) * self.share)))
        )
        rounds = math.ceil(len(chosen) / 128)
        outputs: list[str] = []
        references: list[str] = []
        for first in range(rounds):
            before = spare()
            sources, wanted = self._sentences(model, self.data, chosen[first::rounds].tolist())
            outputs += [translation.text for translation in translate(model, sources)]
            references += wanted
            if 2 * spare() < before:  # another round would take more than is left
                break
        return score_translations(outputs, references)

    @staticmethod
    def _sentences(model: Model, data: Pairs, numbers: list[int]) -> list[list[str]]:
        sides = zip(*map(data.pair, numbers), strict=True)
        return [[model.tokenizer.decode(ids) for ids in side] for side in sides]


def closing_seconds(config: ModelConfig) -> float:
    """About how long the closing examples take: each token reads all weights, at 8 GB/s."""
    return _ANSWER_TOKENS * 4 * count_parameters(config) / 8e9


def write_questions(folder: Path, held_out: Sequence[Conversation], base: Model | None) -> None:
    """Store three short held-out questions, with the answers that `base` gives before tuning."""
    openings: dict[str, tuple[list[Message], str]] = {}
    for conversation in held_out:
        messages = conversation.messages
        roles = [message["role"] for message in messages]
        # The assistant may open with a greeting, which answers no question.
        replies = (n for n in range(1, len(roles)) if roles[n - 1 : n + 1] == ["user", "assistant"])
        if first := next(replies, 0):
            openings.setdefault(
                str(messages[:first]), (messages[:first], messages[first]["content"])
            )
    chosen = [openings[key] for key in sorted(openings, key=len)[:3]]
    answers = _answers(base, [asked for asked, _ in chosen]) if base else [None] * len(chosen)
    questions = [
        {"messages": asked, "reference": reference, "before": before}
        for (asked, reference), before in zip(chosen, answers, strict=True)
    ]
    write_file(folder / QUESTIONS, json.dumps({"version": layout.VERSION, "questions": questions}))


def _answered_again(folder: Path, model: Model) -> list[Example]:
    try:
        questions = read_json(layout.member(folder, QUESTIONS))["questions"]
        answers = _answers(model, [question["messages"] for question in questions])
        return [
            Example(q["messages"][-1]["content"], answer, q["reference"], q["before"])
            for q, answer in zip(questions, answers, strict=True)
        ]
    except (TfmError, OSError, KeyError, TypeError):  # the run is saved, and needs no examples
        return []


@no_kernels()
def _answers(model: Model, conversations: list[list[Message]]) -> list[str]:
    """Greedy, so that the answers before and after differ by the training alone."""
    sampling = Sampling(max_tokens=_ANSWER_TOKENS, temperature=0)
    answers = Generator(model, sampling, framing=Framing(chat=True)).run(conversations)
    return [answer.text + "…" * (answer.stop_reason == "length") for answer in answers]


def _blank_example(model: Model, ids: list[int]) -> list[Example]:
    """Hide the longest token near the middle, which is the likeliest to be a whole word."""
    decode = model.tokenizer.decode
    middle = range(len(ids) // 3, max(len(ids) // 3 + 1, 2 * len(ids) // 3))
    at = max(middle, key=lambda i: len(decode([ids[i]]).strip().replace("\ufffd", "")))
    word = decode([ids[at]], continues=True)
    before, after = decode(ids[:at]), decode(ids[at + 1 :], continues=True)
    text = f"{before}{' ' * word.startswith(' ')}[MASK]{after}".replace("\ufffd", "").strip()
    guesses = fill_blanks(model, text, top=3).blanks[0]
    return [Example(text, ", ".join(f"'{guess.word}'" for guess in guesses), word.strip())]


def _answered(model: Model, ids: list[int], scored: list[bool]) -> Example:
    """A held-out item's question, the model's answer, and the right one."""
    cut, decode = scored.index(True), model.tokenizer.decode
    sampling = Sampling(temperature=0, max_tokens=len(ids) - cut + 8, back_up=False)
    question = decode(ids[1:cut])
    return Example(question, generate(model, question, sampling).text, decode(ids[cut:-1]))
