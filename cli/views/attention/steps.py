"""The lesson: one head's arithmetic on the user's own text, a small matrix at each step."""

import math
from collections.abc import Sequence

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import plural
from tfm.cli.views.heatmap import Format, Matrix, cells, framed, legend, margin_width, numbered
from tfm.cli.views.ramps import Scale
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Lines, Screen, fitted, label, paragraphs
from tfm.model.inspection.attention.steps import SHOWN_TOKENS, Lesson
from tfm.model.inspection.heads import Head

CELL = 6
# These stages have a query for each row, and a key for each column.
SQUARE = ("dot_products", "scaled", "position_bias", "biased", "masked", "weights")
Step = tuple[str, str, Lines]  # a title, an explanation and a drawing


def matrices(lesson: Lesson) -> list[Matrix]:
    stages, found = lesson.stages.values, []
    for name, values in stages.items():
        rows = lesson.keys if name in ("keys", "values") else lesson.queries
        columns = lesson.keys.labels if name in SQUARE else numbered(values.shape[1])
        allowed = np.isfinite(stages["masked"]) if name in ("masked", "weights") else None
        values = values if allowed is None else np.where(allowed, values, 0)
        found.append(Matrix(name, values, rows.labels, columns, allowed, name != "weights"))
    return found


def first_on_page(lesson: Lesson) -> tuple[str, int]:
    return "weights", lesson.followed


def slides(lesson: Lesson, screen: Screen) -> list[Slide]:
    return _Steps(lesson, screen.for_large_letters()).slides()


