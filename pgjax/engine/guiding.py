"""Deciding whether a guide helps, and giving it its first anchor."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pgjax.engine.laplace import LaplaceLandscape, Probe, probe
from pgjax.engine.search import NEGLIGIBLE, POPULATION, Peak, find_peaks
from pgjax.engine.start import Start
from pgjax.numerics import trees
from pgjax.numerics.trees import Tree
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.guided import Anchor
from pgjax.targets.model import ModelTarget
from pgjax.targets.program import Derived, Recursion

_WORST_VARIANCE = 2.0  # of a step's log weight, past which a guide is no better than none
_BLOCK_VARIANCE = 0.25  # of a block's log weight
_TAIL_EXCESS = 1.0  # in the mean log weight of a step, at three times the usual noise
_BEGINNING = 2048  # times
_NEIGHBOURS = 2  # on each side of a time
_STRIDES = (32, 12, 4, 1)


class Verdict(NamedTuple):
    anchor: Anchor
    stride: int
    alone: bool  # whether the guide needs no plain sweep beside it
    draws: Tree = None  # a `Probe` of θ and the path, from the approximation


def only_peak(
    rng: np.random.Generator, model: ModelTarget, starts: list[Start], spread: np.ndarray
) -> Peak | None:
    """The peak of the posterior of θ; None if there are several, or none."""
    factor = np.diag(spread)
    if model.length >= 4 * _BEGINNING and not model.layout.is_panel:
        starts, factor = _nearer(rng, model, starts, factor)
    peaks = _peaks(rng, model, starts, factor)
    several = any(_apart(model, peaks[0], peak) for peak in peaks[1:])
    return None if several or not peaks else peaks[0]


def _peaks(
    rng: np.random.Generator, model: ModelTarget, starts: list[Start], factor: np.ndarray
) -> list[Peak]:
    return find_peaks(rng, (LaplaceLandscape(model, start) for start in starts), factor)


def _nearer(
    rng: np.random.Generator, model: ModelTarget, starts: list[Start], factor: np.ndarray
) -> tuple[list[Start], np.ndarray]:
    """Starts drawn from the posterior given the beginning of a long series, and their spread.

    They stay far apart in whatever only the rest of the series informs.
    """
    program: Any = _Beginning(model.program)
    short = [start._replace(coordinates=start.coordinates[:_BEGINNING]) for start in starts]
    peaks = _peaks(rng, ModelTarget(model.data, program), short, factor) if len(factor) else []
    if not peaks:
        return starts, factor
    z = (peak.centre + peak.factor @ rng.standard_normal(len(factor)) for peak in cycle(peaks))
    return [start._replace(z=next(z)) for start in starts], 0.5 * peaks[0].factor


@dataclass(frozen=True)
class _Beginning(Derived):
    def __call__(self, data: Tree) -> Recursion:
        recursion = self.base(data)
        return recursion._replace(rows=trees.take(recursion.rows, slice(_BEGINNING)))


def _apart(model: ModelTarget, first: Peak, second: Peak) -> bool:
    """Whether a valley lies between two peaks, rather than one long ridge."""
    line = np.linspace(first.centre, second.centre, POPULATION)
    anchors = np.linspace(first.mode, second.mode, POPULATION)
    heights = probe(model, second.theta, line, anchors, 15).log_evidence
    return bool(heights.min() < min(heights[0], heights[-1]) - NEGLIGIBLE)


def judge(
    rng: np.random.Generator,
    model: ModelTarget,
    peak: Peak,
    filtered_paths: Callable[[Theta], list[np.ndarray]],
    anchor: Anchor | None,
) -> Verdict | None:
    """Try the guide at `peak`; None if it cannot help. Without an `anchor`, one is fitted."""

    def at_centre(anchors: np.ndarray, newton_steps: int, noise: np.ndarray) -> Probe:
        z = np.tile(peak.centre, (POPULATION, 1))
        return probe(model, peak.theta, z, anchors, newton_steps, noise)

    noise = _mirrored(rng.standard_normal((POPULATION // 2, *peak.mode.shape), np.float32))
    here = at_centre(peak.mode, 4, noise)
    mode, sd = here.mode[0], here.coordinates.std(0)
    with np.errstate(invalid="ignore", over="ignore"):
        variances = np.fmin(here.log_potentials.var(0), 10 * _WORST_VARIANCE)
        # Weights that grow on both sides mean heavier tails than the guide would ever visit.
        far = at_centre(mode, 0, 3 * noise).log_potentials
        heavy_tailed = (far.mean(0) - here.log_potentials.mean(0) > _TAIL_EXCESS).any()
    if not (np.isfinite(here.log_evidence).all() and variances.mean() < _WORST_VARIANCE):
        return None

    # Look for other modes of the path, from plain filters' paths and from far and wide.
    paths = filtered_paths(trees.on_host(here.theta, 0))
    anchors = mode + rng.choice([1.0, 3.0], (POPULATION, 1, 1)) * (mode.std(0) + 2 * sd) * noise
    for lane, path in enumerate(paths):
        anchors[lane] = path
    others = at_centre(anchors, 16, 0 * noise)
    elsewhere = _settled(others, sd) & (np.abs(others.mode - mode) > 3 * sd).any(-1)
    if paths and elsewhere[: len(paths)].mean() > 0.05:
        return None

    offsets = _mirrored(rng.standard_normal((POPULATION // 2, len(peak.centre))) @ peak.factor.T)
    draws = here if anchor else probe(model, peak.theta, peak.centre + offsets, mode, 4, noise)
    usable = np.isfinite(draws.log_evidence) & np.isfinite(draws.log_potentials).all(1)
    if usable.sum() < POPULATION // 2:
        return None
    draws = trees.on_host(draws, usable)
    if anchor is None:
        slope = np.einsum("jl,ltd->tjd", np.linalg.pinv(offsets[usable], 1e-9), draws.mode - mode)
        anchor = Anchor(mode, slope.astype(mode.dtype), peak.centre.astype(mode.dtype))
    usual = np.fmin(variances, _BLOCK_VARIANCE).mean()  # one bad time spoils only its own block
    stride = next(k for k in _STRIDES if k == 1 or k * usual < _BLOCK_VARIANCE)
    return Verdict(anchor, stride, not (heavy_tailed or elsewhere.any()), draws)


def _settled(found: Probe, sd: np.ndarray) -> np.ndarray:
    """By lane and time, whether Newton's steps have ended there.

    A path that still moves crosses its last position here and there, so neighbours must rest too.
    """
    at_rest = (np.abs(found.coordinates - found.mode) < 0.1 * sd).all(-1)
    padded = np.pad(at_rest, [(0, 0), (_NEIGHBOURS, _NEIGHBOURS)], constant_values=True)
    return sliding_window_view(padded, 2 * _NEIGHBOURS + 1, axis=1).all(-1)


def _mirrored(half: np.ndarray) -> np.ndarray:
    return np.concatenate([half, -half])
