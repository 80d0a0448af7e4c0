"""Measuring what a Kalman filter can do for a model: how it rounds, and how well it guides."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax import trees
from pgjax._xla.compiler import compiled
from pgjax.adaptation.initialisation import MOST_STARTS, Point
from pgjax.adaptation.landscapes import POPULATION, Landscape, Survey, survey
from pgjax.adaptation.recall import recalled
from pgjax.adaptation.search import Mode, find_modes
from pgjax.likelihoods.guided_kalman import GuidedKalman, log_density_of_signal, signal_steps
from pgjax.likelihoods.kalman import Kalman
from pgjax.model.target import ModelTarget
from pgjax.numerics.noise import Source
from pgjax.samplers.protocol import Start
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import AnyArray, Tree

_SIZES = 2.0 ** (np.arange(-32, 161) / 8)
_GRID = np.concatenate([-_SIZES[::-1], [0], _SIZES])  # of a signal
_NEAR, _PLAUSIBLE = 0.3, 50.0  # falls in the log density of one time's observations


def smoothed(
    rng: np.random.Generator, target: ModelTarget, chains: Start
) -> tuple[Start, np.ndarray]:
    """`chains` with their linear parts drawn anew, and the worst of `KalmanFilter.rounding`."""
    each = [
        jax.device_get(
            _smoothed(np.uint32(rng.integers(2**32)), target, *trees.on_host(chains[:2], k))
        )
        for k in range(min(len(chains.z), MOST_STARTS))
    ]
    paths, errors = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    turn = np.arange(len(chains.z)) % len(each)
    theta, z, paths = trees.on_host((chains.theta, chains.z, paths), turn)
    return chains._replace(theta=theta, path=paths, z=z), errors.max(0)


@compiled()
def _smoothed(seed: Array, target: ModelTarget, theta: Theta, path: Tree) -> tuple[Tree, Array]:
    steps, kalman = Kalman(target, True, path).at(theta, "wide")
    gains = kalman.filtered().gains
    path = kalman.drawn_path(steps, gains, Source(jax.random.key(seed)))
    return path, kalman.rounding(gains)


def likeliest_signal(target: ModelTarget, theta: Theta) -> np.ndarray | None:
    """For each time, a signal that explains it alone; None unless its log density is concave.

    A concave one leaves the path a single mode, so that one anchor serves.
    """
    signal, is_concave = jax.device_get(_likeliest_signal(target, theta))
    return signal if is_concave and signal.size else None


@compiled()
def _likeliest_signal(target: ModelTarget, theta: Theta) -> tuple[Array, Array]:
    steps = signal_steps(target, theta)
    size = len(steps.system().reads)

    def one(now: Any) -> tuple[Array, Array]:
        density = jax.value_and_grad(partial(log_density_of_signal, steps, now))
        heights, slopes = jax.vmap(lambda a: density(jnp.full(size, a)))(grid := jnp.asarray(_GRID))
        usable = jnp.isfinite(heights + slopes.sum(1))
        falls = jnp.where(usable, heights, -jnp.inf).max() - heights
        counted = usable & (falls < _PLAUSIBLE)
        margin = 1e-3 * (jnp.abs(slopes[1:]) + jnp.abs(slopes[:-1]) + 1e-2)
        rises = (slopes[1:] > slopes[:-1] + margin).any(1) & counted[1:] & counted[:-1]
        # Each coordinate stops where its own slope ends or turns, going out from zero.
        ends = (jnp.abs(slopes) < _NEAR / (1 + jnp.abs(grid))[:, None]) | (
            slopes * grid[:, None] < 0
        )
        nearest = jnp.where(ends & usable[:, None], jnp.abs(grid)[:, None], jnp.inf)
        outward = slopes[len(_SIZES)] * grid[:, None] >= 0
        chosen = jnp.where(outward, nearest, jnp.inf)
        return jnp.where(jnp.isfinite(chosen.min(0)), grid[chosen.argmin(0)], 0.0), ~rises.any()

    signal, is_concave = lax.map(one, steps.rows)
    return signal, is_concave.all()


class Guide(NamedTuple):
    """The best anchor of `GuidedKalman` for some modes, and how good that is."""

    chains: Start
    variance: float  # of log Ẑ, at the worst of the modes
    flattening: float  # the usual curvature at four times the spread, over that at the spread
    rounding: np.ndarray


class GuideTrial:
    def __init__(self, target: ModelTarget, signal: np.ndarray, diffuse: bool) -> None:
        self._target, self._signal, self._diffuse = target, signal, diffuse
        self._spread = (0.02 * np.maximum(np.abs(signal), 1)).astype(signal.dtype)

    def likelihood(self, anchor: AnyArray, spread: AnyArray = None) -> GuidedKalman:
        """Without a spread, Laplace's approximation."""
        reach = np.float32(spread is not None)
        spread = self._spread if spread is None else spread
        return GuidedKalman(self._target, anchor, spread, self._diffuse, reach)

    def rounding(self, point: Point) -> np.ndarray:
        z = np.tile(point.z, (POPULATION, 1))
        return survey(self.likelihood(self._signal), point.theta, z).found.rounding[0]

    def modes(self, rng: np.random.Generator, points: Iterator[Point], least: int) -> list[Mode]:
        first = next(points)
        each = (
            _SignalLandscape(self, p.theta, p.z, self._signal)
            for own in ([first], points)
            for p in own
        )
        return find_modes(rng, each, np.diag(0.2 * first.prior_scale), least)

    def at(self, rng: np.random.Generator, modes: Sequence[Mode], count: int) -> Guide:
        anchor, spread = modes[0].path, self._spread

        def drawn(mode: Mode, width: int = 1) -> Survey:
            z, seed = np.tile(mode.centre, (POPULATION, 1)), int(rng.integers(2**32))
            return survey(self.likelihood(anchor, width * spread), mode.theta, z, seed)

        squares = []
        for _ in range(6):
            found = drawn(modes[0]).found
            squares.append(np.mean(found.deviation**2, 0))
            anchor, spread = found.mean[0], np.sqrt(np.mean(squares[-4:], 0)) + 1e-3 * self._spread
        each = [[drawn(mode) for _ in range(2)] for mode in modes]
        with np.errstate(invalid="ignore"):
            variance = np.max([np.var([s.log_density for s in own], dtype=float) for own in each])
        turn = np.arange(count) % len(modes)
        theta, found = trees.on_host(
            jax.tree.map(lambda *a: np.stack(a), *((s.theta, s.found) for s, _ in each)),
            (turn, np.arange(count) % POPULATION),
        )
        path = jax.device_get(_paths(self.likelihood(anchor, spread), theta, found))
        z, scale = (
            np.array([mode.centre for mode in modes])[turn],
            np.linalg.norm(modes[0].factor, axis=1),
        )
        chains = Start(theta, path, z, scale, modes, signal=(anchor, spread))
        near, far = found.curvature[0], drawn(modes[0], 4).found.curvature[0]
        ratios = [
            np.median(f[n > 0] / n[n > 0]) for n, f in zip(near.T, far.T, strict=True) if n.any()
        ]
        return Guide(chains, float(variance), min(ratios, default=1.0), found.rounding.max(0))


