"""The vocabulary that every layer shares. Only `kept` touches files."""
