"""A run that spends its budget and learns nothing."""
