"""How well a model predicts tokens: its loss, perplexity and bits per byte."""

import math
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from tfm.model.data.batches import IGNORED, Batch
from tfm.model.data.examples import Examples
from tfm.model.data.spelling import NOTABLE_SHARE, unknown_characters
from tfm.model.data.text import Windows, masked_windows, write_text
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.loss import LOGITS_AT_ONCE, hidden_states, log_probabilities
from tfm.model.evaluation.scores import Figure, Scores
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.record import BITS_PER_BYTE, LOSS, Metric
from tfm.model.storage.tokens import read_tokens
from tfm.model.threads import adapt_threads
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import UsageError

BATCH_TOKENS = 2048  # larger batches are no faster on a CPU
MOST_SURPRISES = 20_000  # tokens; more than anyone reads
PERPLEXITY = Metric("perplexity", "perplexity")
SEES_FUTURE = (
    "This model can see the tokens that it is asked to predict, so its score says nothing about "
    "how well it writes."
)


def score_text(job: Evaluation, mask_share: float | None = None) -> Scores:
    """Running text, in windows that do not overlap. For an encoder, `mask_share` is hidden."""
    tokenizer = job.model.tokenizer
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        size = write_text(Path(scratch), "valid", tokenizer, job.corpus.chunks())
        tokens = read_tokens(Path(scratch), "valid")
        if len(tokens) < 2:
            raise UsageError("The text has no tokens to score. Give a file with words in it.")
        if mask_share is None:
            data, scored = Windows(tokens, job.context), "tokens"
        else:
            data = masked_windows(tokens, job.context, tokenizer, mask_share)
            scored = "hidden tokens"
        return _score(job, data.in_order(BATCH_TOKENS), data.targets, size, scored)


def score_examples(job: Evaluation, examples: Examples, scored: str) -> Scores:
    """Each example alone, with its loss mask. `scored` names what that covers, as "answers"."""
    batches = examples.in_order(BATCH_TOKENS)
    if job.options.surprise:  # one by one, in the order of the file and not by length
        batches = map(examples.padded, np.arange(len(examples))[:, None])
    size = examples.scored_bytes(job.model.tokenizer)
    return _score(job, batches, examples.targets, size, scored)


@torch.inference_mode()
def exact_share(network: Transformer, batches: Iterable[Batch]) -> float:
    """The share of the rows in which each scored token is the model's first choice.

    That is exactly when `generate --temperature 0` would write them, but it takes only one pass.
    """
    right = total = 0
    for batch in batches:
        batch = batch.to(network.device)
        scored = batch.targets != IGNORED
        hidden = hidden_states(network, batch)[scored.flatten()]
        parts = hidden.split(max(1, LOGITS_AT_ONCE // network.config.vocab_size))
        written = batch.targets.clone()
        written[scored] = torch.cat([network.logits(part).argmax(dim=-1) for part in parts])
        right += int((written == batch.targets).all(dim=1).sum())
        total += len(written)
    return right / total


@torch.inference_mode()
def sees_future(network: Transformer) -> bool:
    """Whether a decoder's output for a token changes when a later token does."""
    config = network.config
    if config.architecture == "encoder" or config.output_head != "language":
        return False
    ids = torch.arange(min(8, config.context), device=network.device)[None] % config.vocab_size
    changed = ids.clone()
    changed[0, -1] = config.vocab_size - 1
    source = ids if config.architecture == "encoder-decoder" else None
    before, after = (hidden_states(network, Batch(x, x, 0, source))[:-1] for x in (ids, changed))
    # The margin is for rounding, which is about a thousand times smaller.
    return bool((before - after).abs().max() > 1e-4 * before.abs().max())


def report_unknown(job: Evaluation, texts: Iterable[str], what: str, effect: str) -> float:
    unknown = unknown_characters(job.model.tokenizer, texts)
    if unknown.share >= NOTABLE_SHARE:
        job.notify(
            f"{unknown.share:.1%} of the characters in the {what} are unknown to the tokenizer of "
            f"{job.model.name}, which drops them or reads them all as [UNK]: {unknown.commonest}. "
            f"So {effect}. Use a model that knows them."
        )
    return unknown.share


def _score(job: Evaluation, batches: Iterable[Batch], count: int, size: int, scored: str) -> Scores:
    """`count` tokens spell `size` bytes. An encoder's hidden tokens stand for them all."""
    is_masked = scored == "hidden tokens"
    texts = (chunk.text for chunk in job.corpus.chunks())
    unknown = report_unknown(job, texts, "text", "the score is too good")
    loss, surprise = _mean_loss(job, batches, None if is_masked else count)
    token = "hidden token" if is_masked else "token"
    fairness = "from blanks, so unlike a decoder's" if is_masked else "fair between tokenizers"
    perplexity = math.exp(min(loss, 700))  # any more overflows
    figures = [
        Figure(BITS_PER_BYTE, loss / math.log(2) * count / size, f"lower is better; {fairness}"),
        Figure(LOSS, loss, f"nats a {token}"),
        Figure(PERPLEXITY, perplexity, f"as unsure of a {token} as among this many choices", 2),
    ]
    details = {"tokens": count, "bytes": size, "scored": scored, "unknown_share": unknown}
    if job.options.surprise:
        details["surprise"] = surprise
        if count > MOST_SURPRISES:
            job.notify(f"The first {MOST_SURPRISES:,} of {count:,} tokens are shown. All count.")
    amount = f"{count:,} tokens, {size:,} bytes"
    if not scored.endswith("tokens"):
        amount += f": the {scored}, each with its end token"
    warning = ""
    if sees_future(job.model.network):
        warning, details["sees_future"] = SEES_FUTURE, True
    elif unknown >= NOTABLE_SHARE:
        warning = f"{unknown:.1%} of the characters are unknown, which flatters these figures."
    return Scores("likelihood", figures, amount, details, warning=warning)


@torch.inference_mode()
def _mean_loss(
    job: Evaluation, batches: Iterable[Batch], expected: int | None
) -> tuple[float, dict[str, list[float]]]:
    """The loss in nats a token, and the first tokens with the bits that each took to guess."""
    network = with_kernels(job.model.network, job.notify)
    total, count = 0.0, 0
    first: dict[str, list[float]] = {"ids": [], "bits": []}
    for batch in batches:
        adapt_threads()
        batch = batch.to(network.device)
        scored = batch.targets != IGNORED
        losses = (-log_probabilities(network, batch)[scored]).tolist()
        room = MOST_SURPRISES - len(first["ids"])
        first["ids"] += batch.targets[scored][:room].tolist()
        first["bits"] += [loss / math.log(2) for loss in losses[:room]]
        total, count = total + math.fsum(losses), count + len(losses)
        job.progress(count, expected)
    return total / count, first
