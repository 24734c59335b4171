"""The job behind a run: its process, its output and its scheduler."""
