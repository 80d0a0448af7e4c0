"""From a user's functions or NumPyro model to one `FeynmanKac` target."""
