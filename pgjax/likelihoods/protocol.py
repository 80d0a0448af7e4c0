"""log p(y | θ), exact or estimated, with a path to go with it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pgjax import trees
from pgjax.model.target import ModelTarget
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import AnyArray, Tree


class Weighed(NamedTuple):
    """Each field has a first axis of lanes."""

    log_terms: AnyArray  # (lanes, terms); their differences keep what their sum would round away
    failed_at: AnyArray  # the time at which a filter died, or -1
    found: Tree  # whatever `paths` needs


class Likelihood(trees.Node, ABC):
    target: ModelTarget
    is_exact = False  # if so, `paths` draws a new one each time

    @abstractmethod
    def weigh(self, key: Array, thetas: Theta, reference: Tree = None) -> Weighed:
        """At each lane of `thetas`. A `reference` is the path that goes with the first lane."""

    @abstractmethod
    def paths(self, key: Array, thetas: Theta, found: Tree) -> tuple[Tree, Array, Array]:
        """A path for each of some lanes, the times at which any is new, and a time that failed."""

    def __call__(self, key: Array, theta: Theta) -> tuple[Array, Tree]:
        """log p(y | θ), constants included, and a path."""
        weigh_key, path_key = jax.random.split(key)
        terms, _, found = self.weigh(weigh_key, thetas := trees.repeat(theta, 1))
        return jnp.sum(terms), trees.take(self.paths(path_key, thetas, found)[0], 0)


def lanes_of(thetas: Theta) -> int:
    return max(map(len, thetas.values()), default=1)
