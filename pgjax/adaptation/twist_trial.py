"""Measuring how well a Gaussian twist fits a model, by Laplace's approximation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pgjax import trees
from pgjax.adaptation.initialisation import Point
from pgjax.adaptation.landscapes import POPULATION, LaplaceLandscape, Survey, laplace, survey
from pgjax.adaptation.search import Mode, find_modes
from pgjax.model.program import Derived, Recursion
from pgjax.model.target import ModelTarget
from pgjax.samplers.protocol import Start
from pgjax.trees import Tree
from pgjax.twisting.anchor import following, still_anchor

_BEGINNING = 2048  # times
_VALLEY = 4.0  # in log density
_NEIGHBOURS = 2  # on each side of a time


def laplace_modes(
    rng: np.random.Generator, target: ModelTarget, points: Iterator[Point], least: int
) -> list[Mode]:
    """Those of the posterior of θ that a valley parts, from at `least` so many searches."""
    first = next(points)
    points, factor = chain([first], points), np.diag(0.1 * first.prior_scale)
    if target.length >= 4 * _BEGINNING and not target.layout.is_panel and len(factor):
        # Starts from the posterior given the beginning stay far apart in what the rest informs.
        program: Any = _Beginning(target.program)
        short = (point._replace(coordinates=point.coordinates[:_BEGINNING]) for point in points)
        if modes := _modes(rng, ModelTarget(target.data, program), short, factor, least):
            pairs = zip(points, cycle(modes), strict=False)
            points, factor = (p._replace(z=m.draw(rng)) for p, m in pairs), 0.5 * modes[0].factor
            least = max(least // 2, 2 * len(modes))
    distinct: list[Mode] = []
    for mode in _modes(rng, target, points, factor, least):
        distinct += [mode] * all(_apart(target, other, mode) for other in distinct)
    return distinct


def _modes(
    rng: Any, target: ModelTarget, points: Iterator[Point], factor: np.ndarray, least: int
) -> list[Mode]:
    each = (LaplaceLandscape(target, point.theta, point.z, point.coordinates) for point in points)
    return find_modes(rng, each, factor, least)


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
    return bool(heights.min() < min(heights[0], heights[-1]) - _VALLEY)


class TwistTrial:
    """Draws from the twist at one `mode`. `variances` are those of each time's log weight."""

    def __init__(self, rng: np.random.Generator, target: ModelTarget, mode: Mode) -> None:
        self._rng, self._target, self._mode = rng, target, mode
        self._noise = self._paired(mode.path.shape)
        first = self._survey(mode.path, 4, self._noise)
        self._path, self._sd = first.found.mode[0], first.found.coordinates.std(0)
        self._height = first.log_density[0]
        self.theta, self._potentials = trees.on_host(first.theta, 0), first.found.log_potentials
        with np.errstate(invalid="ignore", over="ignore"):
            self.variances = self._potentials.var(0) + 0 * first.log_density.sum()

    def tail_excess(self) -> np.ndarray:
        """By time. Weights that grow on both sides mean heavier tails than the twist visits."""
        far = self._survey(self._path, 0, 3 * self._noise).found.log_potentials
        with np.errstate(invalid="ignore", over="ignore"):
            return far.mean(0) - self._potentials.mean(0)

    def other_modes(self, paths: Sequence[np.ndarray]) -> tuple[np.ndarray, list[Mode]]:
        """Where Newton's steps end elsewhere, by lane and time, and the modes that they end at.

        The first lanes start from `paths`, and the others from afar.
        """
        reach = self._rng.choice([1.0, 3.0], (POPULATION, 1, 1)) * (
            self._path.std(0) + 2 * self._sd
        )
        starts = self._path + reach * self._noise
        starts[: len(paths)] = np.reshape(paths, (-1, *self._path.shape))
        # A path that is slow to move has its other modes at other levels, all of it together.
        shifts = np.array([-2, -1, 1, 2])[:, None, None] * (np.abs(self._path).mean(0) + self._sd)
        starts[-5:] = [-self._path, *(self._path + shifts)]
        _, heights, _, found = self._survey(starts, 16, 0 * self._noise)
        # A path that still moves crosses its last position here and there, so neighbours must rest.
        at_rest = (np.abs(found.coordinates - found.mode) < 0.1 * self._sd).all(-1)
        padded = np.pad(at_rest, [(0, 0), (_NEIGHBOURS, _NEIGHBOURS)], constant_values=True)
        settled = sliding_window_view(padded, 2 * _NEIGHBOURS + 1, axis=1).all(-1)
        modes = [self._mode._replace(path=self._path)]
        for lane in np.argsort(-heights):
            path, height = found.mode[lane], self._mode.log_density + heights[lane] - self._height
            if settled[lane].all() and all(self._differs(path, m.path).any() for m in modes):
                modes.append(self._mode._replace(path=path, log_density=height))
        return settled & self._differs(found.mode, self._path), modes

    def _differs(self, path: np.ndarray, other: np.ndarray) -> np.ndarray:
        return (np.abs(path - other) > 3 * self._sd).any(-1)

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
        mode = self._mode._replace(anchor=anchor, spread=self._sd)
        return Start(theta, path, z, np.linalg.norm(factor, axis=1), [mode], anchor)

    def _survey(
        self, starts: np.ndarray, steps: int, noise: np.ndarray, offsets: Any = 0
    ) -> Survey:
        z = np.tile(self._mode.centre, (POPULATION, 1)) + offsets
        return survey(laplace(self._target, starts, steps, noise), self._mode.theta, z)

    def _paired(self, shape: tuple[int, ...]) -> np.ndarray:
        half = self._rng.standard_normal((POPULATION // 2, *shape), np.float32)
        return np.concatenate([half, -half])
