"""A view in the one form that the terminal, the explorer, a notebook and every file can show."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.screen import Lines, Screen, paragraphs


@dataclass(frozen=True)
class Slide:
    title: str  # best as the finding itself, in a short sentence
    lines: Lines
    detail: str = ""  # follows the title, in grey
    text: str = ""  # a few sentences over the drawing; a slide sets them in its own large type


@dataclass(frozen=True)
class Report:
    title: str  # what was explained, such as the model and the text
    draw: Callable[[Screen], Lines]
    data: Callable[[], dict[str, Any]]  # what --json prints; it may hold numpy arrays
    matrices: Callable[[], list[Matrix]] = list  # its numbers, unpooled, for HTML, CSV and NPZ
    slides: Callable[[Screen], list[Slide]] | None = None  # None: `draw` is cut into slides
    one_screen: bool = False  # a short terminal gets it without its empty lines
    first_matrix: str = ""  # the name of the matrix that a web page opens on
    first_row: int | None = None  # and the row; None is the last

    def deck(self, screen: Screen) -> list[Slide]:
        if self.slides is not None:
            return self.slides(screen)
        return cut_into_slides(self.title, self.draw(screen), screen)


def stacked(slides: Iterable[Slide], screen: Screen) -> Lines:
    """Slides as the sections of one page, for a view that draws both from the same code."""

    def section(slide: Slide) -> Lines:
        heading = screen.heading(slide.title, slide.detail) if slide.title else []
        return heading + (screen.prose(slide.text) if slide.text else []) + slide.lines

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
