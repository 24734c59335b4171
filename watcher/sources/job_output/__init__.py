"""What a job printed, and what that says of its end."""
