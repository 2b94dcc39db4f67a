"""`tfm explain-prediction`: why a model predicts the token that it does."""

from typing import Annotated

import typer

from tfm.cli import options
from tfm.cli.commands.own_code import WithCode
from tfm.cli.console import note, warn
from tfm.cli.explaining import Running, explain_and_show
from tfm.cli.output.flags import Destination, Interactive, OutputFile, ThemeName
from tfm.model.inspection.settings import PredictionSettings, TextSettings, check_text
from tfm.tokenizer.common.errors import UsageError

_TEXT = '"When John and Mary went to the shops, John gave the bag to"'
EXAMPLES = options.examples(
    f"tfm explain-prediction gpt2 {_TEXT}",
    'tfm explain-prediction book "To be, or not to" --view words',
    'tfm explain-prediction gpt2 "Tiger Woods plays the sport of" --subject "Tiger Woods"',
    "tfm explain-prediction book --neuron 1.25 --input book.txt",
    'tfm explain-prediction gpt2 "Rome is a city in" --compare "Paris is a city in"',
    "tfm explain-prediction gpt2 --input pairs.csv -o circuit.png",
    'tfm explain-prediction bert-base-uncased "Paris is the [MASK] of France." -i',
)


@options.with_settings
def command(
    model: options.Model,
    text: Annotated[
        str | None,
        typer.Argument(
            metavar="TEXT", help="The text so far, one with a [MASK], or a source; - is stdin."
        ),
    ] = None,
    *,
    settings: PredictionSettings,
    text_settings: Annotated[TextSettings, options.Without(("generate",))],
    running: Running,
    interactive: Interactive = False,
    output: OutputFile = None,
    as_json: options.Json = False,
    force: options.Force = False,
    theme: ThemeName = "auto",
    with_code: WithCode = None,
) -> None:
    """See why a model predicts what it does, from the next token to the circuit."""
    from tfm.model.storage.locate import locate
    from tfm.tokenizer.readers.settings import ReadSettings
    from tfm.tokenizer.readers.small_files import read_text

    destination = Destination(output, as_json, force, theme, interactive)
    destination.check([with_code, model, settings.input, "-" if text == "-" else None])
    if text == "-":
        text = read_text("-", ReadSettings(encoding=settings.encoding), warn).removesuffix("\n")
    if text is not None:
        check_text(text)
    elif settings.input is None and settings.implied_view is None:
        raise UsageError('There is no text. Give one in quotes, as in "The capital of France is".')
    locate(model, note, weights=False)  # a mistyped name fails before the slow import of torch

    from tfm.cli.views.table import PREDICTION_VIEWS
    from tfm.model.inspection.explanation import read_prompts

    rows, settings = read_prompts(text, settings.input, settings, PREDICTION_VIEWS, warn)
    explain_and_show(
        model, text, text_settings, settings, running, with_code, destination, rows=rows
    )
