"""`watcher run`: runs a training command, watches it, and restarts it."""
