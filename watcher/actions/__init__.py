"""What watcher does to a run when asked to: keep a checkpoint, stop it, run a command."""
