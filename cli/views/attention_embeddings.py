"""Words as vectors: alike by meaning at the input, and by context further in."""

from collections.abc import Sequence

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Matrix, heat_map, legend, margin_width
from tfm.cli.views.ramps import Scale
from tfm.cli.views.screen import Lines, Screen, label, paragraphs
from tfm.model.inspection.embeddings import cosines
from tfm.model.inspection.tokens import Tokens

Neighbours = Sequence[Sequence[tuple[str, float]]]
MAX_DEPTHS = 7
CLOSEST = 5


def depth_name(depth: int) -> str:
    return f"layer {depth - 1}" if depth else "input"


def similarity_matrices(vectors: np.ndarray, words: Tokens, depth: int) -> list[Matrix]:
    """Cosines at the input and at `depth`, then dot products at both."""
    measures = {"cosine": lambda x: cosines(x, x), "dot": lambda x: x @ x.T}
    return [
        Matrix(f"{name} {depth_name(d)}", f(vectors[d]), words.labels, words.labels, signed=True)
        for name, f in measures.items()
        for d in (0, depth)
    ]


def draw_embeddings(
    vectors: np.ndarray,
    words: Tokens,
    word: int,
    depth: int,
    neighbours: Neighbours,
    screen: Screen,
    window: range | None = None,
) -> Lines:
    """`vectors` is (depths, words, width), and `word` is the one that is followed."""
    matrices = similarity_matrices(vectors, words, depth)
    return paragraphs(
        _maps(matrices[:2], words, depth, screen, window),
        _closest(matrices, words, word, depth, screen),
        _journey(vectors, words, word, depth, neighbours, screen),
    )


def _maps(
    matrices: list[Matrix], words: Tokens, depth: int, screen: Screen, window: range | None
) -> Lines:
    shown = [i for i in range(len(words)) if window is None or i in window]
    matrices = [matrix.part(shown, shown) for matrix in matrices]
    scale = Scale(signed=any(matrix.values.min() < 0 for matrix in matrices))
    both_fit = 2 * (margin_width(words.labels, screen) + 2 * len(shown)) + 3 <= screen.width
    each = screen.narrowed((screen.width - 3) // 2) if both_fit else screen
    titles = ("At the input", f"After {depth_name(depth)}")
    maps = [heat_map(matrix, scale, each, shown) for matrix in matrices]
    blocks = [each.heading(title) + drawn.lines for title, drawn in zip(titles, maps, strict=True)]
    text = "The cosine of each pair of words: 1 is the same direction."
    text += " Numbers are hundredths." * maps[0].has_numbers
    if window is not None:
        text += f" A window: words {shown[0]} to {shown[-1]} of {len(words)}."
    if (step := maps[0].columns_in_cell) > 1:
        text += f" Max-pooled, {step} words to a column; --window 0:20 shows a part in full."
    key = legend(scale, screen, shades=not maps[0].has_numbers)
    return screen.beside(blocks) + key + screen.caption(text)


def _closest(matrices: list[Matrix], words: Tokens, word: int, depth: int, screen: Screen) -> Lines:
    cosine_in, cosine_after, dot_in, dot_after = (matrix.values[word] for matrix in matrices)
    others = [i for i in np.argsort(-cosine_after).tolist() if i != word][:CLOSEST]
    rows = [
        [Text(label(words.name([i])))]
        + [
            cell
            for dot, cosine in ((dot_in, cosine_in), (dot_after, cosine_after))
            for cell in (Text(f"{dot[i]:.4g}"), Text(f"{cosine[i]:.2f}", theme.ACCENT))
        ]
        for i in others
    ]
    header = ["", "input dot", "cosine", f"{depth_name(depth)} dot", "cosine"]
    if screen.width < 56:
        header = ["", "dot", "cos", "dot", "cos"]
    title = f"Nearest to {label(words.name([word]))} in the text"
    detail = f"at the input, then after {depth_name(depth)}"
    return screen.heading(title, detail) + screen.table(header, rows, " >>>>") if rows else []


def _journey(
    vectors: np.ndarray, words: Tokens, word: int, depth: int, nearest: Neighbours, screen: Screen
) -> Lines:
    copies = [i for i, id in enumerate(words.ids) if id == words.ids[word] and i != word]
    # "The" and " the" are one word to a reader, but two rows of the table.
    equal = [i for i in copies if np.array_equal(vectors[0, i], vectors[0, word])]
    twin = (equal or copies)[:1]
    spread = np.linspace(0, len(vectors) - 1, MAX_DEPTHS).round().astype(int).tolist()
    rows = []
    for at in sorted({*spread, depth}):
        compared = np.array([vectors[0, word], *vectors[at, twin]])
        likeness = cosines(vectors[at, word][None], compared)[0]
        figures = [Text(f" {x:.2f} ", screen.fill(x, Scale())) for x in likeness]
        names = ", ".join(label(name) for name, _ in nearest[at])
        rows.append([Text(depth_name(at), "bold" if at == depth else ""), *figures, Text(names)])
    header = ["", "input", *(label(words.name([i]), 10) for i in twin), "nearest tokens"]
    text = "Each row gives the word's cosine with its own input vector"
    text += ", and with its other occurrence." if twin else ", which falls as it takes in context."
    if equal:
        text += " They start equal, and part as each takes in its context."
    elif twin:
        text += " A capital or a space makes them different tokens, so they differ from the start."
    title = screen.heading(f"{label(words.name([word]))}, layer by layer")
    caption = screen.caption(f"{text} Nearest tokens are from the whole vocabulary.")
    return title + screen.table(header, rows) + caption
