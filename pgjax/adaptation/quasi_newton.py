"""Finding the posterior of many parameters, by gradients of an exact likelihood."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize

from pgjax._xla.compiler import compiled
from pgjax._xla.fusion import with_fused_loops
from pgjax.adaptation.initialisation import Point
from pgjax.adaptation.recall import recalled
from pgjax.adaptation.search import Mode, massive
from pgjax.model.parameters import constrain
from pgjax.smc.feynman_kac import Theta

_MOST_STEPS = 400


def climbed(likelihood: Any, points: Iterator[Point], count: int) -> list[Mode]:
    """Where `count` searches end, if that is near the highest, with that one first.

    A hierarchical prior has no highest point, as its scale may vanish. So a normal law around the
    first start stands in for the prior.
    """
    first, ends = next(points), []
    scale = first.prior_scale.astype(float)

    def fall(theta: Theta, steps: np.ndarray) -> tuple[float, np.ndarray]:
        z = (first.z + scale * steps).astype(first.z.dtype)
        height, slope, _ = jax.device_get(_height(likelihood, theta, z))
        if not np.isfinite(height + slope.sum()):
            return 1e30, 0 * steps
        return steps @ steps / 2 - float(height), steps - scale * slope

    for point in itertools.islice(itertools.chain([first], points), count):

        def descend(point: Point = point) -> tuple[np.ndarray, np.ndarray]:
            start, options = (point.z - first.z) / scale, {"maxfun": _MOST_STEPS, "ftol": 1e-7}
            own = lambda steps: fall(point.theta, steps)  # noqa: E731
            end = optimize.minimize(own, start, jac=True, method="L-BFGS-B", options=options)
            return (first.z + scale * end.x).astype(first.z.dtype), np.asarray(-end.fun)

        z, height = recalled(point.z, descend)
        if height > -1e30:
            theta = jax.device_get(_height(likelihood, point.theta, z)[2])
            ends.append(Mode(z, np.diag(0.05 * scale), None, float(height), theta))
    return massive(ends)


@compiled()
def _height(likelihood: Any, theta: Theta, z: Array) -> tuple[Array, Array, Theta]:
    target = likelihood.target

    def height(z: Array) -> tuple[Array, Theta]:
        moved, log_prior = constrain(target, theta, target.layout.continuous, z)
        total = likelihood.differentiable_terms(moved).sum()
        return jnp.where(log_prior > -jnp.inf, total, -jnp.inf), moved

    (value, moved), slope = with_fused_loops(jax.value_and_grad(height, has_aux=True), z)
    return value, slope, moved
