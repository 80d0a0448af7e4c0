"""Particles in antithetic pairs (Bizjajeva and Olsson, 2016).

Half of the particles use the negated noise of the other half. Each still has the proposal's law,
so the filter stays exact, provided that the reference's partner gets the reference's own noise,
negated. A sweep then reflects the path as often as it keeps it, and the two correlations cancel.
"""

import copy

import jax.numpy as jnp
from jax import Array

from pgjax._xla.fusion import stored
from pgjax.numerics.noise import Source
from pgjax.smc.feynman_kac import Steps


def antithetic(steps: Steps, reference_noise: Array) -> Steps:
    """For symmetric noise, an even number of particles, and a reference pinned in slot 0."""

    def noise(source: Source, shape: tuple[int, ...]) -> Array:
        length, size = shape
        free = stored(steps.noise(source, (length, size // 2 - 1)))
        half = stored(jnp.concatenate([reference_noise[:, None], free], axis=1))
        return jnp.concatenate([half, stored(-half)], axis=1)

    paired = copy.copy(steps)
    paired.noise = noise
    return paired
