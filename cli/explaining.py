"""What both explain commands do once their flags are checked: load, compute, then show."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tfm.cli.commands.own_code import own_code
from tfm.cli.console import note, warn, write
from tfm.cli.output.flags import Destination
from tfm.model.device import check_device_name
from tfm.model.inference.settings import Machine
from tfm.model.inspection.rows import Row
from tfm.model.inspection.settings import TextOrChat, TextSettings, ViewSettings
from tfm.tokenizer.common.flags import flag

LONGEST_QUOTED = 300  # characters; a longer text is not repeated in the suggested command


@dataclass(frozen=True)
class Running:
    """How the model is run."""

    device: str = flag("auto", "auto, cpu, cuda, cuda:N or mps.", "NAME")
    threads: int | None = flag(None, "CPU threads. Default: one for each core.", "N")

    def __post_init__(self) -> None:
        check_device_name(self.device)
        Machine(threads=self.threads)  # checks it


def explain_and_show(
    model: str,
    text: TextOrChat | None,
    text_settings: TextSettings,
    settings: ViewSettings,
    running: Running,
    with_code: Path | None,
    destination: Destination,
    *,
    rows: Sequence[Row] = (),
    text_flags: Sequence[str] = (),
) -> None:
    """`text_flags` name the file that the text came from. A suggested command repeats them."""
    from tfm.model.storage.locate import locate

    users_code = own_code(with_code)
    locate(model, note)  # a mistyped name fails here, before the slow import of torch

    from tfm.cli.output.show import show_report
    from tfm.cli.views import explanation as drawing
    from tfm.cli.views import paste
    from tfm.cli.views.progress import stages
    from tfm.cli.views.suggestions import suggestion
    from tfm.cli.views.table import VIEWS
    from tfm.model.inference.machine import running_on
    from tfm.model.inspection.view import ViewInput, find_view
    from tfm.model.storage.loading import load_model

    if settings.view is not None:
        find_view(VIEWS[settings.command], settings.view)
    typed = text if isinstance(text, str) and not text_flags else None
    flags = list(text_flags)
    if with_code is not None:
        flags += ["--with", str(with_code)]
    if destination.theme != "auto":
        flags += ["--theme", destination.theme]
    with users_code, running_on(Machine(threads=running.threads)):
        loaded = load_model(model, running.device, note)
        with stages() as progress:
            given = ViewInput(loaded, text, text_settings, rows, settings.seed, warn, progress)
            explanation = drawing.explain(given, settings)
        if destination.interactive:
            from tfm.cli.explorer.app import explore

            cursor = explore(explanation, destination.theme)
            again = drawing.command_for(cursor.given, cursor.settings(), typed, flags)
            return write(paste.one_line(again) + "\n")
        suggested, title = suggestion(explanation)
        if not rows and getattr(suggested, "input", None):  # a file takes the text's place
            typed = None
        if typed is not None and len(typed) > LONGEST_QUOTED:
            typed, title = "TEXT", title.replace("Next", "Next, with your text as TEXT", 1)
        command = drawing.command_for(given, suggested, typed, flags) if suggested else []
        return show_report(drawing.report(explanation), destination, command, title)
