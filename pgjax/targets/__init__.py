"""Targets: the Feynman-Kac interface, the target of a model, and targets made from targets."""
