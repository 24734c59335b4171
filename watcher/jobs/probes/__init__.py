"""Asks this host and Slurm about processes, memory and disks."""
