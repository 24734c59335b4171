"""The vocabulary that every layer shares: data, and no I/O."""
