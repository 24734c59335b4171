"""Logs that grow between checkpoints: one tailer, and one parser for each format."""
