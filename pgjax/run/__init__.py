"""What users call to fit a model: the loops on the host, and the result."""
