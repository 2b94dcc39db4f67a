"""Masked text: guess hidden tokens from those on both sides. This is how BERT is pretrained."""

from collections.abc import Callable
from typing import Any

from tfm.model.data.text import Windows, masked_windows
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.likelihood import score_text
from tfm.model.evaluation.scores import Sample, Scores
from tfm.model.inference.generate import fill_blanks
from tfm.model.objectives.text import Text
from tfm.model.storage.record import DataSummary, Recipe
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import Split, read_tokens
from tfm.tokenizer.bpe import END_OF_TEXT, MASK
from tfm.tokenizer.readers.known_layouts import CONVERSATIONS, TEXT

SCORED_MASK_SHARE = 0.15  # as in BERT
TRAINED_MASK_SHARE = 0.3  # a model that starts from nothing learns faster from more blanks


class Masked(Text):
    name = "masked"
    learns_from = "text with blanks"
    description = "an encoder that fills in blanks"
    layouts = TEXT + CONVERSATIONS  # which it reads as plain text
    flags = ()
    architectures = ("encoder",)
    embeds_by_spelling = False
    special_tokens = (END_OF_TEXT, MASK)
    unseen = "a blank"
    usual_prompt = "The [MASK] is here."

    @classmethod
    def takes(cls, kind: str) -> bool:
        return kind == "lines" or super().takes(kind)

    @classmethod
    def defaults(cls, usual: Recipe, data: DataSummary) -> dict[str, Any]:
        return {}  # the blanks are new every time, so no tokens need to be split

    @classmethod
    def evaluate(cls, job: Evaluation) -> Scores:
        return score_text(job, SCORED_MASK_SHARE)

    def open(self, split: Split) -> Windows:
        from_nothing = split == "train" and not self.recipe.start_from
        share = TRAINED_MASK_SHARE if from_nothing else SCORED_MASK_SHARE
        tokens = read_tokens(self.folder, split)
        return masked_windows(tokens, self.recipe.window, self.tokenizer, share)

    def samples(self, model: Callable[[], Model], final: bool) -> list[Sample]:
        """Hide the longest token near the middle, which is the likeliest to be a whole word."""
        ids = self.tokenizer.encode(" ".join(self._held_out_words()[:12])) if final else []
        if not ids:
            return []
        ids, decode = ids[: min(24, model().config.context // 2)], self.tokenizer.decode
        middle = range(len(ids) // 3, max(len(ids) // 3 + 1, 2 * len(ids) // 3))
        at = max(middle, key=lambda i: len(decode([ids[i]]).strip().replace("\ufffd", "")))
        word = decode([ids[at]], continues=True)
        blank = " [MASK]" if word.startswith(" ") else "[MASK]"
        text = decode(ids[:at]) + blank + decode(ids[at + 1 :], continues=True)
        text = text.replace("\ufffd", "").strip()
        guesses = fill_blanks(model(), text, top=3).blanks[0]
        return [Sample(text, ", ".join(f"'{guess.word}'" for guess in guesses), word.strip())]
