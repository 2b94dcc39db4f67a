"""Open any MODEL: a run folder, a Hugging Face folder, a PEFT adapter or a hub name."""

from pathlib import Path
from typing import TYPE_CHECKING

from tfm.model.device import check_device_name, choose_device
from tfm.model.storage.locate import is_run, locate, open_pretrained, split_checkpoint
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
    model = load_hf(pretrained, base, build) if pretrained else load_run(folder, checkpoint, build)
    model.name = str(name)
    model.network.to(target)
    return model
