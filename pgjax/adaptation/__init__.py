"""Finding the posterior, and choosing a sampler for it."""
