"""The posterior density of z under a `Likelihood`, for a population of values at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax._xla.compiler import compiled
from pgjax.adaptation.recall import recalled
from pgjax.likelihoods.laplace import Laplace
from pgjax.likelihoods.protocol import Likelihood
from pgjax.model.parameters import constrain
from pgjax.model.target import ModelTarget
from pgjax.numerics.logs import finite
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import AnyArray, Tree

POPULATION = 32
_PER_TIME_LOST = 1e12  # below the log density of any filter that lives


class Survey(NamedTuple):
    """Each field has a first axis of lanes."""

    theta: Theta
    log_density: AnyArray  # of z and y; minus infinity where undefined
    failed_at: AnyArray
    found: Tree


def survey(likelihood: Likelihood, theta: Theta, z: np.ndarray, seed: int = 0) -> Survey:
    """`theta` gives the discrete parameters."""
    z = z.astype(jnp.result_type(float))
    return jax.tree.map(np.asarray, _survey(np.uint32(seed), likelihood, theta, z))


@compiled()
def _survey(seed: Array, likelihood: Likelihood, theta: Theta, z: Array) -> Survey:
    target = likelihood.target
    thetas, priors = jax.vmap(lambda z: constrain(target, theta, target.layout.continuous, z))(z)
    terms, failed_at, found = likelihood.weigh(jax.random.key(seed), thetas)
    found = None if likelihood.is_exact else found
    return Survey(thetas, finite(terms.sum(1) + priors, -jnp.inf), failed_at, found)


def laplace(
    target: ModelTarget, starts: np.ndarray, num_steps: int, noise: np.ndarray | None = None
) -> Laplace:
    """For a population, from the same start or from one each."""
    dtype, draws = jnp.result_type(float), np.bool_(noise is not None)
    starts = np.broadcast_to(starts.astype(dtype), (POPULATION, *starts.shape[-2:]))
    noise = np.zeros(starts.shape, dtype) if noise is None else noise.astype(dtype)
    return Laplace(target, starts, np.int32(num_steps), noise, draws)


class Landscape:
    """As a search from `start` sees it."""

    path: AnyArray = None  # the most probable one so far, if the likelihood finds any

    def __init__(
        self, likelihood: Likelihood, theta: Theta, start: np.ndarray, is_noisy: bool = False
    ) -> None:
        self.likelihood, self.theta, self.start, self.is_noisy = likelihood, theta, start, is_noisy

    def heights(self, rng: np.random.Generator, z: np.ndarray, far_apart: bool) -> np.ndarray:
        """Filters that die rank by how long they lived, so that a search can find its way out."""
        heights, failed_at = self._evaluated(rng, z)
        lost = _PER_TIME_LOST * (self.likelihood.target.length - failed_at)
        return np.where(failed_at < 0, heights, -lost)

    def variance(self, rng: np.random.Generator, rounds: int = 1) -> float:
        """Of the estimate of the log likelihood at the start. A filter that dies adds to it."""
        z = np.tile(self.start, (POPULATION, 1))
        heights = np.concatenate([self._evaluated(rng, z)[0] for _ in range(rounds)])
        alive = heights[np.isfinite(heights)]
        return alive.var() + len(heights) / len(alive) - 1 if len(alive) > 2 else len(heights)

    def _evaluated(self, rng: np.random.Generator, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        question = self.theta, z, int(rng.integers(2**32))
        heights, failed_at = recalled(question, lambda: survey(self.likelihood, *question)[1:3])
        return heights.astype(float), failed_at


class LaplaceLandscape(Landscape):
    """Each evaluation starts its Newton steps from the last best mode of the path."""

    def __init__(self, target: ModelTarget, theta: Theta, start: np.ndarray, path: Tree) -> None:
        super().__init__(laplace(target, path, 0), theta, start)
        self.path, self._is_fresh = path, True

    def heights(self, rng: np.random.Generator, z: np.ndarray, far_apart: bool) -> np.ndarray:
        # The modes of a wide population lie far from the last one, and take more steps to reach.
        num_steps = 12 if self._is_fresh else 5 if far_apart else 2

        def evaluate() -> tuple[np.ndarray, np.ndarray]:
            made = survey(laplace(self.likelihood.target, self.path, num_steps), self.theta, z)
            return made.log_density, made.found.mode[made.log_density.argmax()]

        (heights, path), self._is_fresh = recalled((self.theta, z, num_steps), evaluate), False
        if np.isfinite(heights).sum() >= len(z) // 4:
            self.path = path
        return heights.astype(float)
