"""A report's numbers as JSON, CSV or NPZ. Nothing is pooled, and no token becomes a formula."""

import csv
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.report import Table
from tfm.cli.views.safe import visible

VERSION = 1


def json_pieces(value: Any) -> Iterator[str]:
    """JSON a row at a time, since as Python floats a long text's maps would fill the memory."""
    if isinstance(value, dict):
        yield "{"
        for i, (key, item) in enumerate(value.items()):
            yield f"{', ' if i else ''}{json.dumps(str(key))}: "
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, np.ndarray) and value.ndim == 1:  # nine digits restore a float32
        numbers = ",".join([f"{x:.9g}" for x in value.tolist()])
        yield f"[{re.sub('nan|-?inf', 'null', numbers)}]"
    elif isinstance(value, np.ndarray | list | tuple):
        yield "["
        for i, item in enumerate(value):
            yield ", " if i else ""
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, np.generic):
        yield from json_pieces(value.item())
    elif isinstance(value, float) and not math.isfinite(value):  # JSON has no NaN or infinity
        yield "null"
    else:
        yield json.dumps(value)


def spreadsheet_text(token: str, keep: str = "") -> str:
    """A spreadsheet runs a cell that starts with one of =+-@, unless an apostrophe comes first.

    >>> spreadsheet_text("=1+1"), spreadsheet_text(" grass")
    ("'=1+1", ' grass')
    """
    text = visible(token, keep)
    return (
        f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) or text[:1] == "'" else text
    )


def write_csv(path: Path, matrices: list[Matrix]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["version", "matrix", "row", "row_label", "column", "column_label", "value"]
        )
        for matrix in matrices:
            columns = [spreadsheet_text(name) for name in matrix.columns]
            # A bare 7.10 would be read as the number 7.1, which is another head.
            title = f"head {matrix.name}" if matrix.name[0].isdigit() else matrix.name
            for i, (name, row) in enumerate(zip(matrix.rows, matrix.shown(), strict=True)):
                start = (VERSION, title, i, spreadsheet_text(name))
                cells = enumerate(row.tolist())
                writer.writerows(
                    (*start, j, columns[j], f"{x:.9g}") for j, x in cells if not math.isnan(x)
                )


def write_table(path: Path, table: Table, delimiter: str = ",") -> None:
    """Cells may be a user's own, so numbers and line breaks stay as they are."""

    def safe(cell: str | float | None) -> str | float | None:
        is_text = isinstance(cell, str) and not re.fullmatch(r"[-+]?[0-9]*[.,]?[0-9]+", cell)
        return spreadsheet_text(str(cell), keep="\n\t") if is_text else cell

    # The byte-order mark tells Excel that it is UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(map(safe, row) for row in table)


def write_npz(path: Path, matrices: list[Matrix]) -> None:
    """Plain arrays only, so that `numpy.load` needs no pickle."""
    arrays: dict[str, Any] = {"version": np.array(VERSION)}
    for matrix in matrices:
        arrays[matrix.name] = matrix.shown() if matrix.signed else matrix.values
        arrays[f"{matrix.name}/rows"] = np.array(matrix.rows, dtype=str)
        arrays[f"{matrix.name}/columns"] = np.array(matrix.columns, dtype=str)
    with path.open("wb") as file:
        np.savez(file, **arrays)
