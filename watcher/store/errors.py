"""How the use of a state folder fails."""


class StateError(Exception):
    """The state folder cannot be used. The text names the cause and the fix."""


class FolderError(StateError):
    """It cannot be made or locked, as opposed to being another daemon's."""
