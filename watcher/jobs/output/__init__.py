"""Reads why a job ended from what it printed."""
