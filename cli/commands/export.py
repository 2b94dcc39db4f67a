"""`tfm export`: write a model for transformers or for llama.cpp."""

import importlib.util
import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from tfm.cli import options
from tfm.cli.console import note, show
from tfm.tokenizer.common.errors import TfmError, UsageError

EXAMPLES = options.examples(
    "tfm export book -o book-hf --format hf",
    "tfm export book -o book.gguf --format gguf",
    "tfm export book -o book-q8.gguf --format gguf --dtype q8_0",
)

Format = Literal["hf", "gguf"]
DTYPES = {"hf": ("f32", "f16", "bf16"), "gguf": ("f16", "q8_0", "f32")}  # the default first


def command(
    model: options.Model,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="PATH", help="The folder or .gguf file to write."),
    ],
    format: Annotated[
        Format | None,
        typer.Option(
            "--format",
            help="hf for transformers, gguf for llama.cpp. Default: gguf if PATH ends in .gguf.",
            show_default=False,
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            "--dtype",
            metavar="TYPE",
            help="How numbers are stored. hf: f32 (default), f16, bf16. "
            "gguf: f16 (default), q8_0, f32.",
        ),
    ] = None,
    force: options.Force = False,
) -> None:
    """Write a model that transformers or llama.cpp can run."""
    from tfm.model.storage.loading import load_model
    from tfm.model.storage.locate import locate
    from tfm.tokenizer.common.files import require_free

    format = format or ("gguf" if output.suffix.lower() == ".gguf" else "hf")
    dtype = (dtype or DTYPES[format][0]).lower()
    _check_arguments(output, format, dtype)
    require_free(output, force)
    _check_nothing_lost(output, format, locate(model, note))
    loaded = load_model(model, "cpu", note)
    if format == "gguf":
        from tfm.model.storage.gguf.export import export_gguf

        layout = export_gguf(loaded, output, dtype, note)
        use = shlex.join(["llama-completion", "-m", str(output), "-p", "Once upon a time"])
    else:
        from tfm.model.storage.hf.export import export_hf

        layout = export_hf(loaded, output, dtype)
        task = "fill-mask" if loaded.config.architecture == "encoder" else "text-generation"
        use = f"transformers.pipeline({task!r}, {str(output)!r})  # in Python"
    _report(output, f"the {layout} layout in {dtype}", use)


def _check_arguments(output: Path, format: Format, dtype: str) -> None:
    if dtype not in DTYPES[format]:
        raise UsageError(
            f"--format {format} cannot hold --dtype {dtype}. Use {', '.join(DTYPES[format])}."
        )
    if str(output) == "-":
        raise UsageError("An export cannot go to stdout. Give -o a path.")
    if format == "hf" and output.is_file():
        raise TfmError(f"{output} is a file, and --format hf writes a folder. Choose another name.")
    if format == "hf" and output.suffix.lower() == ".gguf":
        raise UsageError(f"--format hf writes a folder, not {output}. Use --format gguf.")
    if format == "gguf" and output.is_dir():
        raise TfmError(f"{output} is a folder. Give a file, such as {output / 'model.gguf'}.")
    if format == "gguf" and importlib.util.find_spec("gguf") is None:
        raise TfmError("--format gguf needs the gguf package. Install it with: pip install gguf")


def _check_nothing_lost(output: Path, format: Format, source: Path) -> None:
    """--force replaces an earlier export, never a model that could not be made again."""
    from tfm.model.storage import layout

    place, source = output.resolve(), source.resolve()
    beside = output.absolute().parent.resolve() == source
    if source.is_relative_to(place) or (beside and output.is_file() and place.suffix != ".gguf"):
        problem = "would overwrite the model that is being exported"
    elif format == "hf" and Path.cwd().is_relative_to(place):
        problem = "holds the current folder"
    elif (place / layout.LAST).exists() or _is_run(place):
        problem = "is a run"
    else:
        return
    raise TfmError(f"{output} {problem}. Choose another place for the export.")


def _is_run(place: Path) -> bool:
    from tfm.model.storage import layout

    try:
        return layout.is_run(place)
    except TfmError:  # a damaged export may be replaced
        return False


def _report(output: Path, detail: str, use: str) -> None:
    from tfm.cli.views.facts import commands, file_size, saved

    files = output.iterdir() if output.is_dir() else [output]
    size = file_size(sum(file.stat().st_size for file in files if file.is_file()))
    show(saved(str(output), f"{detail}, {size}"), "", commands("Next", [use]))
