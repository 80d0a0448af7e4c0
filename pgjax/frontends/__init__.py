"""The ways to write a model. Each produces a `FeynmanKac` target."""
