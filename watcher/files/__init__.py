"""Reads bytes, JSON and numbers from files, and names the files that make up a run."""
