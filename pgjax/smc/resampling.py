"""Conditional resampling: the other slots' parents, given that of the reference's slot.

Killing and systematic resampling are followed by a uniform cyclic shift of the slots, which gives
every slot's parent the law W. Overwriting one slot of an ordinary draw instead would be biased.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pgjax.numerics.categorical import Weights, cumulate, search
from pgjax.trees import take


class Scheme(NamedTuple):
    num_uniforms: Callable[[int], int]  # for N particles
    others: Callable[[Array, Weights, Array, Array], Array]  # (uniforms, weights, slot, parent)


def _multinomial(uniforms: Array, weights: Weights, slot: Array, parent: Array) -> Array:
    return weights.draw(uniforms)


def _killing(uniforms: Array, weights: Weights, slot: Array, parent: Array) -> Array:
    """Each particle survives with probability w / max(w), and is otherwise drawn afresh.

    Karppinen, Singh and Vihola, "Conditional particle filters with bridge backward sampling".
    """
    size = len(weights.relative)
    slots = jnp.arange(size, dtype=jnp.int32)
    # The reference came from slot j with probability ∝ P(j survives as `parent`) + P(j is
    # killed and redrawn as `parent`). Both terms have the factor W[parent], which cancels.
    origins = 1 - weights.relative + jnp.where(slots == parent, weights.cumulative[-1], 0)
    before_shift = _wrap(slots - slot + search(cumulate(origins), uniforms[-1]), size)
    survives = uniforms[:size] < take(weights.relative, before_shift)
    return jnp.where(survives, before_shift, weights.draw(uniforms[size:-1]))


def _systematic(uniforms: Array, weights: Weights, slot: Array, parent: Array) -> Array:
    """Evenly spaced points on a circle, the reference's uniform on its parent's arc."""
    size = len(weights.relative)
    end, width = take((weights.cumulative, weights.relative), parent)
    points = (end - uniforms[0] * width) / weights.cumulative[-1] + (jnp.arange(size) - slot) / size
    points = points - jnp.floor(points)
    return weights.draw(jnp.where(points > 0, points, 1.0))


def _wrap(index: Array, size: int) -> Array:
    return jnp.where(index < 0, index + size, jnp.where(index >= size, index - size, index))


SCHEMES = {
    "multinomial": Scheme(lambda n: n, _multinomial),
    "killing": Scheme(lambda n: 2 * n + 1, _killing),
    "systematic": Scheme(lambda n: 1, _systematic),
}
