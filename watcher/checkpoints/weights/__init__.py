"""Checks saved weights without loading them."""
