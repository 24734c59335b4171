"""Verifies, chooses, keeps and rolls back checkpoints."""
