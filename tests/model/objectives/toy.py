"""A toy objective, written as a new one would be: prefer the right spelling to a wrong one."""

import torch
from torch.nn import functional as F

from tfm.model.data.examples import Examples
from tfm.model.evaluation.loss import log_probabilities
from tfm.model.evaluation.scores import Figure, Scores
from tfm.model.objectives.objective import Objective
from tfm.model.storage.record import Metric
from tfm.tokenizer.readers.layout import Layout, Role

MARGIN = Metric("margin", "margin", "nats", higher_is_better=True)
WINS = Metric("wins", "right spellings preferred", higher_is_better=True, is_share=True)


class Spelling(Objective):
    name = "spelling"
    learns_from = "spellings"
    description = "a decoder that prefers the right spelling"
    layouts = (Layout("spelling", (Role("right", ("right",)), Role("wrong", ("wrong",)))),)
    metrics = (MARGIN, WINS)

    @classmethod
    def prepare(cls, job):
        pairs = list(job.corpus.examples())
        tokenizer = job.tokenizer_for((pair["right"] for pair in pairs), 0, vocab_size=257)
        sides = {"train": rows(pairs[10:], tokenizer), "valid": rows(pairs[:10], tokenizer)}
        return job.write_examples(tokenizer, sides, "spelling", group_size=2)

    @classmethod
    def batch_tokens(cls, usual, data):
        return 128

    @classmethod
    def evaluate(cls, job):
        data = Examples.of(rows(job.corpus.examples(), job.model.tokenizer), group_size=2)
        found = torch.cat([margins(job.model.network, batch) for batch in data.in_order(512)])
        return Scores("spelling", [Figure(WINS, (found > 0).float().mean().item())])

    def open(self, split):
        return Examples.read(self.folder, split, group_size=2)

    def batch(self, network, step, progress):
        self.state["steps"] = self.state.get("steps", torch.tensor(0)) + 1
        return super().batch(network, step, progress)

    def loss(self, network, batch):
        margin = margins(network, batch)
        return -F.logsigmoid(margin).sum(), {"margin": margin.sum(), "wins": (margin > 0).sum()}

    def count(self, batch):
        return batch.groups


def rows(examples, tokenizer):
    for example in examples:
        for role in ("right", "wrong"):
            ids = tokenizer.encode(example[role])
            yield [0, *ids], [False] + [True] * len(ids)


def margins(network, batch):
    right, wrong = log_probabilities(network, batch).sum(dim=1).view(-1, 2).T
    return right - wrong
