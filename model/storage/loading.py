"""Open any MODEL: a run folder, a Hugging Face folder or a hub name."""

from pathlib import Path
from typing import TYPE_CHECKING

from tfm.model.device import check_device_name, choose_device
from tfm.model.storage.locate import is_run, locate, split_checkpoint
from tfm.tokenizer.common.notices import Notify

if TYPE_CHECKING:
    from tfm.model.storage.run import Model


def load_model(name: str | Path, device: str = "auto", notify: Notify | None = None) -> "Model":
    """The model in float32 and in eval mode. `RUN@last` and `RUN@STEP` pick a run's weights."""
    check_device_name(device)
    folder = locate(name, notify)
    base, checkpoint = split_checkpoint(name)
    run = is_run(folder)

    # Only now is torch imported, so that a mistyped name is refused at once.
    from tfm.model.storage.hf.load import load_hf
    from tfm.model.storage.run import load_run

    target = choose_device(device)
    model = load_run(folder, checkpoint) if run else load_hf(folder, base)
    model.name = str(name)
    model.network.to(target)
    return model
