"""Another name for `kernels.packing.pack`."""

from tfm.model.kernels.packing import pack

__all__ = ["pack"]
