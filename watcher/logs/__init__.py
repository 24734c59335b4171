"""The formats of log that watcher reads."""
