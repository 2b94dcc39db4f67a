"""`tfm explain-prediction`: why a model predicts the token that it does."""

from typing import Annotated

import typer

from tfm.cli import options
from tfm.cli.console import console, note, warn, write
from tfm.cli.output.flags import Destination, Interactive, OutputFile, ThemeName
from tfm.model.device import check_device_name
from tfm.model.inspection.prediction.settings import Filters, Question, Reading

_TEXT = '"When John and Mary went to the shops, John gave the bag to"'
EXAMPLES = options.examples(
    f"tfm explain-prediction gpt2 {_TEXT}",
    'tfm explain-prediction book "To be, or not to" --view lens',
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
    question: Question,
    reading: Reading,
    filters: Filters,
    interactive: Interactive = False,
    output: OutputFile = None,
    as_json: options.Json = False,
    force: options.Force = False,
    theme: ThemeName = "auto",
    device: options.Device = "auto",
) -> None:
    """See why a model predicts what it does, from the next token to the circuit."""
    from tfm.model.inspection.prediction.request import make_request
    from tfm.model.storage.loading import load_model
    from tfm.tokenizer.readers.settings import ReadSettings
    from tfm.tokenizer.readers.small_files import read_text

    check_device_name(device)
    destination = Destination(output, as_json, force, theme, interactive)
    destination.check([model, question.input, "-" if text == "-" else None])
    if text == "-":
        text = read_text("-", ReadSettings(encoding=question.encoding), warn).removesuffix("\n")
    request = make_request(text, question, reading, filters, question.input, warn)
    loaded = load_model(model, device, note)

    from tfm.cli.output.show import show_report
    from tfm.cli.views import paste
    from tfm.cli.views.prediction import commands
    from tfm.cli.views.prediction.progress import stages
    from tfm.cli.views.prediction.report import report
    from tfm.model.inspection.prediction.explanation import explain_prediction

    with stages(console(stderr=True)) as progress:
        prediction = explain_prediction(loaded, request, warn, progress)
    if interactive:
        from tfm.cli.explorer.app import explore
        from tfm.cli.explorer.prediction import PredictionCursor

        cursor = PredictionCursor(prediction)
        explore(cursor, theme)
        write(paste.one_line(commands.showing(cursor.prediction)) + "\n")
    else:
        show_report(report(prediction), destination, *commands.suggestion(prediction))
