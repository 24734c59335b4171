"""The SQLite state: runs, incidents, the outbox and silences."""
