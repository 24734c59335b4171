"""Trainer's state files, its checkpoints and its endings."""
