"""A report as a file. Values are never pooled here, and tokens never become markup or formulas."""

import base64
import csv
import dataclasses
import json
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from tfm.cli.explain.study import Report
from tfm.cli.output.svg import to_svg
from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.ramps import DARK, Palette, colours
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Screen, label
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import atomic_path, write_file

VERSION = 1
PICTURE_WIDTH = 100
MAX_DRAWN_VALUES = 20_000_000  # in SVG and HTML; a browser cannot open much more


def export(
    path: Path, report: Report, document: Callable[[], dict[str, Any]], palette: Palette, title: str
) -> None:
    screen, suffix = Screen(PICTURE_WIDTH, palette), path.suffix.lower()
    if suffix == ".svg":
        _drawable(report.matrices(), MAX_DRAWN_VALUES if report.summary else MAX_DRAWN_VALUES // 4)
        lines = report.draw(dataclasses.replace(screen, pool=report.summary))
        write_file(path, to_svg(lines, palette, title))
    elif suffix == ".html":
        matrices = _drawable(report.matrices(), MAX_DRAWN_VALUES)
        shown = [str(head) for head in report.heads]
        write_file(
            path, _page(matrices, shown, to_svg(report.draw(screen), palette), palette, title)
        )
    else:
        with atomic_path(path) as temporary:
            if suffix == ".json":
                with temporary.open("w", encoding="ascii") as file:
                    file.writelines(json_pieces(document()))
            elif suffix == ".csv":
                _write_csv(temporary, report.matrices())
            else:
                _write_npz(temporary, report.matrices())


def json_pieces(value: Any) -> Iterator[str]:
    """JSON a row at a time, since as Python floats a long text's maps would fill the memory."""
    if isinstance(value, dict):
        yield "{"
        for i, (key, item) in enumerate(value.items()):
            yield f"{', ' * (i > 0)}{json.dumps(key)}: "
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, np.ndarray):
        yield "["
        for i, row in enumerate(value):  # nine digits give a float32 back exactly
            numbers = ",".join([f"{x:.9g}" for x in row.tolist()]).replace("nan", "null")
            yield f"{',' * (i > 0)}[{numbers}]"
        yield "]"
    else:
        yield json.dumps(value)


def spreadsheet_text(token: str) -> str:
    """A spreadsheet runs a cell that starts with one of =+-@, unless an apostrophe comes first.

    >>> spreadsheet_text("=1+1"), spreadsheet_text(" grass")
    ("'=1+1", ' grass')
    """
    text = visible(token)
    return (
        f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) or text[:1] == "'" else text
    )


def _write_csv(path: Path, matrices: list[Matrix]) -> None:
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
                writer.writerows((*start, j, columns[j], f"{x:.9g}") for j, x in cells if x == x)


def _write_npz(path: Path, matrices: list[Matrix]) -> None:
    """Plain arrays only, so that `numpy.load` needs no pickle."""
    arrays: dict[str, Any] = {"version": np.array(VERSION)}
    for matrix in matrices:
        arrays[matrix.name] = matrix.shown() if matrix.signed else matrix.values
        arrays[f"{matrix.name}/rows"] = np.array(matrix.rows, dtype=str)
        arrays[f"{matrix.name}/columns"] = np.array(matrix.columns, dtype=str)
    with path.open("wb") as file:
        np.savez(file, **arrays)


def _drawable(matrices: list[Matrix], most: int) -> list[Matrix]:
    if (count := sum(matrix.values.size for matrix in matrices)) > most:
        raise TfmError(
            f"This would draw {count:,} values, and the limit is {most:,}. Choose a few heads "
            "with --head, or write a .npz file."
        )
    return matrices


def _page(
    matrices: list[Matrix], shown: list[str], picture: str, palette: Palette, title: str
) -> str:
    sides = list(dict.fromkeys(tuple(side) for m in matrices for side in (m.rows, m.columns)))
    data = {
        "version": VERSION,
        "title": visible(title),
        "dark": palette is DARK,
        "ramps": {"weights": colours(palette.weights), "signed": colours(palette.signed)},
        "sides": [[label(name, 40) for name in side] for side in sides],
        "first": next((i for i, m in enumerate(matrices) if m.name.split()[-1] in shown), 0),
        "matrices": [
            {
                "name": matrix.name,
                "rows": sides.index(tuple(matrix.rows)),
                "columns": sides.index(tuple(matrix.columns)),
                "signed": matrix.signed,
                "values": base64.b64encode(matrix.shown().astype("<f4").tobytes()).decode(),
            }
            for matrix in matrices
        ],
    }
    files = resources.files("tfm.cli.explain")
    parts = {
        "style": (files / "page.css").read_text("utf-8"),
        "script": (files / "page.js").read_text("utf-8"),
        "data": json.dumps(data).replace("<", "\\u003c"),  # so that no token can end the element
        "picture": picture,
    }
    return Template((files / "page.html").read_text("utf-8")).substitute(parts)
