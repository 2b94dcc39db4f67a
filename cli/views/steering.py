"""A steered text beside the text that the model writes without steering."""

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.report import Slide
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import BLANK, PROSE_WIDTH, Lines, Screen, fitted, label
from tfm.model.inference.settings import Steering
from tfm.model.inference.steering import Steered

GAP = 4
NARROWEST = 26  # of a column; on a narrower screen, one text goes under the other


def side_by_side(
    screen: Screen, settings: Steering, prompt: str, echo: bool, found: Steered
) -> Slide:
    screen = screen.for_large_letters()
    half = (min(screen.width, PROSE_WIDTH) - GAP) // 2
    column = screen.narrowed(half if half >= NARROWEST else screen.width)
    start = prompt if echo else ""
    texts = [
        _text(column, start, found.unsteered.text, ""),
        _text(column, start, found.text, theme.ACCENT),
    ]
    if half >= NARROWEST:  # so that the two losses stand on one line
        height = max(map(len, texts))
        texts = [lines + [BLANK] * (height - len(lines)) for lines in texts]
    blocks = [
        _column(column, Text("Unsteered", theme.HEADING), texts[0], found.unsteered_loss),
        _column(column, Text("Steered", f"bold {theme.ACCENT}"), texts[1], found.loss),
    ]
    title = f'Steered towards "{label(settings.steer or "", 40)}"'
    if settings.away:
        title += f' and away from "{label(settings.away, 40)}"'
    return Slide(
        title,
        screen.beside(blocks, GAP),
        detail=f"after layer {found.layer}, strength {found.strength:g}",
        caption="Only the steering differs between the two. The loss is the unsteered model's, in "
        "nats a token: the higher it is, the less that model expected the text.",
    )


def _text(column: Screen, prompt: str, new: str, style: str) -> Lines:
    """The prompt in grey and the new text after it, wrapped, with its line breaks kept."""
    text = Text.assemble((visible(prompt, "\n"), theme.MUTED), (visible(new.rstrip(), "\n"), style))
    return [wrapped for line in text.split(allow_blank=True) for wrapped in column.prose(line)]


def _column(column: Screen, title: Text, text: Lines, loss: float | None) -> Lines:
    rule = Text("─" * column.width, theme.MUTED)
    footer = Text("no text" if loss is None else f"loss {loss:.2f}", theme.MUTED)
    return [fitted(title, column.width), rule, *text, rule, footer]
