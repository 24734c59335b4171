"""Puts runs and incidents into words and pictures."""
