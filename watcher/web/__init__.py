"""The read-only status page, its metrics, and the HTML report."""
