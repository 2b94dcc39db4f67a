"""Another name for `kernels.packing.quantize`."""

from tfm.model.kernels.packing import quantize

__all__ = ["quantize"]
