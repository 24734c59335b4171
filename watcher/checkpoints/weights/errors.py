"""How the verifying of one file ends early."""

from watcher.model.verification import Flaw


class Unverifiable(Exception):
    """Nothing can be said of the file. The text says why."""


class Flawed(Exception):
    def __init__(self, flaw: Flaw, reason: str) -> None:
        super().__init__(reason)
        self.flaw = flaw
