"""`tfm generate -o FILE`: the results as the user's own table with new columns, or as slides."""

import json
from collections.abc import Sequence
from typing import Any

from tfm.cli.views import guesses
from tfm.cli.views.generation import Printer, Result
from tfm.cli.views.report import Report, Table
from tfm.model.inference.completion import NOTHING
from tfm.model.inference.labels import Classified, Tagged
from tfm.model.inference.steering import Steered
from tfm.tokenizer.readers.fields import fold


def report(printer: Printer, results: Sequence[Result]) -> Report:
    answered = [result for result in results if result.found is not NOTHING]
    return Report.of_slides(
        printer.generator.model.name,
        lambda screen: [printer.slide(screen, result) for result in answered or results],
        lambda: {"results": [printer.as_json(result) for result in results]},
        table=lambda: _table(printer, results),
        delimiter=results[0].row.delimiter if results else ",",
    )


def _table(printer: Printer, results: Sequence[Result]) -> Table:
    given = [result.row.record or {"text": result.row.text} for result in results]
    added = [_new_cells(printer, result) for result in results]
    for cells, result in zip(added, results, strict=True):
        if result.deciding_words is not None:
            cells["deciding_words"] = ", ".join(result.deciding_words)
    given_names = list(dict.fromkeys(name for cells in given for name in cells))
    added_names = list(dict.fromkeys(name for cells in added for name in cells))
    header, taken = list(given_names), set(map(fold, given_names))
    for name in added_names:
        while fold(name) in taken:  # a column of the user's, such as "label", is never overwritten
            name = f"predicted_{name}"
        header.append(name)
    rows = [
        [*(_cell(own.get(name)) for name in given_names), *map(new.get, added_names)]
        for own, new in zip(given, added, strict=True)
    ]
    return [header, *rows]


def _new_cells(printer: Printer, result: Result) -> dict[str, Any]:
    found = result.found
    if found is NOTHING:
        return {}
    if isinstance(found, Classified):
        kind = printer.generator.model.config.label_kind
        if kind == "single-label":
            return {"label": found.text, "probability": round(found.labels[0].probability, 4)}
        # Labels that do not exclude each other, or a regression's numbers, get a column each.
        in_order = sorted(found.labels, key=lambda one: one.id)
        return {one.label: round(one.probability, 4) for one in in_order}
    if isinstance(found, Tagged):
        return {"tagged": guesses.tagged_text(result.row.text, found).plain}
    if isinstance(found, Steered):
        return {
            "unsteered": found.unsteered.text,
            "steered": found.text,
            "unsteered_loss": found.unsteered_loss,
            "loss": found.loss,
        }
    return {"generated": printer.whole_text(result)}


def _cell(value: Any) -> Any:
    """A list or an object from a JSON file stays JSON."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
