"""Turns YAML and secrets into frozen settings."""
