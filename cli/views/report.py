"""A result in the one form that the terminal, the explorer, a notebook and every file can show."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.screen import Lines, Screen, paragraphs, width_of

NEXT = "Next (or add -i to explore):"  # over the command that is suggested under a report

Table = Sequence[Sequence[str | float | None]]  # the header, then the rows


@dataclass(frozen=True)
class Slide:
    """One part of a result: a slide in a deck, and a section on a terminal."""

    title: str  # best as the finding itself. With no title it is small print, which a deck omits
    lines: Lines
    detail: str = ""  # follows the title, in grey
    text: str = ""  # a few sentences over the drawing; a slide sets them in its own large type
    caption: str = ""  # under the drawing: how to read it
    note: str = ""  # follows the caption, but not on a slide


@dataclass(frozen=True)
class Report:
    title: str  # what it is about, such as the model and the text
    draw: Callable[[Screen], Lines]
    data: Callable[[], dict[str, Any]]  # what --json prints; it may hold numpy arrays
    matrices: Callable[[], list[Matrix]] = list  # its numbers, unpooled, for HTML, CSV and NPZ
    slides: Callable[[Screen], list[Slide]] | None = None  # None: `draw` is cut into slides
    table: Callable[[], Table] | None = None  # what a CSV file holds, in place of `matrices`
    delimiter: str = ","  # between the table's columns
    one_screen: bool = False  # a short terminal gets it without its empty lines
    first_matrix: str = ""  # the name of the matrix that a web page opens on
    first_row: int | None = None  # and the row; None is the last

    @classmethod
    def of_slides(
        cls,
        title: str,
        slides: Callable[[Screen], list[Slide]],
        data: Callable[[], dict[str, Any]],
        **more: Any,
    ) -> "Report":
        """A report whose terminal view is its slides, one under the other."""
        return cls(
            title, lambda screen: stacked(slides(screen), screen), data, slides=slides, **more
        )

    def deck(self, screen: Screen) -> list[Slide]:
        if self.slides is None:
            return cut_into_slides(self.title, self.draw(screen), screen)
        return [_with_caption(slide, screen) for slide in self.slides(screen) if slide.title]


def stacked(slides: Iterable[Slide], screen: Screen) -> Lines:
    """Slides as the sections of one page."""

    def section(slide: Slide) -> Lines:
        heading = screen.heading(slide.title, slide.detail) if slide.title else []
        caption = screen.caption(slide.caption, slide.note)
        return heading + (screen.prose(slide.text) if slide.text else []) + slide.lines + caption

    return paragraphs(*map(section, slides))


def cut_into_slides(title: str, lines: Lines, screen: Screen) -> list[Slide]:
    """As many whole paragraphs as fit on each slide. A taller paragraph is drawn smaller."""
    pages: list[Lines] = [[]]
    for has_text, paragraph in itertools.groupby(lines, key=bool):
        if has_text:
            block = list(paragraph)
            if pages[-1] and len(pages[-1]) + 1 + len(block) > screen.height:
                pages.append([])
            pages[-1] = paragraphs(pages[-1], block)
    return [Slide(title, page) for page in pages]


def _with_caption(slide: Slide, screen: Screen) -> Slide:
    width = max(screen.for_large_letters().width, width_of(slide.lines))
    caption = screen.narrowed(width).caption(slide.caption)
    return dataclasses.replace(slide, lines=paragraphs(slide.lines, caption), caption="")
