"""The exact likelihood with a model's linear part integrated out, and a draw of that part."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from pgjax._xla.loops import Mode, by_time
from pgjax.distributions.density import log_density
from pgjax.distributions.draws import DirectSampler
from pgjax.likelihoods.kalman_filter import Data, Gains, KalmanFilter
from pgjax.likelihoods.protocol import Likelihood, Weighed, lanes_of
from pgjax.model.sites import Site
from pgjax.model.target import ModelTarget, Row
from pgjax.numerics.noise import Source
from pgjax.smc.feynman_kac import Theta
from pgjax.smc.state import first_failure
from pgjax.structure.linear import LinearPart, linear_part
from pgjax.structure.linear_system import LinearSteps, Now, log_rest
from pgjax.structure.readings import Readings, readings
from pgjax.trees import AnyArray, Tree


@dataclass(frozen=True, eq=False)
class Kalman(Likelihood):
    """Of the data, the other coordinates of `path`, and the `weights` of Student-t readings.

    Without weights, such readings count as Gaussian. For `diffuse`, see `KalmanFilter`.
    """

    target: ModelTarget
    diffuse: bool = True
    path: Tree = None
    weights: AnyArray = None
    static = ("diffuse",)
    is_exact = True

    @property
    def part(self) -> LinearPart:
        return known_part(self.target)

    def weigh(self, key: Array, thetas: Theta, reference: Tree = None) -> Weighed:
        def lane(theta: Theta) -> Weighed:
            terms, gains = self.at(theta, "wide")[1].filtered()
            return Weighed(terms + self._log_rest(theta), jnp.int32(-1), gains)

        return jax.vmap(lane, axis_size=lanes_of(thetas))(thetas)

    def paths(self, key: Array, thetas: Theta, found: Gains) -> tuple[Tree, Array, Array]:
        def lane(theta: Theta, gains: Gains, part: Array) -> Tree:
            steps, kalman = self.at(theta, "wide")
            return kalman.drawn_path(steps, gains, Source(key, part))

        paths = jax.vmap(lane)(thetas, found, jnp.arange(len(found.variances)))
        failed = ~(found.variances >= 0).all((0, 2))
        return paths, jnp.full(len(failed), self.part.is_whole), first_failure(failed)

    def differentiable_terms(self, theta: Theta) -> Array:
        return self.observed_terms(theta) + self._log_rest(theta)

    def observed_terms(self, theta: Theta) -> Array:
        """By time, given the other coordinates."""
        return self.at(theta, "differentiable")[1].filtered().terms

    def log_joint(self, theta: Theta, path: Tree) -> Array:
        """Without the exact readings, which a path meets only up to rounding."""
        if not self.part.may_be_exact:
            return self.target.log_reported(theta, self.target.log_terms(theta, path))
        steps = self.target.at(theta)

        def term(parent: Tree, row: Row, draw: Tree) -> Array:
            errors, variances, present, _, rest = readings(steps.observed(parent, row, draw))
            noise = dist.Normal(0.0, jnp.sqrt(variances), validate_args=False)
            return rest + log_density(noise, errors, present & (variances > 0)).sum()

        terms = jax.vmap(term)(steps.history(path), steps.rows, path) + log_rest(steps, None, path)
        return self.target.log_reported(theta, terms)

    def at(
        self, theta: Theta, mode: Mode, keeps_steps: bool = False
    ) -> tuple[LinearSteps, KalmanFilter]:
        steps = LinearSteps(self.target, self.part, _means, theta, self.path, keeps_steps)

        def read(now: Now) -> Readings:
            return readings(steps.observed(now, steps.origin))

        _, variances, present, freedom, constants = by_time(read, steps.rows)
        if self.weights is not None:
            heavy = present & (freedom != 0)
            half = jnp.where(heavy, freedom / 2, 1.0)
            mixing = log_density(dist.Gamma(half, half, validate_args=False), self.weights)
            variances = variances / self.weights
            constants = constants + jnp.where(heavy, mixing, 0.0).sum(1)
        data = Data(jnp.zeros((self.target.length, present.shape[1])), variances, present)
        options = self.diffuse, mode, not self.part.may_be_exact
        return steps, KalmanFilter.of(
            steps.system(), data, constants + steps.log_factors(), *options
        )

    def _log_rest(self, theta: Theta) -> Array | float:
        return 0.0 if self.part.is_whole else log_rest(self.target.at(theta), self.part, self.path)


def known_part(target: ModelTarget) -> LinearPart:
    if (part := linear_part(target)) is None:
        raise ValueError(
            "A Kalman filter needs normal coordinates of the state whose means, and those of "
            "normal observations, are linear in them. Use another sampler."
        )
    return part


def _means(observed: Callable[[Array], list[Site]], given: Array) -> Array:
    """Less the values, so that each reading is of zero."""
    return -readings(observed(given)).errors


def draw_weights(key: Array, target: ModelTarget, theta: Theta, path: Tree) -> Array:
    """Those of the Student-t readings, from their conditional; 1 for any other."""
    steps = target.at(theta)
    read = jax.vmap(lambda *now: readings(steps.observed(*now)))(
        steps.history(path), steps.rows, path
    )
    heavy = read.present & (read.freedom != 0)
    shape = jnp.where(heavy, (read.freedom + 1) / 2, 1.0)
    gammas = DirectSampler(Source(key))(dist.Gamma(shape, 1.0, validate_args=False))
    return jnp.where(heavy, 2 * gammas / (read.freedom + read.errors**2 / read.variances), 1.0)
