"""Write a folder that transformers' AutoModel and AutoTokenizer classes load as it is."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tfm.model.storage.exporting import export_folder
from tfm.model.storage.hf import folder as hf_folder
from tfm.model.storage.hf.config import VERSION, VERSION_KEY
from tfm.model.storage.hf.fitting import Fitted, fit
from tfm.model.storage.hf.names import TABLE, slots
from tfm.model.storage.hf.tensors import pack
from tfm.model.storage.hf.tokenizer import TOKENIZER, TOKENIZER_CONFIG
from tfm.model.storage.overwrite import HF_EXPORT
from tfm.model.storage.run import Model
from tfm.model.storage.weights import narrow, write_tensors
from tfm.tokenizer.common.errors import UsageError

KINDS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def export_hf(model: Model, path: Path | str, kind: str = "f32") -> str:
    """Write the folder `path`, whole or not at all. Returns the name of the layout used."""
    with export_folder(Path(path), HF_EXPORT) as folder:
        return write_model(model, folder, number_type(kind))


def number_type(kind: str) -> torch.dtype:
    if kind not in KINDS:
        raise UsageError(f"A Hugging Face folder cannot hold {kind}. Use {', '.join(KINDS)}.")
    return KINDS[kind]


def write_model(model: Model, folder: Path, dtype: torch.dtype) -> str:
    fitted = fit(model, "A Hugging Face folder")
    stored = fitted.stored | _token_ids(model)
    stored |= {"torch_dtype": str(dtype).removeprefix("torch."), VERSION_KEY: VERSION}
    if model.config.architecture == "encoder" and model.tokenizer.specials.mask is not None:
        stored["mask_token_id"] = model.tokenizer.specials.mask
    write_json(folder / hf_folder.CONFIG, stored)
    write_tokenizer(model, folder)
    write_tensors(folder / hf_folder.WEIGHTS, _tensors(fitted, dtype), {"format": "pt"})
    return fitted.config.family.name


def write_tokenizer(model: Model, folder: Path) -> None:
    """With the ids that end generation, if the model generates."""
    if model.config.architecture != "encoder" and model.config.output_head == "language":
        write_json(folder / hf_folder.GENERATION_CONFIG, _token_ids(model))
    model.tokenizer.save(folder / TOKENIZER)
    write_json(folder / TOKENIZER_CONFIG, _tokenizer_config(model))


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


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
        "pad_token_id": _pad(model),
    }


def _tokenizer_config(model: Model) -> dict[str, Any]:
    segments = ["token_type_ids"] if model.config.segments > 1 else []
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # which takes tokenizer.json as it is
        "model_max_length": model.config.context,
        "model_input_names": ["input_ids", *segments, "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    ids: dict[str, Any] = vars(model.tokenizer.specials) | {"pad": _pad(model)}
    for role in ("bos", "eos", "pad", "mask"):
        # Naming a token here makes it special, which would change how an ordinary one is split.
        if ids[role] in model.tokenizer.special_ids:
            config[f"{role}_token"] = model.tokenizer.backend.id_to_token(ids[role])
    if model.chat_template and model.config.output_head == "language":
        config["chat_template"] = model.chat_template
    return config


def _pad(model: Model) -> int | None:
    """A classifier on a decoder finds its last real token by this id, so no text may end in it."""
    specials = model.tokenizer.specials
    if model.config.pooling != "last":
        return specials.pad
    last = model.tokenizer.frame([-1])[-1]
    candidates = (specials.pad, specials.eos, specials.bos)
    return next((id for id in candidates if id not in (None, last)), None)
