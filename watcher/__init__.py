"""Watches Hugging Face Trainer runs and tells you when one breaks."""

__version__ = "0.3.1"
