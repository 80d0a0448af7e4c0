"""Exploring the posterior of θ by filters, or by enumeration, ahead of a marginal move."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax.engine.compiler import compiled
from pgjax.engine.iteration import Sweep
from pgjax.engine.search import POPULATION
from pgjax.moves.marginal import estimate
from pgjax.numerics.trees import AnyArray, Tree
from pgjax.targets.charts import finite
from pgjax.targets.enumeration import Enumeration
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
        words = self._rng.integers(0, 2**32, (len(z), 2), np.uint32)
        z = z.astype(jnp.result_type(float))
        return jax.tree.map(np.asarray, _survey(words, self._model, self.theta, z, self._sweep))

    def heights(self, z: np.ndarray, far_apart: bool) -> np.ndarray:
        """Filters that die rank by how long they lived, so that a search can find its way out."""
        found = self.survey(z)
        lost = _PER_DAY_LOST * (self._model.length - found.failed_at)
        return np.where(found.failed_at < 0, found.log_evidence.astype(float), -lost)

    def particles_needed(self, z: np.ndarray) -> float:
        """The variance of log Ẑ falls as one over their number."""
        assert self._sweep is not None
        estimates = self.survey(np.tile(z, (POPULATION, 1))).log_evidence.astype(float)
        alive = estimates[np.isfinite(estimates)]
        variance = alive.var() + POPULATION / len(alive) - 1 if len(alive) > 2 else POPULATION
        return self._sweep.num_particles * variance / _TARGET_VARIANCE


@compiled("sweep")
def _survey(
    words: Array, model: ModelTarget, theta: Theta, z: Array, sweep: Sweep | None
) -> Survey:
    def lane(words: Array, z: Array) -> Survey:
        moved, log_prior = constrain(model, theta, model.layout.continuous, z)
        if sweep is None:
            total = Enumeration(model, moved).log_terms("wide").sum()
            return Survey(moved, finite(total + log_prior, -jnp.inf), None, jnp.int32(-1))
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        found = estimate(key, model, moved, model.blank_path(), jnp.array(False), *sweep[:2])
        evidence = finite(found.log_likelihood + log_prior, -jnp.inf)
        return Survey(moved, evidence, found.path, found.failed_at)

    together = sweep is None or jax.default_backend() != "cpu"
    return jax.vmap(lane)(words, z) if together else lax.map(lambda pair: lane(*pair), (words, z))
