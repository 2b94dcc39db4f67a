"""A copy of the curves for TensorBoard: `tensorboard --logdir RUN/tensorboard`."""

from collections.abc import Iterator
from pathlib import Path

from tfm.model.storage import layout
from tfm.model.training.events import Event, Stepped, Validated
from tfm.model.training.folder import TENSORBOARD


def logged(events: Iterator[Event], folder: Path, step: int) -> Iterator[Event]:
    """Pass the events on. What a killed sitting logged after `step` is hidden."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(layout.member(folder, TENSORBOARD), purge_step=step + 1) as writer:
        for event in events:
            if isinstance(event, Stepped | Validated):
                split = "train" if isinstance(event, Stepped) else "valid"
                writer.add_scalar(f"loss/{split}", event.loss, event.step)
                writer.add_scalar(f"bits_per_byte/{split}", event.bits_per_byte, event.step)
            if isinstance(event, Stepped):
                writer.add_scalar("tokens_per_second", event.tokens_per_second, event.step)
            yield event
