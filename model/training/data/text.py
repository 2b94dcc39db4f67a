"""Moved to tfm.model.data.text."""

from tfm.model.data.text import Windows as Text

__all__ = ["Text"]
