"""Finding the posterior of θ from a poor start, by an evolution strategy on its evidence.

This is CMA-ES (Hansen and Ostermeier, 2001), which needs no gradients and is blind to scale. It
ranks by importance weight, not by density, so that it settles at the posterior's width.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, Protocol

import jax
import numpy as np

from pgjax.numerics.trees import AnyArray, Tree
from pgjax.targets.feynman_kac import Theta

POPULATION = 32
_MOST_GENERATIONS = 300
_PATIENCE = 6
NEGLIGIBLE = 8.0  # a peak this far below the best, in log evidence, holds no mass that matters


Recall = Callable[[Tree, Callable[[], Tree]], Tree]
_RECALL: ContextVar[Recall] = ContextVar("recall", default=lambda _, evaluate: evaluate())


def recalled(question: Tree, evaluate: Callable[[], Tree]) -> Tree:
    """`evaluate()`, unless a killed run has left its result. `question` holds its inputs.

    The result is made of arrays, dicts and sequences, and a sequence may come back as a list.
    `evaluate` must draw from no generator, as a replay would not.
    """

    def in_order() -> Tree:  # sums round by the order in memory, which a file does not keep
        return jax.tree.map(lambda a: np.asarray(a, order="C"), evaluate())

    return _RECALL.get()(question, in_order)


@contextlib.contextmanager
def recalling(recall: Recall) -> Iterator[None]:
    """Within this, `recall(question, evaluate)` answers for `recalled`."""
    token = _RECALL.set(recall)
    try:
        yield
    finally:
        _RECALL.reset(token)


class Peak(NamedTuple):
    centre: np.ndarray
    factor: np.ndarray  # of the covariance
    mode: AnyArray  # of the path near the centre, if the landscape has one
    log_evidence: float
    theta: Theta  # for the values of the discrete parameters

    def distance(self, z: np.ndarray) -> float:
        """In standard deviations per coordinate."""
        return float(np.sqrt(np.mean(np.linalg.solve(self.factor, z - self.centre) ** 2)))


class Landscape(Protocol):
    """An approximation of the log posterior density of z, explored from one start."""

    start: np.ndarray
    theta: Theta
    mode: AnyArray
    is_noisy: bool

    def heights(self, z: np.ndarray, far_apart: bool) -> np.ndarray: ...


def find_peaks(
    rng: np.random.Generator, landscapes: Iterable[Landscape], factor: np.ndarray
) -> list[Peak]:
    """The peaks that hold mass, highest first. `factor` gives the spread of the first points."""
    found: list[Peak] = []
    for landscape in landscapes:
        if peak := _climb(rng, landscape, factor, found):
            found.append(peak)
        if len(factor) == 0:
            break

    def mass(peak: Peak) -> float:
        return peak.log_evidence + np.linalg.slogdet(peak.factor)[1]

    found.sort(key=mass, reverse=True)
    return [peak for peak in found if mass(peak) > mass(found[0]) - NEGLIGIBLE]


def _climb(
    rng: np.random.Generator, landscape: Landscape, factor: np.ndarray, known: list[Peak]
) -> Peak | None:
    """The peak that the start leads to; None if that is one already `known`, or there is none."""
    strategy, size = _Strategy(landscape.start.astype(float), factor.astype(float)), len(factor)
    best, stalled = (
        float(landscape.heights(np.tile(strategy.centre, (POPULATION, 1)), False).max()),
        0,
    )
    level = median = -np.inf
    for _ in range(_MOST_GENERATIONS if size else 0):
        half = rng.standard_normal((POPULATION // 2, size))
        noise = np.concatenate([half, -half])
        evidence = landscape.heights(strategy.points(noise), best - median >= 20 + size)
        if np.isfinite(evidence).sum() < POPULATION // 4:
            strategy.factor *= 0.3
            continue
        strategy.update(noise, evidence + 0.5 * (noise**2).sum(1))
        best, median = evidence.max(), np.median(evidence)
        if any(peak.distance(strategy.centre) < 3 for peak in known):
            return None
        stalled, level = (0, median) if median > level + 1 else (stalled + 1, level)
        if stalled >= _PATIENCE and best - median < size + 2:
            break
        if stalled >= 3 * _PATIENCE and any(best < peak.log_evidence - 20 for peak in known):
            return None
        if stalled >= 3 * _PATIENCE and landscape.is_noisy:
            break
    return (
        Peak(strategy.centre, strategy.factor, landscape.mode, best, landscape.theta)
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
