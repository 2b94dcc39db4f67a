"""A Hugging Face model on disk, with any adapter: its settings and its tensors' names. No torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tfm.model.storage.hf import folder as files
from tfm.model.storage.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, Update
from tfm.model.storage.hf.config import HfConfig, from_hf
from tfm.model.storage.hf.folder import StoredTensor
from tfm.model.storage.hf.names import HEAD_TABLE, TABLE, Slot, match_slots, their_name, usual_name
from tfm.model.storage.hf.tokenizer import has_tokenizer, read_chat_template, read_tokenizer
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.tokenizer import Tokenizer

_ADAPTED_HEADS = {"SEQ_CLS": "classifier", "TOKEN_CLS": "tagger"}  # PEFT's task_type → our head


@dataclass(frozen=True)
class Checkpoint:
    """Stored tensors that fit a config, each under its usual name."""

    config: HfConfig
    slots: dict[str, Slot]
    tensors: dict[str, StoredTensor]
    updates: dict[str, Update]  # an adapter's


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    adapter: Adapter | None = None

    def config(self, name: str | None = None) -> HfConfig:
        """What config.json says. The weights can overrule it: see `checkpoint`."""
        path = files.member(self.folder, files.CONFIG)
        return from_hf(files.read_settings(path), name or path)

    def tokenizer(self, vocab_size: int | None = None) -> Tokenizer:
        """An adapter's own tokenizer wins. The ids that end generation are the base model's too."""
        if not (self.adapter and has_tokenizer(self.adapter.folder)):
            return read_tokenizer(self.folder, vocab_size)
        return read_tokenizer(self.adapter.folder, vocab_size, self.folder)

    def chat_template(self) -> str | None:
        own = self.adapter and read_chat_template(self.adapter.folder)
        return own or read_chat_template(self.folder)

    def has_weights(self) -> bool:
        """A hub model may have been fetched without them."""
        listed = files.weights_source(self.folder).exists()
        adapted = not self.adapter or (self.adapter.folder / ADAPTER_WEIGHTS).exists()
        return listed and adapted and all(p.exists() for p in files.weight_files(self.folder))

    def checkpoint(self) -> Checkpoint:
        """Read the headers of the weights, and refuse them unless they fit the config."""
        config, source = self.config(), files.weights_source(self.folder)
        tensors = _by_usual_name(files.list_tensors(self.folder), config, source)
        if config.family.tied_unless_stored:
            apart = {their_name(config, TABLE), their_name(config, HEAD_TABLE)} <= tensors.keys()
            config = _with(config, tie_embeddings=not apart)
        updates: dict[str, Update] = {}
        if self.adapter:
            source = self.adapter.folder / ADAPTER_WEIGHTS
            config, tensors, updates = self._adapted(self.adapter, config, tensors)
        slots = match_slots(config, {name: t.shape for name, t in tensors.items()}, source)
        for name in updates.keys() - tensors.keys():
            raise TfmError(
                f"{source} adapts {name}, which the base model does not have. "
                f"Check base_model_name_or_path in {ADAPTER_CONFIG}."
            )
        return Checkpoint(config, slots, tensors, updates)

    def _adapted(
        self, adapter: Adapter, config: HfConfig, tensors: dict[str, StoredTensor]
    ) -> tuple[HfConfig, dict[str, StoredTensor], dict[str, Update]]:
        """An adapter may bring a new head or more tokens, or change one use of a tied table."""
        (replaced, changed), names = adapter.read(), adapter.labels()
        whole = {usual_name(name, config): tensor for name, tensor in replaced.items()}
        updates = {usual_name(name, config): update for name, update in changed.items()}
        if head := _ADAPTED_HEADS.get(str(adapter.options.get("task_type"))):
            config = self._with_head(config, head, whole, names)
        table = their_name(config, TABLE)
        if config.model.architecture == "encoder-decoder":
            _check_one_table(adapter, updates.keys() & {table, *config.family.copies})
        if table in whole:
            config = _with(config, vocab_size=whole[table].shape[0])
        if config.model.output_head == "language" and config.model.tie_embeddings:
            output = their_name(config, HEAD_TABLE)
            if {table, output} & (whole.keys() | updates.keys()):
                shared = tensors.get(table) or tensors.get(output)
                tensors = tensors | ({table: shared, output: shared} if shared else {})
                config = _with(config, tie_embeddings=False)
        if table in whole or table in updates:
            tensors = {n: t for n, t in tensors.items() if config.family.copies.get(n) != TABLE}
        return config, tensors | whole, updates

    def _with_head(
        self, config: HfConfig, head: str, whole: dict[str, StoredTensor], names: list[str]
    ) -> HfConfig:
        variants = (v for v in config.family.variants if v.settings.get("output_head") == head)
        if (variant := next(variants, None)) is None:
            raise TfmError(
                f"The adapter makes {config.family.title} a {head}, and tfm does not run that head "
                "on this family. Use an adapter for text generation."
            )
        labels = whole.get(f"{variant.modules['classifier.labels']}.weight")
        stored = files.read_settings(self.folder / files.CONFIG)
        stored["architectures"] = list(variant.classes)
        if names:
            stored["id2label"] = {str(id): name for id, name in enumerate(names)}
        elif labels and labels.shape[0] != len(config.model.labels):
            stored |= {"id2label": None, "num_labels": labels.shape[0]}  # PEFT keeps no names
        return from_hf(stored, self.folder / files.CONFIG)


def _check_one_table(adapter: Adapter, updated: set[str]) -> None:
    """T5's token table has three names. PEFT adapts each apart, and tfm has only the one table."""
    saved = adapter.options.get("modules_to_save") or []
    names = [*updated, *(n for n in saved if str(n).endswith(("shared", "embed_tokens")))]
    if names:
        raise TfmError(
            f"{adapter.folder} adapts {min(names)}, which is one of three uses of T5's token "
            "table. tfm cannot change one use alone. Run this adapter with PEFT, or train it "
            "without shared and embed_tokens."
        )


def _with(config: HfConfig, **settings: Any) -> HfConfig:
    return replace(config, model=replace(config.model, **settings))


def _by_usual_name(
    stored: dict[str, StoredTensor], config: HfConfig, source: Path
) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for key, tensor in stored.items():
        if (first := tensors.setdefault(usual_name(key, config), tensor)) is not tensor:
            raise TfmError(f"{source} has both {first.key} and {key}. Save the model again.")
    return tensors