def guide_at(
    rng: np.random.Generator, target: ModelTarget, theta: Theta, z: np.ndarray
) -> GuidedKalman | None:
    """One that is anchored at the unconstrained `z`; None unless the observations are concave."""
    if (anchor := likeliest_signal(target, theta)) is None:
        return None
    trial, spread = GuideTrial(target, anchor, True), None
    for _ in range(2):
        anchor, spread = trial.at(
            rng, [Mode(z, np.eye(len(z)), anchor, 0.0, theta)], 1
        ).chains.signal
    return trial.likelihood(anchor, spread) if np.isfinite(anchor).all() else None


@compiled()
def _paths(likelihood: GuidedKalman, thetas: Theta, found: Tree) -> Tree:
    return likelihood.paths(jax.random.key(0), thetas, found)[0]


class _SignalLandscape(Landscape):
    """Each evaluation takes one Newton step from the signal of the last one's best lane."""

    def __init__(self, trial: GuideTrial, theta: Theta, start: np.ndarray, signal: Any) -> None:
        super().__init__(trial.likelihood(signal), theta, start)
        self.path, self._trial, self._steps = signal, trial, 4

    def heights(self, rng: np.random.Generator, z: np.ndarray, far_apart: bool) -> np.ndarray:
        def evaluate() -> tuple[np.ndarray, np.ndarray]:
            made = survey(self._trial.likelihood(self.path), self.theta, z)
            return made.log_density, made.found.mean[made.log_density.argmax()]

        heights = np.zeros(0)
        for step in range(self._steps):
            heights, signal = recalled((self.theta, z, step), evaluate)
            self.path = signal if np.isfinite(heights).any() else self.path
        self._steps = 1
        return heights.astype(float)
