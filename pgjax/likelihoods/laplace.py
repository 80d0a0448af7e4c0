"""Laplace's approximation, around the most probable path."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from pgjax.likelihoods.protocol import Likelihood, Weighed
from pgjax.model.target import ModelTarget
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import AnyArray, Tree
from pgjax.twisting.bijectors import Bijectors
from pgjax.twisting.newton import Ascent, ascend


@dataclass(frozen=True, eq=False)
class Laplace(Likelihood):
    """Exact for a linear Gaussian model. What it finds is an `Ascent`."""

    target: ModelTarget
    starts: AnyArray  # (lanes, T, D), of the Newton steps
    num_steps: AnyArray
    noise: AnyArray  # (lanes, T, D), from which the approximation draws its path
    draws: AnyArray = True  # without a draw, which saves a pass, the path is that of the last step

    def weigh(self, key: Array, thetas: Theta, reference: Tree = None) -> Weighed:
        def lane(theta: Theta, start: Array, noise: Array) -> Weighed:
            bijectors = Bijectors(self.target.at(theta))
            found = ascend(bijectors, start, self.num_steps, noise, self.draws)
            return Weighed(found.log_likelihood[None], jnp.int32(-1), found)

        return jax.vmap(lane)(thetas, self.starts, self.noise)

    def paths(self, key: Array, thetas: Theta, found: Ascent) -> tuple[Tree, Array, Array]:
        return found.path, jnp.ones(self.target.length, bool), jnp.int32(-1)
