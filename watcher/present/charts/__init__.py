"""Draws charts as SVG and PNG."""
