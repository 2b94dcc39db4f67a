"""Words as vectors: alike by meaning at the input, and by context further in."""

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import LABEL_OVERHANG, Matrix, heat_map, legend, margin_width
from tfm.cli.views.ramps import Scale
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Screen, label
from tfm.model.inspection.attention.embeddings import WordVectors, cosines, depth_name

MAX_DEPTHS = 7
CLOSEST = 5


def matrices(found: WordVectors) -> list[Matrix]:
    """Cosines at the input and at the chosen depth, then dot products at both."""
    labels = found.words.labels
    return [
        Matrix(f"{name} {depth_name(depth)}", measure(depth), labels, labels, signed=True)
        for name, measure in {"cosine": found.cosines, "dot": found.dot_products}.items()
        for depth in (0, found.depth)
    ]


def first_on_page(found: WordVectors) -> tuple[str, int]:
    return matrices(found)[1].name, found.word


def slides(found: WordVectors, screen: Screen) -> list[Slide]:
    closest = [_closest(found, screen)] if len(found.words) > 1 else []
    return [*_maps(found, screen), *closest, _by_layer(found, screen)]


def _maps(found: WordVectors, screen: Screen) -> list[Slide]:
    words, depth, window = found.words, found.depth, found.window
    shown = [i for i in range(len(words)) if window is None or i in window]
    parts = [matrix.part(shown, shown) for matrix in matrices(found)[:2]]
    scale = Scale(signed=any(part.values.min() < 0 for part in parts))
    needed = margin_width(words.labels, screen) + 2 * len(shown) + LABEL_OVERHANG
    both_fit = 2 * needed + 3 <= screen.width
    each = screen.narrowed((screen.width - 3) // 2) if both_fit else screen
    titles = ("At the input", f"After {depth_name(depth)}")
    maps = [heat_map(part, scale, each, shown) for part in parts]
    blocks = [each.heading(title) + drawn.lines for title, drawn in zip(titles, maps, strict=True)]
    text = "The cosine of each pair of words: 1 is the same direction."
    if maps[0].has_numbers:
        text += " Numbers are hundredths."
    if window is not None:
        text += f" A window: words {shown[0]} to {shown[-1]} of {len(words)}."
    if (step := maps[0].columns_in_cell) > 1:
        text += f" Max-pooled, {step} words to a column; --window 0:20 shows a part in full."
    key = legend(scale, screen, shades=not maps[0].has_numbers)
    pages = blocks if screen.slide and not both_fit else [screen.beside(blocks)]
    return [Slide("How alike are the words?", x + key + screen.caption(text)) for x in pages]


def _closest(found: WordVectors, screen: Screen) -> Slide:
    words, word, depth = found.words, found.word, found.depth
    cosine_in, cosine_after, dot_in, dot_after = (x.values[word] for x in matrices(found))
    others = [i for i in np.argsort(-cosine_after).tolist() if i != word][:CLOSEST]
    rows = [
        [Text(label(words.name([i])))]
        + [
            cell
            for dot, cosine in ((dot_in, cosine_in), (dot_after, cosine_after))
            for cell in (
                Text(f"{dot[i]:z,.{_decimals(dot)}f}"),
                Text(f"{cosine[i]:z.2f}", theme.ACCENT),
            )
        ]
        for i in others
    ]
    header = ["", "input dot", "cosine", f"{depth_name(depth)} dot", "cosine"]
    if screen.width < 56:
        header = ["", "dot", "cos", "dot", "cos"]
    title = f"Nearest to '{label(words.name([word]))}' in the text"
    detail = f"at the input, then after {depth_name(depth)}"
    return Slide(title, screen.table(header, rows, " >>>>"), detail)


def _decimals(column: np.ndarray) -> int:
    """The same for a whole column: enough to give its largest number four digits."""
    return int(np.clip(3 - np.floor(np.log10(np.abs(column).max() + 1e-12)), 0, 6))


def _by_layer(found: WordVectors, screen: Screen) -> Slide:
    vectors, words, word, depth = found.vectors, found.words, found.word, found.depth
    copies = [i for i, id in enumerate(words.ids) if id == words.ids[word] and i != word]
    # "The" and " the" are one word to a reader, but two rows of the table.
    equal = [i for i in copies if np.array_equal(vectors[0, i], vectors[0, word])]
    other = (equal or copies)[:1]
    spread = np.linspace(0, len(vectors) - 1, MAX_DEPTHS).round().astype(int).tolist()
    rows = []
    for at in sorted({*spread, depth}):
        compared = np.array([vectors[0, word], *vectors[at, other]])
        likeness = cosines(vectors[at, word][None], compared)[0]
        figures = [Text(f" {x:.2f} ", screen.fill(x, Scale())) for x in likeness]
        names = ", ".join(label(name) for name, _ in found.nearest[at])
        rows.append([Text(depth_name(at), "bold" if at == depth else ""), *figures, Text(names)])
    header = ["", "input", *(label(words.name([i]), 10) for i in other), "nearest tokens"]
    text = "Each row gives the word's cosine with its own input vector"
    text += (
        ", and with its other occurrence." if other else ". Under 1, the layers have changed it."
    )
    if equal:
        text += " They start equal, so any difference comes from position and context."
    elif other:
        text += " A capital or a space makes them different tokens, so they differ from the start."
    title = f"'{label(words.name([word]))}', layer by layer"
    text += " Nearest tokens are from the whole vocabulary."
    return Slide(title, screen.table(header, rows), text=text)
