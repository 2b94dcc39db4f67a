"""Another name for `kernels.switch.no_kernels`."""

from tfm.model.kernels.switch import no_kernels as plain_path

__all__ = ["plain_path"]
