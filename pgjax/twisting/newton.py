"""The most probable path at one θ, by damped Newton steps: the natural anchor for a guide."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax import trees
from pgjax.distributions.density import LOG_ROOT_TWO_PI
from pgjax.trees import Tree
from pgjax.twisting.bijectors import Bijectors
from pgjax.twisting.expansion import approximate
from pgjax.twisting.twisted import TwistedSteps


class Ascent(NamedTuple):
    log_likelihood: Array  # Laplace's approximation of log p(y | θ)
    mode: Array  # (T, D)
    # The last pass, which is a draw from the guide at the mode if one was asked for:
    path: Tree
    coordinates: Array
    log_potentials: Array


def ascend(
    bijectors: Bijectors, anchor: Array, count: Array | int, noise: Array, draw: Array | bool
) -> Ascent:
    """Take `count` steps from `anchor`, and then, if `draw`, a path from `noise`."""

    # The first pass is fully damped, and so measures the anchor itself.
    def newton(i: Array, state: Tree) -> Tree:
        (mode, height, total_at_mode), damping, _ = state
        random = i > count
        steps = TwistedSteps(
            bijectors,
            approximate(bijectors, mode, lambda v: v, jnp.where(random, 1.0, damping), "wide"),
        )
        total, last = steps.colour(jnp.where(random, noise, 0), lambda step: step, mode="wide")
        new_height = last.log_joint.sum()
        better = ~random & jnp.isfinite(total) & (new_height >= height - 1e-6 * jnp.abs(height))
        best = trees.select(
            better, (last.coordinates, new_height, total), (mode, height, total_at_mode)
        )
        damping = jnp.where(i == 0, 1.0, jnp.minimum(damping * jnp.where(better, 4, 0.125), 1))
        return best, damping, (last.draw, last.coordinates, last.log_potential)

    low = jnp.full((), -jnp.inf, float)
    blank = trees.repeat(trees.zeros(bijectors.steps.layout.draw), len(anchor))
    start = (anchor, low, low), jnp.zeros(()), (blank, anchor, jnp.zeros(len(anchor)))
    (mode, _, total_at_mode), _, last = lax.fori_loop(0, count + 1 + draw, newton, start)
    used = jax.vmap(lambda row: jnp.broadcast_to(bijectors.used(row), bijectors.size).sum())
    return Ascent(total_at_mode + LOG_ROOT_TWO_PI * used(bijectors.steps.rows).sum(), mode, *last)
