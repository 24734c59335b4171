"""What goes wrong with inputs."""


class Unreadable(Exception):
    """A path given by the user cannot be judged. The message names the path and the cause."""


class BadFile(Exception):
    """A file's content cannot be used. The message is the cause alone."""


def reason_of(error: Exception) -> str:
    """Return the cause of an error, worded to follow a path and a colon."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return text[:1].lower() + text[1:]
