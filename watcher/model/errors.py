"""How an action fails."""


class ActionError(Exception):
    """The text is the reason, in words that fit into an alert."""


class CheckpointGoneError(ActionError):
    """Rotation or a resume got there first. Nothing is wrong with the set-up."""


class NoRoomError(ActionError):
    """A kept copy was given up, so that the next save fits on the disk."""
