"""Asks the host and the scheduler about runs: processes, memory, disks and jobs."""
