"""Verifies saved weights, without torch and without unpickling."""
