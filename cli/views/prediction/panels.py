"""What the prediction views are built from: panels, token names, signed bars and the head grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Format, Matrix, cells, legend, numbered
from tfm.cli.views.ramps import Scale
from tfm.cli.views.screen import Lines, Screen, bar, fitted, label
from tfm.model.inspection.prediction.answers import Candidate
from tfm.model.inspection.prediction.explanation import Prediction
from tfm.model.inspection.prediction.heads import sublayers

# The two ends of the signed ramp, so that bars and grids agree.
FOR, AGAINST = theme.SECOND, theme.ACCENT


@dataclass(frozen=True)
class Panel:
    finding: str  # its heading, worked out from the numbers that it draws
    lines: Lines
    key: str = ""  # how to read it, in a line that a slide keeps
    more: str = ""  # small print, which a slide leaves out


def for_large_letters(screen: Screen) -> Screen:
    """A slide is scaled to fit, so what needs less than its width should take less."""
    return screen.narrowed(68) if screen.slide else screen


def quoted(candidate: Candidate) -> str:
    return f'"{label(candidate.name, 24)}"'


def goal(prediction: Prediction) -> str:
    """What the score stands for: `"Mary"`, or `"Mary" over "John"`."""
    versus = f" over {quoted(prediction.versus)}" if prediction.versus else ""
    return quoted(prediction.answer) + versus


def chance(probability: float) -> str:
    """
    >>> chance(0.5633), chance(0.012), chance(1e-7), chance(0.9999)
    ('56%', '1.2%', '<0.1%', '>99%')
    """
    if probability < 0.001:
        return "<0.1%" if probability else "0"
    if 0.995 <= probability < 1:
        return ">99%"
    return f"{probability:.0%}" if probability >= 0.0995 else f"{probability:.1%}"


def signed(value: float, digits: int = 2) -> str:
    return f"{round(value, digits) or 0.0:+.{digits}f}".replace("-", "−")


def token_names(candidates: Sequence[Candidate]) -> dict[int, str]:
    """By id. The space before a token is shown only where it tells two of them apart."""
    names = {x.id: label(x.name, 14) for x in candidates}
    alike = list(names.values())
    return {
        x.id: "␣" * (x.token.startswith(" ") and alike.count(names[x.id]) > 1) + names[x.id]
        for x in candidates
    }


def token_style(prediction: Prediction, id: int) -> str:
    if prediction.versus is not None and id == prediction.versus.id:
        return AGAINST
    return FOR if id == prediction.answer.id else ""


def likely_tokens(prediction: Prediction, count: int, bar_width: int, screen: Screen) -> Lines:
    """The answer and its rival are listed however unlikely they are."""
    asked = [x for x in (prediction.answer, prediction.versus) if x is not None]
    extra = [x for x in asked if x not in prediction.next[: count - len(asked)]]
    listed = [x for x in prediction.next if x not in extra][: count - len(extra)] + extra
    listed.sort(key=lambda x: -x.probability)
    names, rows = token_names(listed), []
    for x in listed:
        style = token_style(prediction, x.id)
        length = bar(x.probability / listed[0].probability, bar_width, style or theme.MUTED)
        rows.append([Text(names[x.id], style), Text(chance(x.probability), style), length])
    return screen.table([], rows, right=">>")


def part_name(name: str) -> str:
    """
    >>> part_name("9.9"), part_name("mlp.3"), part_name("cross.1.0")
    ('head 9.9', 'MLP 3', 'cross 1.0')
    """
    if name.startswith("mlp."):
        return f"MLP {name.removeprefix('mlp.')}"
    if name.startswith(("cross.", "encoder.")):
        return name.replace(".", " ", 1)
    return f"head {name}" if name[0].isdigit() else name


def in_a_sentence(name: str) -> str:
    """
    >>> in_a_sentence("9.9"), in_a_sentence("cross.1.0")
    ('head 9.9', 'cross-attention head 1.0')
    """
    short = part_name(name)
    return short.replace("cross ", "cross-attention head ").replace("encoder ", "encoder head ")


def for_and_against(
    values: Mapping[str, float], count: int, screen: Screen, number: Format = signed
) -> Lines:
    """The largest values of each sign, side by side, as bars on one scale."""
    screen = for_large_letters(screen)
    ranked = sorted(values, key=lambda name: -abs(values[name]))
    largest = max(map(abs, values.values())) or 1.0
    names = max(len(part_name(name)) for name in ranked[: 4 * count])
    width = max(4, min(24, (screen.width - 3) // 2 - names - 10))
    shown = [name for name in ranked if number(values[name]) != number(0)]
    blocks = []
    for title, sign, colour in (("for", 1, FOR), ("against", -1, AGAINST)):
        rows = [
            [
                Text(part_name(x)),
                Text(number(values[x]), colour),
                bar(abs(values[x]) / largest, width, colour),
            ]
            for x in [x for x in shown if sign * values[x] > 0][:count]
        ]
        body = screen.table([], rows, right=" >") or [Text("nothing", theme.MUTED)]
        blocks.append([Text(title, f"bold {colour}"), *body])
    return screen.beside(blocks, spaced=False)


def head_matrix(prediction: Prediction, name: str, values: Mapping[str, float]) -> Matrix:
    """A row for each layer and a column for each head, then one for the MLP if it has values."""
    config = prediction.model.config
    rows = [x for x in sublayers(config) if f"{x.name}.0" in values]
    grid = [[values[f"{x.name}.{head}"] for head in range(config.heads)] for x in rows]
    columns = numbered(config.heads)
    if "mlp.0" in values:
        last = {x.layer: x for x in rows}  # the attention that each MLP follows
        for x, row in zip(rows, grid, strict=True):
            row.append(values[f"mlp.{x.layer}"] if last[x.layer] == x else np.nan)
        columns.append("MLP")
    names = [x.name.replace(".", " ") for x in rows]
    return Matrix(name, np.array(grid, dtype=np.float32), names, columns, signed=True)


def head_grid(matrix: Matrix, scale: Scale, number: Format, screen: Screen) -> Lines:
    """Numbers stand in the cells that matter, if there is room for them."""
    margin = max(5, *map(len, matrix.rows))
    width = max(1, min(5, (screen.width - margin - 1) // len(matrix.columns)))

    def if_large(value: float) -> str:
        return number(value) if abs(value) >= scale.top / 12 else "·"

    body = cells(matrix.values, scale, screen, width, if_large if width >= 4 else None)
    every = 1 if width >= 3 else 5
    padding = " " * (screen.palette is not None and width >= 4)
    header = "".join(
        f"{name}{padding}"[:width].rjust(width) if every == 1 else name.ljust(width * every)
        for name in matrix.columns[::every]
    )
    lines = [Text(f"{'head':>{margin}} {header}"[: screen.width].rstrip(), theme.MUTED)]
    for name, line in zip(matrix.rows, body, strict=True):
        name = f"L{name}" if name.isdigit() else name
        lines.append(Text.assemble(fitted(Text(name, theme.MUTED), margin, right=True), " ", line))
    return lines + ([] if width >= 4 else legend(scale, screen))
