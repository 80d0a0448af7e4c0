"""The particle filter's unbiased estimate Ẑ."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from pgjax._xla.loops import each
from pgjax.likelihoods.protocol import Likelihood, Weighed, lanes_of
from pgjax.model.target import ModelTarget
from pgjax.smc.feynman_kac import Steps, Theta
from pgjax.smc.gibbs import renew_path
from pgjax.smc.state import holding
from pgjax.trees import Tree


@dataclass(frozen=True, eq=False)
class ParticleFilter(Likelihood):
    """The lane of a reference gets the conditional filter: a fresh Ẑ there would bias a chain."""

    target: ModelTarget
    num_particles: int
    resampling: str = "systematic"
    static = "num_particles", "resampling"

    def weigh(self, key: Array, thetas: Theta, reference: Tree = None) -> Weighed:
        path = self.target.blank_path() if reference is None else reference

        def lane(now: tuple[Theta, tuple[Array, Array]]) -> Weighed:
            return self.filtered(self.target.at(now[0]), path, *now[1])

        return each(lane, (thetas, self.lanes(key, thetas, reference)))

    def lanes(self, key: Array, thetas: Theta, reference: Tree) -> tuple[Array, Array]:
        """The key of each, and whether it is pinned to the reference."""
        count = lanes_of(thetas)
        return jax.random.split(key, count), (jnp.arange(count) == 0) & (reference is not None)

    def filtered(self, steps: Steps, path: Tree, key: Array, pinned: Array) -> Weighed:
        slots = jnp.zeros(self.target.length, jnp.int32)
        state = holding({}, path, slots, self.num_particles)
        state = renew_path(key, steps, state, self.resampling, slots > 0, "trace", False, pinned)
        log_likelihood = jnp.where(state.failed_at < 0, state.log_normalizer, -jnp.inf)
        found = state.path, (state.lineage != 0) | ~pinned, state.failed_at
        return Weighed(log_likelihood[None], state.failed_at, found)

    def paths(self, key: Array, thetas: Theta, found: Tree) -> tuple[Tree, Array, Array]:
        return found[0], found[1].any(0), found[2].max()
