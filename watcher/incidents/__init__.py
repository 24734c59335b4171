"""Incident lifecycle, routing and wording: pure."""
