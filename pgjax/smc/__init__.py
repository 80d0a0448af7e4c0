"""The conditional particle filter and backward simulation. They see only a `FeynmanKac` target."""
