"""The overview: the likely tokens, the logit lens, the strongest parts and one head's attention."""

from tfm.cli.views.heatmap import Matrix
from tfm.cli.views.prediction import attribution, lens, next_token
from tfm.cli.views.prediction.parts import mean_score, of_all, signed, the_answer
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Lines, Screen, paragraphs
from tfm.model.inspection.prediction.overview import PredictionOverview

TALL = 30  # lines; a shorter screen gets shorter lists


def slides(overview: PredictionOverview, screen: Screen) -> list[Slide]:
    cases, effects = overview.lens.cases, overview.effects
    return [
        next_token.distribution(cases, 7, 36, screen),
        *next_token.masked_words(overview.labels, screen),
        Slide(
            lens.headline(overview.lens),
            lens.column_chart(overview.lens, 10, screen),
            of_all(cases),
            caption=f"The probability of {the_answer(cases)} if the model stopped there.",
        ),
        attribution.with_sum(attribution.strongest_parts(effects, 5, screen), effects, screen),
        attribution.looked_at(effects, screen),
    ]


def matrices(overview: PredictionOverview) -> list[Matrix]:
    return attribution.matrices(overview.effects) + lens.matrices(overview.lens)


def one_screen(overview: PredictionOverview, screen: Screen) -> Lines:
    rows = 5 if screen.height >= TALL else 4
    left = screen.narrowed((screen.width - 3) * 9 // 20) if screen.width >= 76 else screen
    right = screen if left is screen else screen.narrowed(screen.width - 3 - left.width)
    said = next_token.distribution(overview.lens.cases, rows, min(24, left.width - 22), left)
    when = right.heading(lens.headline(overview.lens))
    when += lens.column_chart(overview.lens, rows - 1, right)
    words = next_token.masked_words(overview.labels, screen, bars=0)
    pushed = attribution.strongest_parts(overview.effects, rows - 1, screen)
    looked = attribution.looked_at(overview.effects, screen, bars=0, words=screen.width // 3)
    is_exact = overview.effects.neurons is not None
    return paragraphs(
        screen.beside([left.heading(said.title) + said.lines, when]),
        *(screen.heading(slide.title, slide.detail) + slide.lines[:3] for slide in words),
        screen.heading(
            pushed.title,
            f"in logits, of {signed(mean_score(overview.lens.cases))}" if is_exact else "",
        )
        + pushed.lines
        + screen.caption("" if is_exact else pushed.caption, pushed.note),
        screen.heading(looked.title, looked.detail) + looked.lines,
    )
