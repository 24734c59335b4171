class StateError(Exception):
    """The state folder cannot be used. The text names the cause and the fix."""
