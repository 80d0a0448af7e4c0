"""The particle filter's unbiased estimate Ẑ."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from pgjax._xla.loops import each
from pgjax.likelihoods.protocol import Likelihood, Weighed, lanes_of
from pgjax.model.target import ModelTarget
from pgjax.smc.feynman_kac import Theta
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
        target, count = self.target, lanes_of(thetas)
        path = target.blank_path() if reference is None else reference

        def lane(now: tuple[Array, Theta, Array]) -> Weighed:
            (key, theta, pinned), slots = now, jnp.zeros(target.length, jnp.int32)
            state = holding(theta, path, slots, self.num_particles)
            options = self.resampling, slots > 0, "trace", False, pinned
            state = renew_path(key, target.at(theta), state, *options)
            log_likelihood = jnp.where(state.failed_at < 0, state.log_normalizer, -jnp.inf)
            found = state.path, (state.lineage != 0) | ~pinned, state.failed_at
            return Weighed(log_likelihood[None], state.failed_at, found)

        pinned = (jnp.arange(count) == 0) & (reference is not None)
        return each(lane, (jax.random.split(key, count), thetas, pinned))

    def paths(self, key: Array, thetas: Theta, found: Tree) -> tuple[Tree, Array, Array]:
        return found[0], found[1].any(0), found[2].max()
