"""Write a folder that transformers' AutoModel and AutoTokenizer classes load as it is."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tfm.model.storage.hf import folder as hf_folder
from tfm.model.storage.hf.config import VERSION, VERSION_KEY, HfConfig, to_hf
from tfm.model.storage.hf.fitting import Fitted, fit
from tfm.model.storage.hf.names import slots
from tfm.model.storage.overwrite import HF_EXPORT, check_folder
from tfm.model.storage.run import Model
from tfm.model.storage.weights import narrow, write_tensors
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.files import atomic_path
from tfm.tokenizer.tokenizer import SpecialTokens

KINDS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def export_hf(model: Model, path: Path | str, kind: str = "f32") -> str:
    """Write the folder `path`, whole or not at all. Returns the name of the layout used."""
    if kind not in KINDS:
        raise UsageError(f"A Hugging Face folder cannot hold {kind}. Use {', '.join(KINDS)}.")
    check_folder(Path(path), HF_EXPORT, force=True)
    if Path.cwd().is_relative_to(Path(path).resolve()):  # the folder is swapped for a new one
        raise TfmError(f"{path} holds the current folder. Choose another place for the export.")
    fitted = fit(model, "A Hugging Face folder")
    ids = _token_ids(model.tokenizer.specials)
    dtype = str(KINDS[kind]).removeprefix("torch.")
    config = to_hf(fitted.family, fitted.config) | ids | {"torch_dtype": dtype}
    files = {
        hf_folder.CONFIG: config | {VERSION_KEY: VERSION},
        hf_folder.TOKENIZER_CONFIG: _tokenizer_config(model),
    }
    if fitted.config.architecture == "decoder":
        files[hf_folder.GENERATION_CONFIG] = ids
    elif model.tokenizer.specials.mask is not None:
        files[hf_folder.CONFIG]["mask_token_id"] = model.tokenizer.specials.mask
    with atomic_path(path) as folder:
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        model.tokenizer.save(folder / hf_folder.TOKENIZER)
        write_tensors(folder / hf_folder.WEIGHTS, _tensors(fitted, KINDS[kind]), {"format": "pt"})
        _keep_other_files(Path(path), folder)
    return fitted.family.name


def _tensors(fitted: Fitted, dtype: torch.dtype) -> dict[str, Tensor]:
    tensors = {}
    for name, slot in slots(HfConfig(fitted.family, fitted.config)).items():
        # An untied BERT needs its bias in both places.
        if not (slot.copy and fitted.config.tie_embeddings):
            parts = [fitted.weights[ours] for ours in slot.weights]
            tensor = torch.cat(parts) if len(parts) > 1 or slot.copy else parts[0]
            tensors[name] = narrow(tensor.T if slot.transposed else tensor, dtype, name)
    return tensors


def _token_ids(specials: SpecialTokens) -> dict[str, Any]:
    """All are written, even None, or transformers would fall back on the family's own."""
    ends = [id for id in (specials.eos, *specials.extra_eos) if id is not None]
    return {
        "bos_token_id": specials.bos,
        "eos_token_id": ends if len(ends) > 1 else specials.eos,
        "pad_token_id": specials.pad,
    }


def _tokenizer_config(model: Model) -> dict[str, Any]:
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # which takes tokenizer.json as it is
        "model_max_length": model.config.context,
        "model_input_names": ["input_ids", "attention_mask"],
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
