"""The rules: pure, one to a file."""
