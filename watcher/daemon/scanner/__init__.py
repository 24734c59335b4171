"""A thread for each watched path does all its file I/O, so a mount that hangs holds up no other."""
