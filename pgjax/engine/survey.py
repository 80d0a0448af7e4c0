"""Exploring the posterior of θ by filters, or by enumeration, ahead of a marginal move."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax.engine.compiler import compiled
from pgjax.engine.plan import Sweep
from pgjax.engine.search import POPULATION, recalled
from pgjax.moves.marginal import estimates
from pgjax.numerics.trees import AnyArray, Tree
from pgjax.targets import summation
from pgjax.targets.charts import finite
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget
from pgjax.targets.parameters import constrain

_TARGET_VARIANCE = 1.0  # of log Ẑ (Doucet, Pitt, Deligiannidis and Kohn, 2015)
_PER_DAY_LOST = 1e12  # below the evidence of any filter that lives


class Survey(NamedTuple):
    """Each field has a first axis of lanes."""

    theta: Theta
    log_evidence: AnyArray
    path: Tree
    failed_at: AnyArray


class Surveyor:
    """A `Landscape` of filters with this `sweep`, or of exact sums without one."""

    mode = None

    def __init__(
        self,
        rng: np.random.Generator,
        model: ModelTarget,
        sweep: Sweep | None,
        theta: Theta,
        start: np.ndarray,
    ) -> None:
        self._rng, self._model, self._sweep = rng, model, sweep
        self.theta, self.start, self.is_noisy = theta, start, sweep is not None

    def survey(self, z: np.ndarray) -> Survey:
        return self._prepared(z)[1]()

    def _prepared(self, z: np.ndarray) -> tuple[np.ndarray, Callable[[], Survey]]:
        """The random words of a survey, and the survey itself, which has yet to run."""
        words = self._rng.integers(0, 2**32, (len(z), 2), np.uint32)
        arguments = words, self._model, self.theta, z.astype(jnp.result_type(float)), self._sweep
        return words, lambda: jax.tree.map(np.asarray, _survey(*arguments))

    def _evidence(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log evidence at each z, and the time at which its filter died."""
        words, survey = self._prepared(z)
        found = recalled((words, self.theta, z), lambda: survey()._replace(theta=None, path=None))
        found = Survey(*found)
        return found.log_evidence.astype(float), found.failed_at

    def heights(self, z: np.ndarray, far_apart: bool) -> np.ndarray:
        """Filters that die rank by how long they lived, so that a search can find its way out."""
        evidence, failed_at = self._evidence(z)
        return np.where(failed_at < 0, evidence, -_PER_DAY_LOST * (self._model.length - failed_at))

    def particles_needed(self, z: np.ndarray) -> float:
        """The variance of log Ẑ falls as one over their number."""
        assert self._sweep is not None
        values = self._evidence(np.tile(z, (POPULATION, 1)))[0]
        alive = values[np.isfinite(values)]
        variance = alive.var() + POPULATION / len(alive) - 1 if len(alive) > 2 else POPULATION
        return self._sweep.num_particles * variance / _TARGET_VARIANCE


@compiled("sweep")
def _survey(
    words: Array, model: ModelTarget, theta: Theta, z: Array, sweep: Sweep | None
) -> Survey:
    thetas, log_priors = jax.vmap(lambda z: constrain(model, theta, model.layout.continuous, z))(z)
    if sweep is None:
        totals = summation.log_terms(model, thetas, "wide").sum(0)
        return Survey(thetas, finite(totals + log_priors, -jnp.inf), None, jnp.full(len(z), -1))
    keys = jax.random.wrap_key_data(words, impl="threefry2x32")
    found = estimates(keys, model, thetas, model.blank_path(), jnp.zeros(len(z), bool), *sweep[:2])
    evidence = finite(found.log_likelihood + log_priors, -jnp.inf)
    return Survey(thetas, evidence, found.path, found.failed_at)
