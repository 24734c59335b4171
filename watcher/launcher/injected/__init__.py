"""Runs inside the job, from a copy beside the callback: Python 3.9, and no watcher installed."""
