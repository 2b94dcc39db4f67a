"""A report as a file, in the format that the file's suffix names."""

import itertools
import os
from pathlib import Path

from tfm.cli.output import numbers, slides
from tfm.cli.output.flags import Theme
from tfm.cli.output.page import to_page
from tfm.cli.views.ramps import DARK, LIGHT, Palette
from tfm.cli.views.report import Report
from tfm.model.storage.overwrite import check_file, has_mark
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.files import atomic_path, write_file

MAX_DRAWN_VALUES = 20_000_000  # in a web page; a browser cannot open much more
VALUES_PER_SVG_CELL = 4  # a cell of an SVG takes about as many bytes as four values of a page


def write_report(report: Report, path: Path, theme: Theme, force: bool) -> list[Path]:
    """Return the files written. Slides after the first are NAME-2.png, NAME-3.png and so on."""
    palette, suffix = LIGHT if theme == "light" else DARK, path.suffix.lower()
    if suffix in (".png", ".svg"):
        return _write_slides(report, path, palette, force)
    if suffix == ".html":
        _check_size(report, MAX_DRAWN_VALUES)
        write_file(path, to_page(report, palette))
    elif suffix == ".json":
        with atomic_path(path) as temporary, temporary.open("w", encoding="ascii") as file:
            file.writelines(numbers.json_pieces(report.data()))
    elif suffix == ".csv" and report.table is not None:
        with atomic_path(path) as temporary:
            numbers.write_table(temporary, report.table(), report.delimiter)
    elif matrices := report.matrices():
        with atomic_path(path) as temporary:
            (numbers.write_csv if suffix == ".csv" else numbers.write_npz)(temporary, matrices)
    else:
        raise UsageError(f"This view has no table of numbers for a {suffix} file. Write a .json.")
    return [path]


def _write_slides(report: Report, path: Path, palette: Palette, force: bool) -> list[Path]:
    as_svg = path.suffix.lower() == ".svg"  # which can be zoomed, so its maps keep every value
    if as_svg:
        _check_size(report, MAX_DRAWN_VALUES // (1 if report.one_screen else VALUES_PER_SVG_CELL))
    pictures = slides.draw_deck(report, palette, pool=report.one_screen or not as_svg)
    later = [_slide_path(path, number) for number in range(2, len(pictures) + 1)]
    for other in filter(os.path.lexists, later):
        if not has_mark(other, slides.SIGNATURE.encode()):
            raise TfmError(f"{other} exists and is not a slide of tfm's. Choose another name.")
        check_file(other, force)
    for each, picture in zip([path, *later], pictures, strict=True):
        write_file(each, picture if as_svg else slides.to_png(picture))
    return [path, *later]


def leftover_slides(written: list[Path]) -> list[Path]:
    """The slides of an earlier, longer deck, which now follow those just `written`."""
    names = (_slide_path(written[0], number) for number in itertools.count(len(written) + 1))
    mark = slides.SIGNATURE.encode()
    return list(itertools.takewhile(lambda name: name.is_file() and has_mark(name, mark), names))


def _slide_path(first: Path, number: int) -> Path:
    return first.with_stem(f"{first.stem}-{number}")


def _check_size(report: Report, most: int) -> None:
    if (count := sum(matrix.values.size for matrix in report.matrices())) > most:
        raise TfmError(
            f"This would draw {count:,} values, and the limit is {most:,}. Choose a few heads "
            "with --head, or write a .png or .npz file."
        )
