"""Particles in antithetic pairs (Bizjajeva and Olsson, 2016).

Half of the particles use the negated noise of the other half. Each still has the proposal's law,
so the filter stays exact, provided that the reference's partner gets the reference's own noise,
negated. A sweep then reflects the path as often as it keeps it, and the two correlations cancel.
"""

import jax.numpy as jnp
from jax import Array

from pgjax.numerics.fusion import stored
from pgjax.numerics.noise import Source
from pgjax.numerics.trees import Tree
from pgjax.targets.feynman_kac import Steps


class Mirrored(Steps):
    """For symmetric noise, an even number of particles, and a reference pinned in slot 0."""

    def __init__(self, steps: Steps, reference_noise: Array) -> None:
        self._steps, self._reference_noise = steps, reference_noise
        self.start, self.rows, self.recall = steps.start, steps.rows, steps.recall
        self.restarts = steps.restarts

    def noise(self, source: Source, shape: tuple[int, ...]) -> Array:
        length, size = shape
        free = stored(self._steps.noise(source, (length, size // 2 - 1)))
        half = stored(jnp.concatenate([self._reference_noise[:, None], free], axis=1))
        return jnp.concatenate([half, stored(-half)], axis=1)

    def propose(self, carry: Tree, row: Tree, noise: Tree) -> Tree:
        return self._steps.propose(carry, row, noise)

    def advance(self, carry: Tree, row: Tree, draw: Tree) -> Tree:
        return self._steps.advance(carry, row, draw)

    def log_potential(self, carry: Tree, row: Tree, draw: Tree) -> Array:
        return self._steps.log_potential(carry, row, draw)

    def log_link(self, carry: Tree, row: Tree, draw: Tree) -> Array:
        return self._steps.log_link(carry, row, draw)
