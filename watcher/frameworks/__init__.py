"""What is particular to each training framework."""