class _Steps:
    def __init__(self, lesson: Lesson, screen: Screen) -> None:
        self.lesson, self.screen = lesson, screen
        self.config, self.kind, self.head = lesson.config, lesson.kind, lesson.head
        self.queries, self.keys, self.followed = lesson.queries, lesson.keys, lesson.followed
        self.matrices = {matrix.name: matrix for matrix in matrices(lesson)}
        self.margin = margin_width(self.queries.labels + self.keys.labels, screen)
        most, window = (screen.width - self.margin) // CELL, lesson.window
        count = min(most, len(window) if window else SHOWN_TOKENS)
        start = window.start if window else max(0, self.followed + 1 - count)
        self.rows = list(range(len(self.queries)))[start : start + count]
        self.columns = list(range(len(self.keys)))[:most] if self.kind == "cross" else self.rows

    def slides(self) -> list[Slide]:
        start = self._simple_start() if self.head is None else self._full_start()
        steps = [self._tokens(), *start, *self._attention()]
        if self.head is not None:
            steps.append(self._join(self.head))
        parts, detail = [], self._whose() if self.screen.slide else ""
        for number, (title, explanation, body) in enumerate(steps, 1):
            check = self._check() if number == len(steps) else []
            parts.append(Slide(f"{number}. {title}", paragraphs(body, check), detail, explanation))
        return [*parts, Slide("", self._footnote())]

    def _whose(self) -> str:
        """What the small print of a terminal says, for a slide."""
        shown = f", tokens {self.rows[0]} to {self.rows[-1]} of {len(self.queries)}"
        whose = "The simple lesson" if self.head is None else f"Head {self.head}"
        return whose + shown if len(self.rows) < len(self.queries) else whose

    def _tokens(self) -> Step:
        names = [(label(self.queries.labels[i]), self.queries.ids[i]) for i in self.rows]
        blocks = [[Text(name, "bold"), Text(str(id), theme.MUTED)] for name, id in names]
        text = f"The text becomes {plural(len(self.queries), 'token')}, each with an id."
        if len(self.rows) < len(self.queries):
            text += f" Those from {self.rows[0]} to {self.rows[-1]} are shown."
        if self.kind == "cross":
            text = (
                f"The decoder reads the translation so far: {plural(len(self.queries), 'token')}. "
                "Each row is at work on the token after its own, which is its name in the maps."
            )
        return "Tokens", text, self.screen.beside(blocks, gap=2)

    def _simple_start(self) -> list[Step]:
        text = (
            f"Each id picks a row of {self.config.width} numbers from a table. To begin with, that "
            "one vector is the token's query, key and value: Q = K = V, with nothing else learned."
        )
        return [("Embeddings", text, self._stages(tokens="Q = K = V"))]

    def _full_start(self) -> list[Step]:
        assert self.head is not None
        rotates = self.config.positions == "rotary" and self.kind != "cross"
        text = f"Each id picks a row of {self.config.width} numbers from a learned table. "
        if "positions" in self.matrices:
            text += f"A {self.config.positions} vector for its position is added"
            text += ", and the sum is normalised." if self.config.embedding_norm else "."
            embedded = self._stages(tokens="embedding", positions="+ position", embedded="= input")
        else:
            later = rotates or "position_bias" in self.matrices
            text += "Position comes in at a later step." if later else "No position is added."
            embedded = self._stages(embedded="embedding")
        projected = self._on_the_way(self.head) + (
            f"Head {self.head} multiplies each vector by three learned matrices, to get "
            f"{self.config.head_width} numbers each: a query (what am I looking for?), a key (what "
            "do I offer?) and a value (what do I pass on?)."
        )
        if (sharing := self.config.heads // self.config.kv_heads) > 1:
            projected += f" Each group of {sharing} heads shares its keys and values"
            projected += " (grouped-query attention)."
        if self.kind == "cross":
            projected += " Keys and values come from the encoder's reading of the source."
        if rotates:
            turned = self.config.rotary_width
            part = f"the first {turned} numbers of " if turned < self.config.head_width else ""
            projected += f" RoPE then rotates {part}queries and keys by an angle set by position."
        return [
            ("Embeddings and positions", text, embedded),
            ("Q, K and V", projected, self._stages(queries="Q", keys="K", values="V")),
        ]

    def _on_the_way(self, head: Head) -> str:
        """What happens between the embeddings and this head, so that no step is skipped."""
        passed = [plural(head.layer, "layer")] if head.layer else []
        if self.kind == "cross":
            passed.append("this layer's self-attention")
        events = [f"pass through {' and '.join(passed)}"] if passed else []
        if self.config.norm_position == "pre" and self.config.norm != "none":
            events.append("are normalised")
        return f"The vectors {', and '.join(events)}. " if events else ""

    def _attention(self) -> list[Step]:
        size = self.lesson.stages.values["queries"].shape[1]
        dot = "Every query (row) meets every key (column). A large dot product is a good match."
        scale = (
            f"A sum of {size} products tends to be large, and would let softmax give one key "
            f"everything. So divide by √{size} = {size**0.5:.3g}."
        )
        steps = [
            ("Q·Kᵀ", dot, self._stages(dot_products="")),
            ("Scale by √d", scale, self._stages(scaled="")),
        ]
        if self.head is not None and not self.config.scale_scores:
            unscaled = (
                f"Most Transformers now divide by √{size}. This one does not, so its weights "
                "alone set the size of the scores."
            )
            steps[1] = ("No scaling", unscaled, self._stages(scaled=""))
        if "position_bias" in self.matrices:
            bias = (
                "The head has learned a number for each distance from query to key. It is all that "
                "this model knows of word order."
            )
            steps.append(("Position bias", bias, self._stages(position_bias="")))
            steps.append(("Add the bias", "Each score plus its bias.", self._stages(biased="")))
        if self.head is not None and self.kind == "decoder" and self.config.causal_mask:
            mask = "A token may not see those after it, which it must predict. They are set to −∞."
            steps.append(("Mask", mask, self._stages(masked="")))
        elif self.head is not None:
            unmasked = self._stages(masked="") if self.screen.slide else []
            steps.append(("Mask", "None here: every token may see all of the keys.", unmasked))
        softmax = (
            "Take e to the power of each score and divide by the row's sum. These are the "
            "attention weights: none is negative, and each row sums to 1."
        )
        return [
            *steps,
            ("Softmax", softmax, self._stages(weights="") + self._rest()),
            ("Weighted sum of V", self._mixture(), self._stages(mixed="")),
        ]

    def _rest(self) -> Lines:
        outside = 1 - self.lesson.stages.values["weights"][np.ix_(self.rows, self.columns)].sum(
            axis=1
        )
        text = f"Up to {outside.max():.2f} of a row goes to tokens that are not shown."
        return self.screen.caption(text) if outside.max() >= 0.005 else []

    def _mixture(self) -> str:
        weights = self.lesson.stages.values["weights"][self.followed]
        first, *rest = np.argsort(-weights)[:3]
        top = [first, *(i for i in rest if weights[i] >= 0.005)]
        terms = [f"{weights[i]:.2f} × V({label(self.keys.labels[i])})" for i in top]
        more = ["…"] if (weights > 0).sum() > len(top) else []
        name = label(self.queries.labels[self.followed])
        return f"Each token takes that mix of the values. For '{name}': {' + '.join(terms + more)}"

    def _join(self, head: Head) -> Step:
        first, last = head.head * self.config.head_width, (head.head + 1) * self.config.head_width
        text = (
            f"The results of the layer's {plural(self.config.heads, 'head')} are set end to end "
            f"(this head's are numbers {first} to {last - 1}), and one more learned matrix mixes "
            "them. The outcome is added to the token's vector in the residual stream."
        )
        return "Join the heads", text, self._stages(joined="joined", output="projected")

    def _stages(self, **titles: str) -> Lines:
        """Stages side by side. Vectors show as many of their first dimensions as fit."""
        shared = self.kind != "cross" or "keys" not in titles  # one margin serves them all
        room = self.screen.width - self.margin * (1 if shared else len(titles))
        dimensions = min(8, (room - 2 * (len(titles) - 1)) // len(titles) // CELL)
        if dimensions < 2:
            shared, dimensions = False, min(4, (self.screen.width - self.margin) // CELL)
        blocks: list[Lines] = []
        for name, title in titles.items():
            matrix = self.matrices[name]
            rows = self.columns if name in ("keys", "values") else self.rows
            columns = self.columns if name in SQUARE else range(len(matrix.columns))[:dimensions]
            block = self._stage(matrix.part(rows, columns), title, labelled=not (shared and blocks))
            blocks.append(block)
        cut = self.screen.slide and name not in SQUARE and len(columns) < len(matrix.columns)
        note = self.screen.caption(
            f"The first {len(columns)} numbers of each vector." if cut else ""
        )
        return self.screen.beside(blocks, gap=2) + note

    def _stage(self, matrix: Matrix, title: str, labelled: bool) -> Lines:
        scale = Scale.covering(matrix.shown(), signed=True) if matrix.signed else Scale()
        body = cells(matrix.shown(), scale, self.screen, CELL, _formatter(scale.top))
        if matrix.name == "masked" and self.kind == "decoder":
            body = [_with_infinities(line, len(matrix.columns)) for line in body]
        header = [Text(title, "bold")] if title else []
        if matrix.name in SQUARE:
            header = [_names(matrix.columns, self.screen)]
        if not labelled:
            return header + body
        is_query = matrix.name not in ("keys", "values") and self.followed in self.rows
        marked = self.rows.index(self.followed) if is_query else None
        return framed(header, matrix.rows, body, self.margin, marked)

    def _check(self) -> Lines:
        truth = "the model's own output" if self.head else "the model's attention function"
        error = f"largest difference {self.lesson.stages.error:.1g}"
        if self.lesson.stages.agrees:
            return self.screen.prose(
                f"✓ Worked out again, this equals {truth} ({error}).", theme.GOOD
            )
        return self.screen.prose(f"✗ This differs from {truth} ({error}).", theme.ERROR)

    def _footnote(self) -> Lines:
        text = "Vectors show their first few numbers."
        if len(self.rows) < len(self.queries) or len(self.columns) < len(self.keys):
            text += (
                f" A window: positions {self.rows[0]} to {self.rows[-1]} of {len(self.queries)}; "
                "--window moves it."
            )
        if self.screen.palette is None:
            return self.screen.caption(text)
        text += " Blue is negative and orange positive, scaled to each matrix. Weights:"
        return self.screen.caption(text) + legend(Scale(), self.screen)


def _formatter(top: float) -> Format:
    decimals = 2 if top <= 9 else 1 if top <= 90 else 0
    return lambda x: f"{x:z.{decimals}f}" if abs(x) < 9999 else f"{x:.0e}".replace("+0", "")[:CELL]


def _names(names: Sequence[str], screen: Screen) -> Text:
    padding = " " if screen.palette else ""
    line = Text().join(fitted(Text(label(name, CELL - 1)), CELL, right=True) for name in names)
    return line[len(padding) :]


def _with_infinities(line: Text, count: int) -> Text:
    """Masked cells are all at the end of a row, and have been left empty."""
    kept = math.ceil(len(line.plain.rstrip()) / CELL)
    return Text.assemble(line[: kept * CELL], ("−∞ ".rjust(CELL) * (count - kept), theme.MUTED))
