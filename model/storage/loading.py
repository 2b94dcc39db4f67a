"""Open any MODEL: a run folder, a Hugging Face folder, a PEFT adapter or a hub name."""

from pathlib import Path
from typing import TYPE_CHECKING

from tfm.model.device import check_device_name, choose_device
from tfm.model.storage import layout
from tfm.model.storage.locate import (
    existing_folder,
    is_run,
    locate,
    open_pretrained,
    split_checkpoint,
)
from tfm.model.storage.private import HIDDEN
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify

if TYPE_CHECKING:
    from tfm.model.storage.run import Model
    from tfm.model.storage.weights import Build


def load_model(
    name: str | Path,
    device: str = "auto",
    notify: Notify | None = None,
    build: "Build | None" = None,
    bytes_each: float = 4,
) -> "Model":
    """The model in eval mode. `RUN@last` and `RUN@STEP` pick a run's weights.

    The network is in float32, unless `build` makes another from the weights as they are read.
    `bytes_each` is then the least memory that a weight takes in it.
    """
    check_device_name(device)
    folder = locate(name, notify, bytes_each=bytes_each)
    base, checkpoint = split_checkpoint(name)
    pretrained = None if is_run(folder) else open_pretrained(folder, notify, bytes_each=bytes_each)

    # Only now is torch imported, so that a mistyped name is refused at once.
    from tfm.model.storage.hf.load import load_hf
    from tfm.model.storage.run import load_run

    target = choose_device(device)
    if pretrained:
        model = load_hf(pretrained, base, build)
    else:
        model = load_run(folder, checkpoint, build, lambda: load_base(folder, notify))
    model.name = str(name)
    model.network.to(target)
    return model


def describe_base(model: "Model") -> layout.Base:
    """What a LoRA run records of the model that it adapts. Call it before training changes that."""
    from tfm.model.storage.lora import weights_checksum

    name, checkpoint = split_checkpoint(model.name)
    if folder := existing_folder(name):
        name = str(folder.resolve()) + ("" if checkpoint == "best" else f"@{checkpoint}")
    return layout.Base(name, weights_checksum(model.network.state_dict()))


def load_base(folder: Path, notify: Notify | None = None) -> "Model":
    """The model that holds the frozen weights of the LoRA run in `folder`, on the CPU."""
    from tfm.model.storage.lora import weights_checksum

    base = layout.read_config(folder).base
    needs = f"These weights of {folder} are a LoRA adapter, which needs its base model."
    if base is None or base.name == HIDDEN:
        raise TfmError(f"{needs} Restore {layout.PRIVATE}, which says where that is.")
    name = base.name
    if Path(name).is_absolute() and not Path(split_checkpoint(name)[0]).exists():
        beside = folder.resolve().parent / Path(name).name  # the two may have moved together
        if not Path(split_checkpoint(beside)[0]).exists():
            also = "" if Path(name) == beside else f", or beside the run as {beside}"
            raise TfmError(f"{needs} Put that back at {name}{also}.")
        name = str(beside)
    if Path(split_checkpoint(name)[0]).resolve() == folder.resolve():
        raise TfmError(f"{needs} The run itself now has that name, {name}. Restore the base there.")
    model = load_model(name, "cpu", notify)
    if weights_checksum(model.network.state_dict()) != base.checksum:
        raise TfmError(f"{needs} {name} has changed since training began. Restore it from a copy.")
    return model


def merge_adapter(folder: Path, notify: Notify | None = None) -> None:
    """Give a finished LoRA run a whole model, so that it opens without its base."""
    from tfm.model.storage.run import save_weights

    if not (folder / layout.BEST).exists():
        save_weights(folder, load_model(folder, "cpu", notify).network.state_dict())
