"""Judges and rolls back runs with no daemon: the same engine, with no clock or store."""
