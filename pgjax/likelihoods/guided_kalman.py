"""Ẑ for a linear state under any observations, by importance sampling (Durbin and Koopman, 1997).

The observations read the state through a signal, such as a log rate. Near an anchor they act as
Gaussian readings of it, and the simulation smoother of those proposes an antithetic pair of paths.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax import trees
from pgjax._xla.dependence import split_at_bends
from pgjax._xla.fusion import stored
from pgjax._xla.loops import Mode
from pgjax.distributions.density import LOG_ROOT_TWO_PI
from pgjax.likelihoods.kalman_filter import Data, KalmanFilter, states_of
from pgjax.likelihoods.protocol import Likelihood, Weighed, lanes_of
from pgjax.model.sites import Site, total_log_density
from pgjax.model.target import ModelTarget
from pgjax.numerics.logs import finite
from pgjax.numerics.noise import Source
from pgjax.smc.feynman_kac import Theta
from pgjax.structure.linear import LinearPart, linear_state
from pgjax.structure.linear_system import LinearSteps, Noise, Now, System
from pgjax.trees import AnyArray, Tree

_FLAT = 1e-4  # the curvature over the spread of the anchor, below which there is no reading


class Proposed(NamedTuple):
    noise: Noise  # of the path that was chosen of the pair
    mean: Array  # (T, p), of the signal
    deviation: Array
    curvature: Array  # of the readings; zero where there is none
    rounding: Array  # see `KalmanFilter`


@dataclass(frozen=True, eq=False)
class GuidedKalman(Likelihood):
    """The lane of a reference has that for one of its pair. Any anchor is exact."""

    target: ModelTarget
    anchor: AnyArray  # (T, p), of the signal
    spread: AnyArray  # over which the observations' slope and curvature are averaged
    diffuse: bool = True
    reach: AnyArray = 1.0  # with 0, the pair is at the mean, as in Laplace's approximation
    static = ("diffuse",)

    def weigh(self, key: Array, thetas: Theta, reference: Tree = None) -> Weighed:
        count, own = lanes_of(thetas), jnp.zeros_like(self.anchor)
        if reference is not None:
            own = signal_steps(self.target, trees.take(thetas, 0)).signal_along(reference)
        pinned = (jnp.arange(count) == 0) & (reference is not None)
        return jax.vmap(partial(self._lane, key, own))(thetas, jnp.arange(count), pinned)

    def paths(self, key: Array, thetas: Theta, found: Proposed) -> tuple[Tree, Array, Array]:
        """The lane of a reference has none of its own: the caller must put that in its place."""

        def lane(theta: Theta, noise: Noise) -> Tree:
            steps = signal_steps(self.target, theta)
            return steps.path(states_of(steps.system(), noise, "wide"), noise)

        return (
            jax.vmap(lane)(thetas, found.noise),
            jnp.ones(self.target.length, bool),
            jnp.int32(-1),
        )

    def at(
        self, theta: Theta, mode: Mode, keeps_steps: bool = False
    ) -> tuple[LinearSteps, KalmanFilter]:
        """The filter of the Gaussian readings."""
        return self._approximated(theta, mode, keeps_steps)[:2]

    def _approximated(
        self, theta: Theta, mode: Mode, keeps_steps: bool = False
    ) -> tuple[LinearSteps, KalmanFilter, System, Data, Array]:
        steps = signal_steps(self.target, theta, keeps_steps)
        system, density = steps.system(), partial(log_density_of_signal, steps)
        slope, curvature = jax.vmap(partial(_expansion, density))(
            steps.rows, self.anchor, self.spread
        )
        present = (curvature * self.spread**2 > _FLAT) & jnp.isfinite(slope + curvature)
        slope, curvature = jnp.where(present, slope, 0.0), jnp.where(present, curvature, 1.0)
        data = Data(self.anchor + slope / curvature, 1 / curvature, present)
        kalman = KalmanFilter.of(system, data, steps.log_factors(), self.diffuse, mode)
        return steps, kalman, system, data, curvature

    def _lane(self, key: Array, own: Array, theta: Theta, lane: Array, pinned: Array) -> Weighed:
        steps, kalman, system, data, curvature = self._approximated(theta, "wide")
        source, density, present = (
            Source(key, lane),
            partial(log_density_of_signal, steps),
            data.present,
        )
        terms, gains = kalman.filtered()

        def signal(noise: Noise) -> Array:
            return stored(system.signal(states_of(system, noise, "wide")))

        def log_weights(signal: Array) -> Array:
            gaps = curvature * (data.values - signal) ** 2 - jnp.log(curvature)
            guide = jnp.where(present, -0.5 * gaps - LOG_ROOT_TWO_PI, 0.0).sum(1)
            return jax.vmap(density)(steps.rows, signal) - guide

        centre, drawn = (kalman.smoothed(gains, n) for n in (None, kalman.random_noise(source)))
        mean = signal(centre)
        deviation = jnp.where(pinned, own, signal(drawn)) - mean
        usual = finite(log_weights(mean))
        pair = [(log_weights(mean + s * self.reach * deviation) - usual).sum() for s in (1, -1)]
        pair = [finite(weight, -jnp.inf) for weight in pair]
        total = jnp.logaddexp(*pair)
        first = source.uniform(()) < jnp.exp(pair[0] - total)
        noise = jax.tree.map(lambda c, d: jnp.where(first, d, 2 * c - d), centre, drawn)
        found = Proposed(noise, mean, deviation, curvature * present, kalman.rounding(gains))
        return Weighed(jnp.append(terms + usual, total - np.log(2)), jnp.int32(-1), found)


def known_state(target: ModelTarget) -> LinearPart:
    if (part := linear_state(target)) is None:
        raise ValueError("GuidedKalman needs a state that is linear and Gaussian. Use TwistedSMC.")
    return part


def signal_steps(target: ModelTarget, theta: Theta, keeps_steps: bool = False) -> LinearSteps:
    return LinearSteps(target, known_state(target), _signal, theta, None, keeps_steps)


def log_density_of_signal(steps: LinearSteps, now: Now, signal: Array) -> Array:
    return _split(partial(steps.observed, now), steps.origin)[1](signal)


def _signal(observed: Callable[[Array], list[Site]], given: Array) -> Array:
    return _split(observed, given)[0]


def _split(observed: Callable[[Array], list[Site]], given: Array) -> tuple[Array, Callable]:
    def density(given: Array) -> tuple[Tree, Array]:
        sites = observed(given)
        arguments = jax.tree.leaves([site.law for site in sites])
        return [a for a in arguments if isinstance(a, Array)], total_log_density(sites)

    return split_at_bends(density, given)


def _expansion(density: Callable, now: Now, anchor: Array, spread: Array) -> tuple[Array, Array]:
    """The mean slope and curvature in each coordinate, from the slopes on both sides."""

    def slopes(direction: Array) -> Array:
        return (jax.grad(partial(density, now))(anchor + direction * spread) * direction).sum()

    above, below = (jax.vmap(slopes)(sign * jnp.eye(len(anchor))) for sign in (1, -1))
    return (above - below) / 2, -(above + below) / (2 * spread)
