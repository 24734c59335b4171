"""Finds runs, lists their files and follows file events. Nothing here parses a file."""
