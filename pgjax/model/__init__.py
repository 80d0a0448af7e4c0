"""From a user's functions, or any program of steps, to one `FeynmanKac` target."""
