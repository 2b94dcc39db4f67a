"""Which of two answers a model finds the likelier, and what it answers itself."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tfm.model.data.batches import IGNORED, Batch
from tfm.model.data.examples import Examples
from tfm.model.data.preferences import Preference, preference_rows, read_preferences
from tfm.model.data.prompts import Prompter, read_stored, text_of, write_stored
from tfm.model.evaluation.before_and_after import short_answers, shortest
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.likelihood import BATCH_TOKENS, SEES_FUTURE, sees_future
from tfm.model.evaluation.loss import log_probabilities
from tfm.model.evaluation.scores import Figure, Sample, Scores, wilson_interval
from tfm.model.inference.settings import DEFAULT_TEMPERATURE
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.record import ACCURACY, ACCURACY_NORM, Metric
from tfm.model.storage.run import Model
from tfm.model.threads import adapt_threads
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.notices import counted

LEAD = Metric("lead", "lead", "nats", higher_is_better=True)
_FIRST_ANSWERS = "answers.json"


def answer_log_probabilities(network: Transformer, batches: Iterable[Batch]) -> Iterator[Tensor]:
    """For each batch, (rows,): the log-probability of each row's whole answer."""
    for batch in batches:
        adapt_threads()
        with torch.no_grad():
            found = log_probabilities(network, batch.with_shared_prefix().to(network.device))
        yield found.sum(dim=1).cpu()


def in_file_order(network: Transformer, data: Examples) -> Tensor:
    """(rows,): the log-probability of every answer, though the batches are sorted by length."""
    data.extras["row"] = np.arange(len(data))
    batches = list(data.in_order(BATCH_TOKENS))
    rows = torch.cat([batch.extras["row"] for batch in batches])
    return torch.cat(list(answer_log_probabilities(network, batches)))[rows.argsort()]


def score_preferences(job: Evaluation) -> Scores:
    pairs = read_preferences(job.corpus, job.notify)
    prompter = Prompter(job.model, any(pair.is_chat for pair in pairs), job.notify)
    data = Examples.of(preference_rows(pairs, prompter, job.context, job.notify), group_size=2)
    network, totals, lengths = with_kernels(job.model.network, job.notify), [], []
    for batch in data.in_order(BATCH_TOKENS):
        totals += next(answer_log_probabilities(network, [batch])).tolist()
        lengths += (batch.targets != IGNORED).sum(dim=1).tolist()
        job.progress(len(totals), len(data))

    chosen, rejected = np.reshape(totals, (-1, 2)).T
    chosen_each, rejected_each = np.divide(totals, lengths).reshape(-1, 2).T
    low, high = wilson_interval(int((chosen > rejected).sum()), len(chosen))
    figures = [
        Figure(
            ACCURACY,
            float(np.mean(chosen > rejected)),
            f"the chosen answer is the likelier; 95% interval: {low:.1%} to {high:.1%}",
        ),
        Figure(
            ACCURACY_NORM,
            float(np.mean(chosen_each > rejected_each)),
            "it is the likelier for each token, which is fair to long answers",
        ),
        Figure(
            LEAD,
            float(np.mean(chosen - rejected)),
            "nats: its log-probability less the rejected one's",
            digits=2,
        ),
    ]
    details = {"accuracy_interval": [low, high], "pairs": len(chosen)}
    warning = SEES_FUTURE if sees_future(job.model.network) else ""
    return Scores("preferences", figures, counted(len(chosen), "pair"), details, warning=warning)


def write_first_answers(folder: Path, held_out: Sequence[Preference], prompter: Prompter) -> None:
    """Store three short held-out prompts, with the answers that the model gives before tuning."""
    pairs = shortest({text_of(pair.prompt): pair for pair in held_out if pair.prompt})
    context = prompter.model.config.context
    prompts = [prompter.encode(pair.prompt, pair.tools)[-context:] for pair in pairs]
    # A chat is answered greedily. Plain text would then only repeat itself, so it is sampled.
    temperature = 0 if prompter.template else DEFAULT_TEMPERATURE
    stored = {
        "prompts": prompts,
        "temperature": temperature,
        "questions": [pair.prompt[-1]["content"] for pair in pairs],
        "chosen": [text_of(pair.chosen) for pair in pairs],
        "before": short_answers(prompter.model, prompts, temperature),
    }
    write_stored(folder, _FIRST_ANSWERS, stored)


def answered_again(folder: Path, model: Model) -> list[Sample]:
    """The stored prompts, with the answers from before training and from after it."""

    def samples(stored: dict[str, Any]) -> list[Sample]:
        after = short_answers(model, stored["prompts"], stored["temperature"])
        return list(map(Sample, stored["questions"], after, stored["chosen"], stored["before"]))

    return read_stored(folder, _FIRST_ANSWERS, samples)
