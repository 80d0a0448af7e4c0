"""Finding the posterior of θ from a poor start, by an evolution strategy on Laplace's evidence.

This is CMA-ES (Hansen and Ostermeier, 2001), which needs no gradients and is blind to scale. It
ranks by importance weight, not by density, so that it settles at the posterior's width.
"""

from typing import NamedTuple

import numpy as np

from pgjax.engine.laplace import probe
from pgjax.engine.start import Start
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget

POPULATION = 32
_MOST_GENERATIONS = 300
_PATIENCE = 6


class Peak(NamedTuple):
    centre: np.ndarray
    factor: np.ndarray  # of the covariance
    mode: np.ndarray  # of the path, near the centre
    log_evidence: float
    theta: Theta  # for the values of the discrete parameters

    def distance(self, z: np.ndarray) -> float:
        """In standard deviations per coordinate."""
        return float(np.sqrt(np.mean(np.linalg.solve(self.factor, z - self.centre) ** 2)))


def climb(
    rng: np.random.Generator,
    model: ModelTarget,
    start: Start,
    spread: np.ndarray,
    known: list[Peak],
) -> Peak | None:
    """The peak that `start` leads to; None if that is one already `known`, or there is none."""
    assert start.coordinates is not None
    centre, size = start.z.astype(float), len(start.z)
    first = probe(model, start.theta, np.tile(centre, (POPULATION, 1)), start.coordinates, 12)
    mode, best, stalled = first.mode[0], float(first.log_evidence[0]), 0
    strategy = _Strategy(centre, np.diag(spread.astype(float)))
    level = median = -np.inf
    for _ in range(_MOST_GENERATIONS if size else 0):
        half = rng.standard_normal((POPULATION // 2, size))
        noise = np.concatenate([half, -half])
        # The modes of a wide population lie far from the last one, and take more steps to reach.
        newton_steps = 2 if best - median < 20 + size else 5
        found = probe(model, start.theta, strategy.points(noise), mode, newton_steps)
        evidence = found.log_evidence.astype(float)
        if np.isfinite(evidence).sum() < POPULATION // 4:
            strategy.factor *= 0.3
            continue
        strategy.update(noise, evidence + 0.5 * (noise**2).sum(1))
        mode, best, median = found.mode[evidence.argmax()], evidence.max(), np.median(evidence)
        if any(peak.distance(strategy.centre) < 3 for peak in known):
            return None
        stalled, level = (0, median) if median > level + 1 else (stalled + 1, level)
        if stalled >= _PATIENCE and best - median < size + 2:
            break
        if stalled >= 3 * _PATIENCE and any(best < peak.log_evidence - 20 for peak in known):
            return None
    return (
        Peak(strategy.centre, strategy.factor, mode, best, start.theta)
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
