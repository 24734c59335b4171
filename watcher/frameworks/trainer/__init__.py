"""Hugging Face Trainer's state files, checkpoints and endings."""
