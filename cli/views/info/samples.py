"""The same prompt's sample at each snapshot of a run: from noise to words."""

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.report import Report, Slide
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import PROSE_WIDTH, Lines, Screen, label
from tfm.model.inspection.history import Samples

_TITLES = {
    "continue": "What it writes as it learns",
    "translate": "How it translates as it learns",
    "fill": "How it fills in the blank as it learns",
}
_PROMPT_CELLS = 20  # a longer prompt shows only its end, to leave room for the sample


def report(samples: Samples) -> Report:
    def slides(screen: Screen) -> list[Slide]:
        return [Slide(_TITLES[samples.task], _table(samples, screen))]

    title = f"{samples.name}: {samples.prompt[:100]}"
    return Report(title, lambda screen: draw(samples, screen), lambda: samples.data, slides=slides)


def draw(samples: Samples, screen: Screen) -> Lines:
    source = label(samples.prompt, 60) if samples.task != "continue" else samples.name
    return screen.heading(_TITLES[samples.task], source) + _table(samples, screen)


def _table(samples: Samples, screen: Screen) -> Lines:
    prompt = _on_one_line(samples.prompt) if samples.task == "continue" else ""
    prompt = prompt if len(prompt) <= _PROMPT_CELLS else "…" + prompt[1 - _PROMPT_CELLS :]
    rows = [
        [
            Text(f"{step:,}", theme.ACCENT),
            Text.assemble((prompt, theme.MUTED), _on_one_line(text)),
        ]
        for step, text in zip(samples.steps, samples.texts, strict=True)
    ]
    width = min(screen.width, PROSE_WIDTH + 20)
    return screen.narrowed(width).table(["step", ""], rows, right=">")


def _on_one_line(text: str) -> str:
    return visible(text.replace("\n", "↵"))
