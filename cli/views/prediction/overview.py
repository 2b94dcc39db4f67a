"""The overview: what the model said, when it knew, who pushed, and what that head looked at."""

from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.prediction import attribution, lens, next_token
from tfm.cli.views.prediction.panels import Panel, likely_tokens, quoted
from tfm.cli.views.screen import Lines, Screen, paragraphs
from tfm.model.inspection.prediction.explanation import Prediction

TALL = 30  # lines; a shorter screen gets shorter lists


def panels(prediction: Prediction, screen: Screen) -> list[Panel]:
    """The story, a step to a slide."""
    words = next_token.telling_words(prediction, screen) if prediction.model.config.labels else []
    return [
        Panel(next_token.headline(prediction), likely_tokens(prediction, 7, 36, screen)),
        *words,
        Panel(
            lens.headline(prediction),
            lens.column_chart(prediction, 10, screen),
            f"The probability of {quoted(prediction.answer)} if the model stopped there.",
        ),
        attribution.pushers(prediction, 5, screen),
        attribution.looked_at(prediction, screen),
    ]


def matrices(prediction: Prediction) -> list[Matrix]:
    return attribution.matrices(prediction) + lens.matrices(prediction)


def one_screen(prediction: Prediction, screen: Screen) -> Lines:
    rows = 5 if screen.height >= TALL else 4
    left = screen.narrowed((screen.width - 3) * 9 // 20) if screen.width >= 76 else screen
    right = screen if left is screen else screen.narrowed(screen.width - 3 - left.width)
    said = left.heading(next_token.headline(prediction))
    said += likely_tokens(prediction, rows, min(24, left.width - 22), left)
    when = right.heading(lens.headline(prediction))
    when += lens.column_chart(prediction, rows - 1, right)
    pushed = attribution.pushers(prediction, rows - 1, screen, summed=False)
    looked = attribution.looked_at(prediction, screen, bars=0, words=screen.width // 3)
    exact, is_classifier = prediction.splits_exactly, bool(prediction.model.config.labels)
    words = next_token.telling_words(prediction, screen, bars=0) if is_classifier else []
    return paragraphs(
        screen.beside([said, when]),
        *(screen.heading(panel.finding) + panel.lines[:3] for panel in words),
        screen.heading(pushed.finding, "in logits" if exact else "")
        + pushed.lines
        + screen.caption(f"{pushed.key} {pushed.more}") * (not exact),
        screen.heading(looked.finding) + looked.lines,
    )
