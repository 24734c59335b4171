"""Reads run folders and the host, and translates every dialect into the model."""
