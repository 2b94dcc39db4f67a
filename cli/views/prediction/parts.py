"""What the prediction views are built from: token names, signed bars and the grid of heads."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.heatmap import Format, Matrix, grid, numbered
from tfm.cli.views.ramps import Scale
from tfm.cli.views.screen import Bar, Lines, Screen, bar, label
from tfm.model.config import ModelConfig
from tfm.model.inspection.heads import attention_layers
from tfm.model.inspection.prediction.answers import Candidate
from tfm.model.inspection.prediction.averages import Averages, mean_and_spread
from tfm.model.inspection.prediction.case import Case

# The two ends of the signed ramp, so that bars and grids agree.
FOR, AGAINST = theme.SECOND, theme.ACCENT
MATTERS = 0.05  # the share of a whole from which a headline may name a part


def quoted(candidate: Candidate) -> str:
    return f'"{label(candidate.name, 24)}"'


def the_answer(cases: Sequence[Case]) -> str:
    """`"Mary"`, unless the prompts have different answers."""
    return quoted(cases[0].answer) if len({x.answer.ids for x in cases}) == 1 else "the answer"


def goal(cases: Sequence[Case]) -> str:
    """What the score stands for: `"Mary"`, or `"Mary" over "John"`."""
    rivals = {quoted(case.versus) if case.versus else None for case in cases}
    if None in rivals:
        return the_answer(cases)
    return f"{the_answer(cases)} over {rivals.pop() if len(rivals) == 1 else 'its rival'}"


def mean_score(cases: Sequence[Case]) -> float:
    return float(np.mean([case.score for case in cases]))


def of_first(cases: Sequence[Case]) -> str:
    """The detail of a slide that cannot be averaged over prompts."""
    return "in the first prompt" if len(cases) > 1 else ""


def of_all(cases: Sequence[Case]) -> str:
    return f"mean of {len(cases)} prompts" if len(cases) > 1 else ""


def positions_that_fit(shown: int, total: int) -> str:
    return f"{shown} of {total:,} positions fit." if shown < total else ""


def capitalised(sentence: str) -> str:
    return sentence[0].upper() + sentence[1:]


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


def chance_bar(name: str, probabilities: Sequence[float]) -> Bar:
    """One probability, or the mean and the spread of several."""
    mean, spread = mean_and_spread(probabilities)
    figure = Text(chance(mean))
    if spread is not None:
        figure.append(f" ±{spread:.0%}", theme.MUTED)
    return name, figure, mean, FOR


def signed(value: float, digits: int = 2) -> str:
    return f"{value:+z.{digits}f}".replace("-", "−")


def signed_percent(share: float) -> str:
    return f"{signed(100 * share, 0)}%"


def token_names(tokens: Sequence[str]) -> list[str]:
    """The space before a token is shown only where it tells two of them apart."""
    names = [label(token, 14) for token in tokens]
    return [
        f"␣{name}" if token.startswith(" ") and names.count(name) > 1 else name
        for token, name in zip(tokens, names, strict=True)
    ]


def token_style(case: Case, candidate: Candidate) -> str:
    if case.versus is not None and candidate.ids == case.versus.ids:
        return AGAINST
    return FOR if candidate.ids == case.answer.ids else ""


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
    effects: Averages,
    whole: float,
    count: int,
    screen: Screen,
    number: Format = signed,
    name: Callable[[str], str] = part_name,
) -> Lines:
    """The largest effects of each sign, side by side.

    A full bar is the `whole` that they are parts of, so that a small effect gets a small bar.
    """
    screen, values = screen.for_large_letters(), effects.mean
    ranked = sorted(values, key=lambda x: -abs(values[x]))
    full = max(abs(whole), *map(abs, values.values())) or 1.0

    def figure(x: str) -> Text:
        spread = f" ±{number(effects.spread[x]).lstrip('+')}" if effects.spread else ""
        return Text.assemble(number(values[x]), (spread, theme.MUTED))

    taken = max(len(name(x)) + len(figure(x)) for x in ranked[: 4 * count]) + 5
    width = max(4, min(24, (screen.width - 3) // 2 - taken))
    shown, blocks = [x for x in ranked if number(values[x]) != number(0)], []
    for title, sign, colour in (("for", 1, FOR), ("against", -1, AGAINST)):
        rows = [
            [Text(name(x)), Text("", colour) + figure(x), bar(abs(values[x]) / full, width, colour)]
            for x in [x for x in shown if sign * values[x] > 0][:count]
        ]
        body = screen.table([], rows, right=" >") or [Text("nothing", theme.MUTED)]
        blocks.append([Text(title, f"bold {colour}"), *body])
    return screen.beside(blocks, spaced=False)


def spread_note(effects: Averages) -> str:
    return "± is the standard deviation over prompts." if effects.spread else ""


def head_matrix(config: ModelConfig, name: str, values: Mapping[str, float]) -> Matrix:
    """A row for each layer and a column for each head, then one for the MLP if it has values."""
    rows = [x for x in attention_layers(config) if x.heads[0] in values]
    table = [[values[head] for head in x.heads] for x in rows]
    columns = numbered(config.heads)
    if "mlp.0" in values:
        last = {x.layer: x for x in rows}  # the attention that each MLP follows
        for x, row in zip(rows, table, strict=True):
            row.append(values[f"mlp.{x.layer}"] if last[x.layer] == x else np.nan)
        columns.append("MLP")
    names = [x.name.replace(".", " ") for x in rows]
    return Matrix(name, np.array(table, dtype=np.float32), names, columns, signed=True)


def head_matrices(config: ModelConfig, name: str, values: Averages) -> list[Matrix]:
    """The means and, for several prompts, their spread."""
    both = {name: values.mean, f"{name} spread": values.spread}
    return [head_matrix(config, title, numbers) for title, numbers in both.items() if numbers]


def scale_for(values: np.ndarray, whole: float) -> Scale:
    """It reaches a fifth of the whole at least, so that small effects stay pale."""
    return Scale.covering(np.append(values, whole / 5), signed=True)


def head_grid(matrix: Matrix, scale: Scale, number: Format, screen: Screen) -> Lines:
    """Numbers stand in the cells that matter, if there is room for them."""

    def if_large(value: float) -> str:
        return number(value) if abs(value) >= scale.top / 12 else "·"

    rows = [f"L{name}" if name.isdigit() else name for name in matrix.rows]
    return grid(dataclasses.replace(matrix, rows=rows), scale, screen, "head", if_large, widest=5)
