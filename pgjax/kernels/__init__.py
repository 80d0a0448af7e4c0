"""Pure particle Gibbs kernels. They see only a `FeynmanKac` target."""
