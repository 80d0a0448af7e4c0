"""What pgjax does with one NumPyro distribution: score it, draw from it, approximate it."""
