"""The page that `tfm info A B ...` draws: scores, what differs, and the curves overlaid."""

import string
from typing import Any

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.curves import COLOURS, Chart, Series, points_of
from tfm.cli.views.facts import amount, duration, file_size
from tfm.cli.views.report import Slide
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, paragraphs
from tfm.model.shapes import count_parameters
from tfm.model.training.comparison import Comparison, steps_taken

_CHART_HEIGHT = 13
# Stored names that the flags of `tfm train` spell otherwise.
_FLAGS = {"seconds": "time", "start_from": "from", "train_bytes": "training text"}


def draw_comparison(comparison: Comparison, screen: Screen) -> Lines:
    curves = _curves(comparison, screen)
    return paragraphs(
        _scores(comparison, screen),
        _differences(comparison, screen),
        curves and screen.heading("Validation loss", "lower is better") + curves,
        _warnings(comparison, screen) or _verdict(comparison, screen),
    )


def slides(comparison: Comparison, screen: Screen) -> list[Slide]:
    table = paragraphs(_scores(comparison, screen), _differences(comparison, screen))
    deck = [Slide("The models", table)]
    if curves := _curves(comparison, screen):
        words = _warnings(comparison, screen) or _verdict(comparison, screen)
        deck.insert(0, Slide("Validation loss", paragraphs(curves, words), "lower is better"))
    return deck


def _warnings(comparison: Comparison, screen: Screen) -> Lines:
    unfair = ("Unfair: ", f"bold {theme.WARNING}")
    warnings = (Text.assemble(unfair, visible(words)) for words in comparison.warnings)
    return [line for warning in warnings for line in screen.prose(warning, indent=2)]


def _name(index: int) -> str:
    """
    >>> _name(0), _name(25), _name(26)
    ('A', 'Z', 'A2')
    """
    lap, place = divmod(index, 26)
    return string.ascii_uppercase[place] + (str(lap + 1) if lap else "")


def _letter(index: int) -> Text:
    return Text(_name(index), f"bold {COLOURS[index % len(COLOURS)]}")


def _bits(comparison: Comparison) -> dict[int, float]:
    """The score of each model that has one."""
    rows = enumerate(summary.validation for summary in comparison.summaries)
    return {index: row["valid_bits_per_byte"] for index, row in rows if row}


def _scores(comparison: Comparison, screen: Screen) -> Lines:
    bits, rows = _bits(comparison), []
    for index, summary in enumerate(comparison.summaries):
        cells = [amount(count_parameters(summary.config)), "", "", "", ""]
        if summary.training:
            cells[1] = f"{steps_taken(summary):,}"
        if summary.metrics and (last := summary.metrics[-1])["step"] == steps_taken(summary):
            cells[2:4] = amount(last.get("tokens", 0)), duration(last.get("seconds", 0))
        row = [_letter(index), Text(visible(summary.name)), *map(Text, cells)]
        if index in bits:
            wins = bits[index] == min(bits.values()) and not comparison.warnings
            row[-1] = Text(f"{bits[index]:.3f}", "bold" if wins else "")
        rows.append(row)
    header = ["", "model", "parameters", "steps", "tokens", "time", "bits per byte"]
    shown = range(7) if screen.width >= 64 else (0, 1, 2, 6)
    shown = shown if any(summary.training for summary in comparison.summaries) else range(3)
    rows = [[row[column] for column in shown] for row in rows]
    return screen.table([header[column] for column in shown], rows, right="  >>>>>")


def _differences(comparison: Comparison, screen: Screen) -> Lines:
    if not comparison.differences:
        return screen.heading("No setting differs")
    given = [record.given if record else {} for record in comparison.records]
    rows = [[Text(), *map(_letter, range(len(given)))]]
    for name, values in comparison.differences.items():
        cells = [
            Text.assemble(
                _spelled(name, value),
                ("*" * (name in chosen or _FLAGS.get(name) in chosen), theme.ACCENT),
            )
            for value, chosen in zip(values, given, strict=True)
        ]
        rows.append([Text(_FLAGS.get(name, name).replace("_", "-"), theme.MUTED), *cells])
    detail = "* marks your choices; tfm made the others" if any(given) else ""
    return screen.heading("What differs", detail) + screen.table([], rows)


def _spelled(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if name == "seconds":
        return duration(value)
    if name == "train_bytes":
        return file_size(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return visible(f"{value:g}" if isinstance(value, float) else str(value))


def _curves(comparison: Comparison, screen: Screen) -> Lines:
    """Against whatever the runs had equal amounts of, so that their curves line up."""
    recipes = [record.recipe for record in comparison.records if record]
    along = "step"
    if all(recipe.seconds for recipe in recipes):
        along = "seconds"
    elif "batch_tokens" in comparison.differences:
        along = "tokens"
    series = [
        Series(
            f"{_name(index)} {summary.name}",
            points,
            COLOURS[index % len(COLOURS)],
            tag=_name(index),
        )
        for index, summary in enumerate(comparison.summaries)
        if (points := points_of(summary.metrics, "valid_bits_per_byte", along))
    ]
    return Chart("bits per byte", series, _CHART_HEIGHT, unit=along, tag_room=3).lines(screen)


def _verdict(comparison: Comparison, screen: Screen) -> Lines:
    bits = _bits(comparison)
    if unscored := [_name(i) for i in range(len(comparison.summaries)) if i not in bits]:
        remedy = "To compare them all, score each on one file with tfm evaluate."
        return screen.caption(f"No validation score is stored for {', '.join(unscored)}. {remedy}")
    best, *others = sorted(bits, key=bits.__getitem__)
    if bits[best] == bits[others[-1]]:
        return screen.prose("They score the same.")
    gaps = ", ".join(f"{_name(i)} by {bits[i] - bits[best]:.3f}" for i in others)
    chance = "To see how large a gap chance alone makes, train one again with another --seed."
    if comparison.differences.keys() == {"seed"}:
        chance = "Only the seed differs, so this is the size of a gap that chance alone makes."
    elif "seed" in comparison.differences:
        chance = "A gap no larger than that between two seeds may be chance."
    verdict = f"{_name(best)} is best. It beats {gaps} bits per byte."
    given = {name for record in comparison.records if record for name in record.given}
    if followed := [n for n in comparison.differences if given.isdisjoint({n, _FLAGS.get(n)})]:
        names = ", ".join(_FLAGS.get(name, name).replace("_", "-") for name in followed)
        chance = f"Part of the gap may come from what else differs: {names}. {chance}"
    return screen.prose(verdict) + screen.caption(chance)
