"""Gets messages from the outbox to their destinations."""
