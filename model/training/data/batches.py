"""Moved to tfm.model.data.batches."""

from tfm.model.data.batches import IGNORED, Batch

__all__ = ["IGNORED", "Batch"]
