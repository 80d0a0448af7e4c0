"""Look-ahead proposals from a Gaussian approximation, which the manual calls the guide."""
