"""NumPyro models, which are written for a whole series, as programs of steps."""
