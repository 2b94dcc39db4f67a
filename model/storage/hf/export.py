"""Write a folder that transformers' AutoModel and AutoTokenizer classes load as it is."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tfm.model.storage.hf import folder as hf_folder
from tfm.model.storage.hf.config import VERSION, VERSION_KEY
from tfm.model.storage.hf.fitting import Fitted, fit
from tfm.model.storage.hf.names import TABLE, slots
from tfm.model.storage.hf.tensors import pack
from tfm.model.storage.hf.tokenizer import TOKENIZER, TOKENIZER_CONFIG
from tfm.model.storage.overwrite import HF_EXPORT, check_folder
from tfm.model.storage.run import Model
from tfm.model.storage.weights import narrow, write_tensors
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.files import atomic_path

KINDS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def export_hf(model: Model, path: Path | str, kind: str = "f32") -> str:
    """Write the folder `path`, whole or not at all. Returns the name of the layout used."""
    if kind not in KINDS:
        raise UsageError(f"A Hugging Face folder cannot hold {kind}. Use {', '.join(KINDS)}.")
    check_folder(Path(path), HF_EXPORT, force=True)
    if Path.cwd().is_relative_to(Path(path).resolve()):  # the folder is swapped for a new one
        raise TfmError(f"{path} holds the current folder. Choose another place for the export.")
    fitted = fit(model, "A Hugging Face folder")
    ids = _token_ids(model)
    dtype = str(KINDS[kind]).removeprefix("torch.")
    stored = fitted.stored | ids | {"torch_dtype": dtype, VERSION_KEY: VERSION}
    files = {hf_folder.CONFIG: stored, TOKENIZER_CONFIG: _tokenizer_config(model)}
    if model.config.architecture != "encoder":
        files[hf_folder.GENERATION_CONFIG] = ids
    elif model.tokenizer.specials.mask is not None:
        stored["mask_token_id"] = model.tokenizer.specials.mask
    with atomic_path(path) as folder:
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        model.tokenizer.save(folder / TOKENIZER)
        write_tensors(folder / hf_folder.WEIGHTS, _tensors(fitted, KINDS[kind]), {"format": "pt"})
        _keep_other_files(Path(path), folder)
    return fitted.config.family.name


def _tensors(fitted: Fitted, dtype: torch.dtype) -> dict[str, Tensor]:
    config = fitted.config
    # A class without a head stores its tensors without the prefix.
    prefix = config.family.prefix if config.model.output_head == "none" else ""
    # Unless config.json ties them, transformers wants the head's tensors under both their names.
    untied = fitted.stored.get("tie_word_embeddings") is False
    return {
        name.removeprefix(prefix): narrow(pack(fitted.weights, slot), dtype, name)
        for name, slot in slots(config).items()
        if not slot.copy or (untied and config.family.copies.get(name) != TABLE)
    }


def _token_ids(model: Model) -> dict[str, Any]:
    """All are written, even None, or transformers would fall back on the family's own."""
    specials = model.tokenizer.specials
    ends = [id for id in (specials.eos, *specials.extra_eos) if id is not None]
    translates = model.config.architecture == "encoder-decoder"
    return {
        "decoder_start_token_id" if translates else "bos_token_id": specials.bos,
        "eos_token_id": ends if len(ends) > 1 else specials.eos,
        "pad_token_id": specials.pad,
    }


def _tokenizer_config(model: Model) -> dict[str, Any]:
    segments = ["token_type_ids"] if model.config.segments > 1 else []
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # which takes tokenizer.json as it is
        "model_max_length": model.config.context,
        "model_input_names": ["input_ids", *segments, "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    for role in ("bos", "eos", "pad", "mask"):
        # Naming a token here makes it special, which would change how an ordinary one is split.
        if (id := getattr(model.tokenizer.specials, role)) in model.tokenizer.special_ids:
            config[f"{role}_token"] = model.tokenizer.backend.id_to_token(id)
    return config | ({"chat_template": model.chat_template} if model.chat_template else {})


def _keep_other_files(old: Path, new: Path) -> None:
    """Replacing an export must not cost the README or the .git that someone put beside it."""
    if not old.is_dir():
        return
    replaced = shutil.ignore_patterns(*HF_EXPORT.files)
    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=lambda folder, names: replaced(folder, names) if Path(folder) == old else (),
        copy_function=_link_or_copy,
        dirs_exist_ok=True,
    )


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
