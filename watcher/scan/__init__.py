"""Finds runs, and notices when their files change."""
