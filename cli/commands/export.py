"""`tfm export`: write a model for transformers, PEFT, llama.cpp or Ollama."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Annotated, Literal

import typer

from tfm.cli import options
from tfm.cli.console import note, show
from tfm.model.config import ModelConfig
from tfm.tokenizer.common import shell
from tfm.tokenizer.common.errors import TfmError, UsageError

EXAMPLES = options.examples(
    "tfm export book -o book-hf --format hf",
    "tfm export book -o book.gguf --format gguf",
    "tfm export book -o book-q8.gguf --format gguf --dtype q8_0",
    "tfm export tuned -o my-bot --format ollama",
    "tfm export tuned -o my-adapter --format peft",
)

Format = Literal["hf", "gguf", "ollama", "peft"]
DTYPES = {"hf": ("f32", "f16", "bf16"), "gguf": ("f16", "q8_0", "f32")}  # the default first
DTYPES |= {"ollama": DTYPES["gguf"], "peft": DTYPES["hf"]}
_PIPELINES = {
    "language": "fill-mask",
    "classifier": "text-classification",
    "tagger": "token-classification",
    "none": "feature-extraction",
}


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
            help="hf for transformers, gguf for llama.cpp, ollama for Ollama, "
            "peft for the adapter of a --lora run. "
            "Default: gguf if PATH ends in .gguf.",
            show_default=False,
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            "--dtype",
            metavar="TYPE",
            help="How numbers are stored. hf and peft: f32 (default), f16, bf16. "
            "gguf and ollama: f16 (default), q8_0, f32.",
        ),
    ] = None,
    force: options.Force = False,
) -> None:
    """Write a model that transformers, PEFT, llama.cpp or Ollama can run."""
    from tfm.model.storage.loading import load_model
    from tfm.model.storage.locate import folders_read
    from tfm.model.storage.overwrite import EXPORTS, check_file, check_folder
    from tfm.model.storage.summary import mention_unchanged

    format = format or ("gguf" if output.suffix.lower() == ".gguf" else "hf")
    dtype = (dtype or DTYPES[format][0]).lower()
    _check_arguments(output, format, dtype)
    if format == "gguf":
        check_file(output, force)
    else:
        check_folder(output, EXPORTS[format], force, folders_read(model))
    _check_code(Path(folders_read(model)[0]))
    loaded = load_model(model, "cpu", note)
    mention_unchanged(model, loaded.training, note)
    from tfm.model.inference.openings import learned_a_list

    if learned_a_list(loaded):  # it writes items, even if its base was a chat model
        loaded = dataclasses.replace(loaded, chat_template=None)
    if format == "gguf":
        from tfm.model.storage.gguf.export import export_gguf

        layout = export_gguf(loaded, output, dtype, note)
        use = shell.join(
            ["llama-completion", "-m", str(output), "-no-cnv", "-n", "100", "-p", "Once"]
        )
    elif format == "ollama":
        from tfm.model.inference.ollama import default_prompting
        from tfm.model.storage.gguf.ollama import MODELFILE, export_ollama, model_name

        layout = export_ollama(loaded, output, default_prompting(loaded), dtype, note)
        create = ["ollama", "create", model_name(output), "-f", output / MODELFILE]
        use = f"{shell.join(create)}\nollama run {model_name(output)}"
    elif format == "peft":
        from tfm.model.storage.hf.peft_export import export_peft

        layout = export_peft(loaded, output, dtype, note)
        use = _peft_hint(loaded.config, output)
        if (specials := loaded.tokenizer.specials).extra_eos and not loaded.config.labels:
            ends = [specials.eos, *specials.extra_eos]  # PEFT knows only the base model's
            use += f"\nmodel.generate(**inputs, eos_token_id={ends})  # to stop after the answer"
    else:
        from tfm.model.storage.hf.export import export_hf

        layout = export_hf(loaded, output, dtype)
        use = _transformers_hint(loaded.config, output, layout)
    _report(output, f"the {layout} layout in {dtype}", use)


def _check_arguments(output: Path, format: Format, dtype: str) -> None:
    if dtype not in DTYPES[format]:
        raise UsageError(
            f"--format {format} cannot hold --dtype {dtype}. Use {', '.join(DTYPES[format])}."
        )
    if str(output) == "-":
        raise UsageError("An export cannot go to stdout. Give -o a path.")
    if format != "gguf" and output.suffix.lower() == ".gguf":
        raise UsageError(f"--format {format} writes a folder, not {output}. Use --format gguf.")
    if format in ("gguf", "ollama") and importlib.util.find_spec("gguf") is None:
        raise TfmError(
            f"--format {format} needs the gguf package. Install it with: pip install gguf"
        )


def _check_code(folder: Path) -> None:
    """Opening a run that needs the user's code would advise --with, which no export can take."""
    from tfm.model.storage import code, layout

    if (other := code.read_code(folder)) is None:
        return
    code.require_exportable(folder)
    config = layout.read_config(folder)
    try:
        code.require_same_code(folder, config.model)
    except TfmError as error:
        raise TfmError(
            f"{folder} was trained with {other.describe()}, which an export cannot hold. To share "
            "this model, copy its run folder, which has that code."
        ) from error


def _transformers_hint(config: ModelConfig, output: Path, layout: str) -> str:
    from tfm.model.storage.hf.families import FAMILIES

    if config.architecture == "encoder-decoder":
        call = f"AutoModelForSeq2SeqLM.from_pretrained({str(output)!r})"
    else:
        writes = config.architecture == "decoder" and config.output_head == "language"
        task = "text-generation" if writes else _PIPELINES[config.output_head]
        call = f"pipeline({task!r}, {str(output)!r})"
    since = FAMILIES[layout].since
    return f"transformers.{call}  # in Python" + (f", with transformers>={since}" if since else "")


def _peft_hint(config: ModelConfig, output: Path) -> str:
    if config.labels:
        kind, more = "ForSequenceClassification", f", num_labels={len(config.labels)}"
    elif config.architecture == "encoder":
        return f"peft.PeftModel.from_pretrained(base_model, {str(output)!r})  # in Python"
    else:
        kind, more = "ForCausalLM" if config.architecture == "decoder" else "ForSeq2SeqLM", ""
    return f"peft.AutoPeftModel{kind}.from_pretrained({str(output)!r}{more})  # in Python"


def _report(output: Path, detail: str, use: str) -> None:
    from tfm.cli.views.facts import commands, file_size, saved

    files = output.iterdir() if output.is_dir() else [output]
    size = file_size(sum(file.stat().st_size for file in files if file.is_file()))
    show(saved(str(output), f"{detail}, {size}"), "", commands("Next", use.split("\n")))
