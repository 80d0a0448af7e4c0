"""The most probable path at one θ, by damped Newton steps: the natural anchor for a guide."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax.numerics import trees
from pgjax.numerics.trees import Tree
from pgjax.targets.charts import Charts, finite
from pgjax.targets.expansion import approximate
from pgjax.targets.feynman_kac import FeynmanKac, Theta
from pgjax.targets.guided import Anchor, GuidedSteps, check_guidable
from pgjax.targets.model import ModelTarget
from pgjax.targets.parameters import constrain, unconstrain


class Ascent(NamedTuple):
    log_evidence: Array  # Laplace's approximation of log p(y | θ), up to a constant
    mode: Array  # (T, D)
    # The last pass, which is a draw from the guide at the mode if one was asked for:
    path: Tree
    coordinates: Array
    log_potentials: Array


def ascend(
    charts: Charts, anchor: Array, count: Array | int, noise: Array, draw: Array | bool
) -> Ascent:
    """Take `count` steps from `anchor`, and then, if `draw`, a path from `noise`."""

    # The first pass is fully damped, and so measures the anchor itself.
    def newton(i: Array, state: Tree) -> Tree:
        (mode, height, evidence), damping, _ = state
        random = i > count
        steps = GuidedSteps(
            charts, approximate(charts, mode, lambda v: v, jnp.where(random, 1.0, damping), "wide")
        )
        total, last = steps.colour(jnp.where(random, noise, 0), lambda step: step, mode="wide")
        new_height = last.log_joint.sum()
        better = ~random & jnp.isfinite(total) & (new_height >= height - 1e-6 * jnp.abs(height))
        best = trees.select(better, (last.coordinates, new_height, total), (mode, height, evidence))
        damping = jnp.where(i == 0, 1.0, jnp.minimum(damping * jnp.where(better, 4, 0.125), 1))
        return best, damping, (last.draw, last.coordinates, last.log_potential)

    low = jnp.full((), -jnp.inf, float)
    blank = trees.repeat(trees.zeros(charts.steps.layout.draw), len(anchor))
    start = (anchor, low, low), jnp.zeros(()), (blank, anchor, jnp.zeros(len(anchor)))
    (mode, _, evidence), _, last = lax.fori_loop(0, count + 1 + draw, newton, start)
    return Ascent(evidence, mode, *last)


def find_anchor(target: FeynmanKac, theta: Theta, path: Tree, *, num_steps: int = 25) -> Anchor:
    """An anchor at the mode of the path given `theta`, which follows that mode as θ moves.

    `path` is where the search starts. An anchor must stay fixed while draws are kept.
    """
    check_guidable(target.model)
    return _find_anchor(target.model, *target.model.checked(theta, path), num_steps)


@jax.jit
def _find_anchor(model: ModelTarget, theta: Theta, path: Tree, num_steps: int) -> Anchor:
    model.check_unchanged()
    names = model.layout.continuous
    start = Charts(model.at(theta)).locate_path(path)

    def mode_at(z: Array, start: Array) -> Array:
        charts = Charts(model.at(constrain(model, theta, names, z)[0]))
        return ascend(charts, start, num_steps, jnp.zeros_like(start), False).mode

    z = unconstrain(model, theta, names)
    mode = mode_at(z, start)
    nudges = 0.01 * jnp.eye(len(z))
    up, down = jax.vmap(jax.vmap(mode_at, (0, None)), (0, None))(
        z + jnp.stack([nudges, -nudges]), mode
    )
    return Anchor(mode, finite((up - down) / 0.02).swapaxes(0, 1), z)
