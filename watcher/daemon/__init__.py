"""Wires the parts together; owns the loop, the clock, signals and reload."""
