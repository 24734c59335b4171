"""One layout of a chart, drawn as PNG for messages and as SVG for pages."""
