"""Write one GGUF file that llama.cpp runs: the settings, the tokenizer and the weights."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.positions import rotary_frequencies
from tfm.model.storage.gguf.vocabulary import add_vocabulary, splits_as_qwen
from tfm.model.storage.hf.families import ARCEE, FAMILIES, GPT2, LLAMA, QWEN2, QWEN3
from tfm.model.storage.hf.families.family import Family
from tfm.model.storage.hf.fitting import Fitted, fit
from tfm.model.storage.overwrite import check_file
from tfm.model.storage.run import Model
from tfm.model.storage.weights import narrow
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.files import atomic_path
from tfm.tokenizer.common.notices import Notify, ignore

VERSION_KEY = "tfm.format_version"
VERSION = 1

Type = gguf.GGMLQuantizationType
KINDS = {
    "f16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "f32": (Type.F32, gguf.LlamaFileType.ALL_F32),
}

# Our module → llama.cpp's, which is the same for all its families.
_MODULES = {
    "embedding.tokens": "token_embd",
    "embedding.positions": "position_embd",
    "decoder.norm": "output_norm",
    "head.tokens": "output",
    "attention_norm": "attn_norm",
    "attention.query": "attn_q",
    "attention.key": "attn_k",
    "attention.value": "attn_v",
    "attention.output": "attn_output",
    "attention.query_norm": "attn_q_norm",
    "attention.key_norm": "attn_k_norm",
    "feed_forward_norm": "ffn_norm",
    "feed_forward.gate": "ffn_gate",
    "feed_forward.up": "ffn_up",
    "feed_forward.down": "ffn_down",
}


def export_gguf(
    model: Model,
    path: Path | str,
    kind: str = "f16",
    notify: Notify = ignore,
    *,
    for_ollama: bool = False,
) -> str:
    """Write the file `path`, whole or not at all. Returns the name of the layout used."""
    if kind not in KINDS:
        raise UsageError(f"GGUF cannot hold {kind}. Use {', '.join(KINDS)}.")
    if (architecture := model.config.architecture) != "decoder":
        named = f" ({FAMILIES[model.family].title})" if model.family in FAMILIES else ""
        raise TfmError(
            f"tfm writes GGUF only for decoders, and {model.name} has architecture = "
            f"{architecture}{named}. Use --format hf, which transformers runs."
        )
    if model.config.output_head != "language":
        raise TfmError(
            f"tfm writes no GGUF for a classifier such as {model.name}. Use --format hf."
        )
    check_file(Path(path), force=True)
    fitted = fit(model, "GGUF", (GPT2, LLAMA, QWEN2, QWEN3, ARCEE), _demands)
    family, config = fitted.config.family, fitted.config.model
    if for_ollama and family in (QWEN2, QWEN3) and not splits_as_qwen(model.tokenizer):
        setting = "qk_norm" if family is QWEN3 else "qkv_bias"
        raise TfmError(
            f"With {setting}, {model.name} has {family.title}'s layout, for which Ollama splits "
            "text as Qwen does. This tokenizer does not, so Ollama would write other text. Use "
            f"--format gguf and llama.cpp, or train without {setting}."
        )
    wanted, file_type = KINDS[kind]
    writer = gguf.GGUFWriter(None, family.name)
    writer.add_name(Path(model.name).name.encode(errors="replace").decode() or "model")
    writer.add_uint32(VERSION_KEY, VERSION)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_settings(writer, config)
    add_vocabulary(writer, model.tokenizer, config.vocab_size)
    if model.chat_template:
        writer.add_chat_template(model.chat_template)
    tensors = _tensors(fitted)
    types = {name: _stored_type(name, tensor, wanted) for name, tensor in tensors.items()}
    if kind == "q8_0" and (kept := list(types.values()).count(Type.F16)):
        notify(f"{kept} matrices stay in f16: q8_0 needs rows of a multiple of 32 numbers.")
    with atomic_path(path) as temporary:
        _write(writer, temporary, tensors, types)
    return family.name


def _demands(family: Family, config: ModelConfig) -> dict[str, Any]:
    """What config.json can vary and llama.cpp has built into each family."""
    if family is GPT2:
        return {"activation": "gelu-tanh"}
    demands: dict[str, Any] = {"activation": "relu2" if family is ARCEE else "silu"}
    if family is QWEN2:
        demands["head_width"] = config.width // config.heads
    else:
        demands |= {"qkv_bias": False, "bias": False}
    return demands | ({} if family in (LLAMA, ARCEE) else {"rotary_scaling": None})


def _add_settings(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.ff_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    if config.norm == "rms":
        writer.add_layer_norm_rms_eps(config.norm_eps)
    else:
        writer.add_layer_norm_eps(config.norm_eps)
    if config.positions == "rotary":
        writer.add_rope_dimension_count(config.head_width)
        writer.add_rope_freq_base(config.rotary_base)


def _tensors(fitted: Fitted) -> dict[str, Tensor]:
    family, config = fitted.config.family, fitted.config.model
    tensors = {_their_name(name): weight for name, weight in fitted.weights.items()}
    for block in (f"blk.{layer}" for layer in range(config.layers)):
        if family is GPT2:
            for kind in ("weight", "bias"):
                parts = [tensors.pop(f"{block}.attn_{part}.{kind}") for part in "qkv"]
                tensors[f"{block}.attn_qkv.{kind}"] = torch.cat(parts)
        elif family in (LLAMA, ARCEE):
            for name in (f"{block}.attn_q.weight", f"{block}.attn_k.weight"):
                tensors[name] = _pair_neighbours(tensors[name], config.head_width)
    if config.rotary_scaling is not None:  # llama.cpp divides each frequency by these
        plain = rotary_frequencies(dataclasses.replace(config, rotary_scaling=None))
        tensors["rope_freqs.weight"] = plain / rotary_frequencies(config)
    return tensors


def _their_name(ours: str) -> str:
    module, _, kind = ours.rpartition(".")
    if block := re.fullmatch(r"decoder\.blocks\.(\d+)\.(.*)", module):
        return f"blk.{block[1]}.{_MODULES[block[2]]}.{kind}"
    return f"{_MODULES[module]}.{kind}"


def _pair_neighbours(weight: Tensor, head_width: int) -> Tensor:
    """We rotate dimension i with i + head_width / 2; llama.cpp's Llama rotates 2i with 2i + 1."""
    # (heads × head_width, width) → (heads, 2, head_width / 2, width), and the middle two swapped
    return weight.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)


def _stored_type(name: str, tensor: Tensor, wanted: Type) -> Type:
    if tensor.ndim == 1 or name.startswith("position_embd"):  # llama.cpp adds these in float32
        return Type.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Type.F16 if tensor.size(-1) % block else wanted


def _write(
    writer: gguf.GGUFWriter, path: Path, tensors: dict[str, Tensor], types: dict[str, Type]
) -> None:
    for name, tensor in tensors.items():
        block, block_bytes = gguf.GGML_QUANT_SIZES[types[name]]
        size = math.prod(tensor.shape) // block * block_bytes
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, types[name])
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout is not None
        file = writer.fout[0]
        # One tensor at a time, and not with numpy's `tofile`, which hides why a write failed.
        for name, tensor in tensors.items():
            writer.write_padding(file, file.tell())
            file.write(_encode(name, tensor, types[name]).data)
        writer.write_padding(file, file.tell())
    finally:
        writer.close()


def _encode(name: str, tensor: Tensor, stored: Type) -> np.ndarray:
    if stored == Type.Q8_0:
        return gguf.quantize(tensor.contiguous().numpy(), stored)
    dtype = torch.float16 if stored == Type.F16 else torch.float32
    return narrow(tensor, dtype, name).contiguous().numpy()
