"""Finding the posterior of many parameters, by gradients."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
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
from pgjax.model.target import ModelTarget
from pgjax.smc.feynman_kac import Theta
from pgjax.twisting.elementwise import Coordinates, ElementwiseGuide, Quadratics

_MOST_STEPS = 400


def climbed(likelihood: Any, points: Iterator[Point], count: int) -> list[Mode]:
    """Where `count` searches end, if that is near the highest, with that one first.

    A hierarchical prior has no highest point, as its scale may vanish. So a normal law around the
    first start stands in for the prior.
    """
    first, ends = next(points), []
    for point in itertools.islice(itertools.chain([first], points), count):
        own = partial(_height, likelihood, point.theta)
        z, height, theta = _summit(own, point.z, first.z, first.prior_scale)
        if height > -1e30:
            ends.append(Mode(z, np.diag(0.05 * first.prior_scale), None, height, theta))
    return massive(ends)


def climbed_with_path(target: ModelTarget, point: Point) -> Point:
    """Where θ and the innovations of independent coordinates explain the data, near `point`."""
    noise = np.zeros(target.length * (target.layout.later.size or 0), point.z.dtype)
    start, scale = np.append(point.z, noise), np.append(point.prior_scale, noise + 1)
    end, height, found = _summit(partial(_with_path, target, point.theta), start, start, scale)
    z = end[: len(point.z)]
    return point._replace(theta=found[0], path=found[1], z=z) if height > -1e30 else point


def _summit(
    height_at: Callable[[Any], Any], start: np.ndarray, centre: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, float, Any]:
    """Under a normal law. `height_at` gives a height, its slope and what to return of the end."""
    scale = scale.astype(float)

    def place(steps: np.ndarray) -> np.ndarray:
        return (centre + scale * steps).astype(centre.dtype)

    def fall(steps: np.ndarray) -> tuple[float, np.ndarray]:
        height, slope = jax.device_get(height_at(place(steps))[:2])
        if not np.isfinite(height + slope.sum()):
            return 1e30, 0 * steps
        return steps @ steps / 2 - float(height), steps - scale * slope

    def descend() -> tuple[np.ndarray, np.ndarray]:
        steps, options = (start - centre) / scale, {"maxfun": _MOST_STEPS, "ftol": 1e-7}
        end = optimize.minimize(fall, steps, jac=True, method="L-BFGS-B", options=options)
        return place(end.x), np.asarray(-end.fun)

    z, height = recalled(start, descend)
    return z, float(height), jax.device_get(height_at(z)[2])


@compiled()
def _with_path(target: ModelTarget, theta: Theta, vector: Array) -> tuple[Array, Array, Any]:
    size = len(vector) - target.length * (target.layout.later.size or 0)

    def height(vector: Array) -> tuple[Array, Any]:
        moved, log_prior = constrain(target, theta, target.layout.continuous, vector[:size])
        coordinates = Coordinates(steps := target.at(moved), None)
        noise = vector[size:].reshape(target.length, -1)
        unguided = ElementwiseGuide(coordinates, Quadratics(*[jnp.zeros_like(noise)] * 4))
        path = coordinates.path(unguided.colour(noise)[0])
        total = steps.observed_terms(path).sum()
        return jnp.where(log_prior > -jnp.inf, total, -jnp.inf), (moved, path)

    (value, found), slope = with_fused_loops(jax.value_and_grad(height, has_aux=True), vector)
    return value, slope, found


@compiled()
def _height(likelihood: Any, theta: Theta, z: Array) -> tuple[Array, Array, Theta]:
    target = likelihood.target

    def height(z: Array) -> tuple[Array, Theta]:
        moved, log_prior = constrain(target, theta, target.layout.continuous, z)
        total = likelihood.differentiable_terms(moved).sum()
        return jnp.where(log_prior > -jnp.inf, total, -jnp.inf), moved

    (value, moved), slope = with_fused_loops(jax.value_and_grad(height, has_aux=True), z)
    return value, slope, moved
