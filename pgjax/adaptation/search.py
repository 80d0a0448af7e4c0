"""Finding the posterior of θ from a poor start, by an evolution strategy on its density.

This is CMA-ES (Hansen and Ostermeier, 2001), which needs no gradients and is blind to scale. It
ranks by importance weight, not by density, so that it settles at the posterior's width.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from pgjax.adaptation.landscapes import POPULATION, Landscape
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import AnyArray

_MOST_GENERATIONS = 300
_PATIENCE, _DOUBTING = 6, 2
MOST_MODES, _SEARCHES_PER_MODE = 8, 7
NEGLIGIBLE = 8.0  # a mode this far below the best, in log density, holds no mass that matters


class Mode(NamedTuple):
    centre: np.ndarray
    factor: np.ndarray  # of the covariance
    path: AnyArray  # the most probable one near the centre, if the landscape has any
    log_density: float
    theta: Theta  # for the values of the discrete parameters
    anchor: Any = None  # of a twist at this mode, once one is fitted
    spread: AnyArray = None  # of the path under that twist

    @property
    def log_mass(self) -> float:
        return self.log_density + np.linalg.slogdet(self.factor)[1]

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        return self.centre + self.factor @ rng.standard_normal(len(self.centre))

    def distance(self, z: np.ndarray) -> float:
        """In standard deviations per coordinate."""
        return float(np.sqrt(np.mean(np.linalg.solve(self.factor, z - self.centre) ** 2)))


def find_modes(
    rng: np.random.Generator, landscapes: Iterable[Landscape], factor: np.ndarray, least: int
) -> list[Mode]:
    """The modes that hold mass, largest first. `factor` gives the spread of the first points.

    There are at `least` so many searches, and more while they keep finding modes: the more there
    are, the less often a search meets the last one. They end past `MOST_MODES`. Far starts may all
    fail, so a mode that only one search has reached is doubted for a while.
    """
    found, reached, kept, in_vain = [], [], [], 0
    for count, landscape in enumerate(landscapes, 1):
        if mode := _climb(rng, landscape, factor, found):
            found += [mode] * (id(mode) not in reached)
            reached.append(id(mode))
        before, kept = len(kept), massive(found)
        in_vain = 0 if len(kept) > before else in_vain + 1
        enough = count >= least and in_vain >= _SEARCHES_PER_MODE * (len(kept) - 1)
        confirmed = sum(reached.count(id(own)) for own in kept) > 1
        enough &= confirmed or count >= _DOUBTING * least
        if enough or len(kept) > MOST_MODES or not len(factor):
            break
    return kept


def massive(modes: list[Mode]) -> list[Mode]:
    modes = sorted(modes, key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - NEGLIGIBLE]


def _climb(
    rng: np.random.Generator, landscape: Landscape, factor: np.ndarray, known: list[Mode]
) -> Mode | None:
    """The mode that the start leads to; possibly one already `known`; None if there is none."""
    strategy, size = _Strategy(landscape.start.astype(float), factor.astype(float)), len(factor)
    best, stalled = (
        float(landscape.heights(rng, np.tile(strategy.centre, (POPULATION, 1)), False).max()),
        0,
    )
    level = median = -np.inf
    for _ in range(_MOST_GENERATIONS if size else 0):
        half = rng.standard_normal((POPULATION // 2, size))
        noise = np.concatenate([half, -half])
        heights = landscape.heights(rng, strategy.points(noise), best - median >= 20 + size)
        if np.isfinite(heights).sum() < POPULATION // 4:
            strategy.factor *= 0.3
            if (stalled := stalled + 1) > 3 * _PATIENCE:
                break
            continue
        strategy.update(noise, heights + 0.5 * (noise**2).sum(1))
        best, median = heights.max(), np.median(heights)
        for mode in known:
            if mode.distance(strategy.centre) < 3:
                return mode
        stalled, level = (0, median) if median > level + 1 else (stalled + 1, level)
        if stalled >= _PATIENCE and best - median < size + 2:
            break
        if stalled >= 3 * _PATIENCE and any(best < mode.log_density - 20 for mode in known):
            return None
        if stalled >= 3 * _PATIENCE and landscape.is_noisy:
            break
    return (
        Mode(strategy.centre, strategy.factor, landscape.path, best, landscape.theta)
        if np.isfinite(best)
        else None
    )


class _Strategy:
    """A Gaussian search distribution, with Hansen's default rates."""

    def __init__(self, centre: np.ndarray, factor: np.ndarray) -> None:
        self.centre, self.factor, self._path = centre, factor, np.zeros_like(centre)
        self._weights = np.log(POPULATION / 2 + 0.5) - np.log(np.arange(1, POPULATION // 2 + 1))
        self._weights /= self._weights.sum()

    def points(self, noise: np.ndarray) -> np.ndarray:
        return self.centre + noise @ self.factor.T

    def update(self, noise: np.ndarray, fitness: np.ndarray) -> None:
        size, weights = len(self.centre), self._weights
        order, mass = np.argsort(-fitness), 1 / (weights**2).sum()
        good, bad = noise[order[: len(weights)]], noise[order[::-1][: len(weights)]]
        shift = weights @ good
        self.centre = self.centre + self.factor @ shift

        memory = (mass + 2) / (size + mass + 5)
        self._path = (1 - memory) * self._path + np.sqrt(memory * (2 - memory) * mass) * shift
        growth = max(np.linalg.norm(self._path) / np.sqrt(size) - 1, 0) * memory / (1 + memory)
        rate = min(3 * mass / ((size + 2) ** 2 + mass), 0.5)
        change = (good.T * weights) @ good - (bad.T * weights) @ bad
        values, vectors = np.linalg.eigh(rate * change / 2)
        self.factor = self.factor @ (vectors * np.exp(values + min(growth, 1))) @ vectors.T
