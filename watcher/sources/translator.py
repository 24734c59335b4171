"""Turns logged entries into rows, by the tables in `dialects`."""

from watcher.sources.dialects import Translator

__all__ = ["Translator"]
