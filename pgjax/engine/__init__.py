"""One iteration, and the host loops that start it, tune it and run it in chunks."""
