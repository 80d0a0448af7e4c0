"""Finding the posterior of a model of counts, and measuring what its samplers can do there."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax import trees
from pgjax._xla.compiler import compiled
from pgjax.adaptation.initialisation import Point
from pgjax.adaptation.landscapes import POPULATION, Landscape, survey
from pgjax.adaptation.recall import recalled
from pgjax.adaptation.search import Mode, find_modes
from pgjax.likelihoods.tilted_filter import RelaxedLikelihood, TiltedFilter
from pgjax.likelihoods.truncated import Truncated
from pgjax.model.target import ModelTarget
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import Tree
from pgjax.twisting.relaxed import expected_course


def relaxed_modes(
    rng: np.random.Generator, target: ModelTarget, points: Iterator[Point], least: int
) -> list[Mode]:
    """Those of Laplace's approximation with real-valued counts. Their paths are courses."""
    first = next(points)
    each = (_RelaxedLandscape(target, point) for point in itertools.chain([first], points))
    return find_modes(rng, each, np.diag(0.2 * first.prior_scale), least)


class _RelaxedLandscape(Landscape):
    """Each evaluation starts its Gauss-Newton steps from the course of the last one's best lane."""

    def __init__(self, target: ModelTarget, point: Point) -> None:
        self.path, self._is_fresh = expected_course(target, point.theta), True
        super().__init__(RelaxedLikelihood(target, self.path, np.int32(0)), point.theta, point.z)

    def heights(self, rng: np.random.Generator, z: np.ndarray, far_apart: bool) -> np.ndarray:
        steps = np.int32(12 if self._is_fresh else 3 if far_apart else 2)

        def evaluate() -> Tree:
            made = survey(
                RelaxedLikelihood(self.likelihood.target, self.path, steps), self.theta, z
            )
            return made.log_density, trees.on_host(made.found, made.log_density.argmax())

        (heights, course), self._is_fresh = recalled((self.theta, z, steps), evaluate), False
        self.path = course if np.isfinite(heights).any() else self.path
        return heights.astype(float)


def tilted_filter(target: ModelTarget, modes: Sequence[Mode], size: int) -> TiltedFilter:
    """For a population whose lanes take the `modes` in turn."""
    lanes = np.arange(POPULATION, dtype=np.int32) % len(modes)
    anchors = jax.tree.map(lambda *fields: np.stack(fields), *(mode.path for mode in modes))
    return TiltedFilter(target, size, anchors=anchors, modes=lanes)


class Reach(NamedTuple):
    theta: Theta  # these have a first axis of lanes
    path: Tree
    z: np.ndarray
    largest: int  # count on any of the paths


def reach(rng: np.random.Generator, likelihood: Truncated, theta: Theta, z: np.ndarray) -> Reach:
    """Paths at those of a population `z` that the data allow."""
    thetas, heights, *_ = survey(likelihood, theta, z)
    paths, largest = jax.device_get(_paths(np.uint32(rng.integers(2**32)), likelihood, thetas))
    usable = np.isfinite(heights)
    thetas, paths, z = trees.on_host((thetas, paths, z), usable)
    return Reach(thetas, paths, z, largest[usable].max(initial=0))


@compiled()
def _paths(seed: Array, likelihood: Truncated, thetas: Theta) -> tuple[Tree, Array]:
    paths = likelihood.paths(jax.random.key(seed), thetas, None)[0]
    return paths, jnp.asarray(jax.vmap(likelihood.largest)(thetas, paths))
