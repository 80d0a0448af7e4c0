"""Measuring how well a Gaussian twist fits a model, by Laplace's approximation."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pgjax import trees
from pgjax.adaptation.initialisation import Point
from pgjax.adaptation.landscapes import POPULATION, LaplaceLandscape, Survey, laplace, survey
from pgjax.adaptation.search import NEGLIGIBLE, Mode, find_modes
from pgjax.model.program import Derived, Recursion
from pgjax.model.target import ModelTarget
from pgjax.samplers.protocol import Start
from pgjax.trees import Tree
from pgjax.twisting.anchor import following, still_anchor

_BEGINNING = 2048  # times
_NEIGHBOURS = 2  # on each side of a time


def only_mode(rng: np.random.Generator, target: ModelTarget, points: list[Point]) -> Mode | None:
    """That of the posterior of θ; None if there are several, or none."""
    factor = np.diag(0.1 * points[0].prior_scale)
    if target.length >= 4 * _BEGINNING and not target.layout.is_panel and len(factor):
        # Starts from the posterior given the beginning stay far apart in what the rest informs.
        program: Any = _Beginning(target.program)
        short = [point._replace(coordinates=point.coordinates[:_BEGINNING]) for point in points]
        if modes := _modes(rng, ModelTarget(target.data, program), short, factor):
            z = (mode.draw(rng) for mode in cycle(modes))
            points, factor = [point._replace(z=next(z)) for point in points], 0.5 * modes[0].factor
    modes = _modes(rng, target, points, factor)
    return None if not modes or any(_apart(target, modes[0], m) for m in modes[1:]) else modes[0]


def _modes(rng: Any, target: ModelTarget, points: list[Point], factor: np.ndarray) -> list[Mode]:
    each = (LaplaceLandscape(target, point.theta, point.z, point.coordinates) for point in points)
    return find_modes(rng, each, factor)


@dataclass(frozen=True)
class _Beginning(Derived):
    def __call__(self, data: Tree) -> Recursion:
        recursion = self.base(data)
        return recursion._replace(rows=trees.take(recursion.rows, slice(_BEGINNING)))


def _apart(target: ModelTarget, first: Mode, second: Mode) -> bool:
    """Whether a valley lies between two modes, rather than one long ridge."""
    line = np.linspace(first.centre, second.centre, POPULATION)
    likelihood = laplace(target, np.linspace(first.path, second.path, POPULATION), 15)
    heights = survey(likelihood, second.theta, line).log_density
    return bool(heights.min() < min(heights[0], heights[-1]) - NEGLIGIBLE)


class TwistTrial:
    """Draws from the twist at one `mode`. `variances` are those of each time's log weight."""

    def __init__(self, rng: np.random.Generator, target: ModelTarget, mode: Mode) -> None:
        self._rng, self._target, self._mode = rng, target, mode
        self._noise = self._paired(mode.path.shape)
        first = self._survey(mode.path, 4, self._noise)
        self._path, self._sd = first.found.mode[0], first.found.coordinates.std(0)
        self.theta, self._potentials = trees.on_host(first.theta, 0), first.found.log_potentials
        with np.errstate(invalid="ignore", over="ignore"):
            self.variances = self._potentials.var(0) + 0 * first.log_density.sum()

    def tail_excess(self) -> np.ndarray:
        """By time. Weights that grow on both sides mean heavier tails than the twist visits."""
        far = self._survey(self._path, 0, 3 * self._noise).found.log_potentials
        with np.errstate(invalid="ignore", over="ignore"):
            return far.mean(0) - self._potentials.mean(0)

    def other_modes(self, paths: Sequence[np.ndarray]) -> np.ndarray:
        """By lane and time, whether Newton's steps end elsewhere: from `paths`, then from afar."""
        reach = self._rng.choice([1.0, 3.0], (POPULATION, 1, 1)) * (
            self._path.std(0) + 2 * self._sd
        )
        starts = self._path + reach * self._noise
        starts[: len(paths)] = np.reshape(paths, (-1, *self._path.shape))
        found = self._survey(starts, 16, 0 * self._noise).found
        # A path that still moves crosses its last position here and there, so neighbours must rest.
        at_rest = (np.abs(found.coordinates - found.mode) < 0.1 * self._sd).all(-1)
        padded = np.pad(at_rest, [(0, 0), (_NEIGHBOURS, _NEIGHBOURS)], constant_values=True)
        settled = sliding_window_view(padded, 2 * _NEIGHBOURS + 1, axis=1).all(-1)
        return settled & (np.abs(found.mode - self._path) > 3 * self._sd).any(-1)

    def here(self, chains: Start) -> Start:
        """`chains`, with the mode and an anchor at it."""
        path = self._path if np.isfinite(self._path).all() else self._mode.path
        return chains._replace(modes=[self._mode], anchor=still_anchor(path, self._mode.centre))

    def around(self, count: int) -> Start | None:
        """Chains drawn from the approximation, and an anchor that follows θ; None if most fail."""
        centre, factor = self._mode[:2]
        offsets = self._paired(centre.shape) @ factor.T
        drawn = self._survey(self._path, 4, self._noise, offsets)
        usable = np.isfinite(drawn.log_density) & np.isfinite(drawn.found.log_potentials).all(1)
        if usable.sum() < POPULATION // 2:
            return None
        anchor = still_anchor(self._path, centre)
        anchor = following(anchor, offsets[usable], drawn.found.mode[usable])
        lanes = np.resize(np.flatnonzero(usable), count)
        theta, path, z = trees.on_host((drawn.theta, drawn.found.path, centre + offsets), lanes)
        return Start(theta, path, z, np.linalg.norm(factor, axis=1), [self._mode], anchor)

    def _survey(
        self, starts: np.ndarray, steps: int, noise: np.ndarray, offsets: Any = 0
    ) -> Survey:
        z = np.tile(self._mode.centre, (POPULATION, 1)) + offsets
        return survey(laplace(self._target, starts, steps, noise), self._mode.theta, z)

    def _paired(self, shape: tuple[int, ...]) -> np.ndarray:
        half = self._rng.standard_normal((POPULATION // 2, *shape), np.float32)
        return np.concatenate([half, -half])
