"""Puts kernels into a network, in place of the methods that they equal."""

import contextlib
import contextvars
from collections.abc import Iterator

from tfm.model.kernels.checking import shallow_copy
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.notices import Notify, ignore

_enabled = contextvars.ContextVar("kernels", default=True)


@contextlib.contextmanager
def no_kernels() -> Iterator[None]:
    """Run the readable code alone, as `--no-kernels` does."""
    before = _enabled.set(False)
    try:
        yield
    finally:
        _enabled.reset(before)


def with_kernels(network: Transformer, notify: Notify = ignore, new_tokens: int = 0) -> Transformer:
    return shallow_copy(network).eval()
