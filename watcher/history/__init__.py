"""Reads a run's files into one history of rows, and feeds that to the rules."""
