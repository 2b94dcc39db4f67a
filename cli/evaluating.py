"""The work of `tfm evaluate`, once the model is loaded."""

import dataclasses
import math

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from tfm.cli.commands.evaluate import OnPairs, OnText
from tfm.cli.console import console, note, show, write_json
from tfm.cli.views import evaluation as views
from tfm.cli.views import theme
from tfm.model.inference.translation import translate
from tfm.model.storage.run import Model
from tfm.model.training.evaluation import score_text, score_translations
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.pairs import Pair
from tfm.tokenizer.stream import TextStream

MOST_SHOWN = 20_000  # tokens, for --surprise


def on_text(model: Model, corpus: Corpus, asked: OnText, as_json: bool) -> None:
    masked = model.config.architecture == "encoder"
    if asked.surprise and masked:
        raise UsageError(
            f"--surprise needs a decoder, and {model.name} is an encoder. Leave it out."
        )
    ids: list[int] = []
    losses: list[float] = []
    with _progress() as progress:
        task = progress.add_task("Scoring tokens", total=None)

        def watch(new_ids: list[int], new_losses: list[float], total: int) -> None:
            progress.update(task, advance=len(new_ids), total=None if masked else total)
            if asked.surprise:
                ids.extend(new_ids[: MOST_SHOWN - len(ids)])
                losses.extend(new_losses[: MOST_SHOWN - len(losses)])

        scores = score_text(model, corpus, context=asked.context, watch=watch)
    if asked.surprise and scores.tokens > MOST_SHOWN:
        note(
            f"Only the first {MOST_SHOWN:,} of {scores.tokens:,} tokens are shown; all are scored."
        )
    if as_json:
        result = {"bits_per_byte": scores.bits_per_byte, "perplexity": scores.perplexity}
        bits = [loss / math.log(2) for loss in losses]
        more = {"surprise": {"ids": ids, "bits": bits}} if asked.surprise else {}
        write_json(result | dataclasses.asdict(scores) | more)
        return
    if asked.surprise:
        out = console()
        colour = out.color_system in ("256", "truecolor") and not out.no_color
        show(views.surprise(*_whole_characters(model, ids, losses), colour))
    show(views.text_scores(scores, masked))


def on_pairs(model: Model, pairs: list[Pair], asked: OnPairs, as_json: bool) -> None:
    sources, references = zip(*pairs, strict=True)
    with _progress() as progress:
        task = progress.add_task("Translating", total=len(pairs))
        outputs = translate(
            model,
            sources,
            beam=asked.beam,
            length_penalty=asked.length_penalty,
            progress=lambda count: progress.advance(task, count),
            notify=note,
        )
    scores = score_translations([output.text for output in outputs], references)
    if as_json:
        write_json(dataclasses.asdict(scores))
    else:
        show(*views.translation_scores(scores))


def _whole_characters(
    model: Model, ids: list[int], losses: list[float]
) -> tuple[list[str], list[float]]:
    """A character that is split over tokens appears once, with all their losses."""
    stream, pieces, totals, owed = TextStream(model.tokenizer), [], [], 0.0
    for id, loss in zip(ids, losses, strict=True):
        owed += loss
        if piece := stream.push(id):
            pieces.append(piece)
            totals.append(owed)
            owed = 0.0
    return pieces, totals


def _progress() -> Progress:
    errors = console(stderr=True)
    columns = (BarColumn(complete_style=theme.ACCENT), MofNCompleteColumn(), TimeRemainingColumn())
    return Progress(
        "{task.description}",
        *columns,
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
    )
