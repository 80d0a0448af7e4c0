"""Deciding whether a guide helps, and giving it its first anchor."""

from typing import NamedTuple

import jax
import numpy as np

from pgjax.engine.laplace import Probe, probe
from pgjax.engine.search import POPULATION, Peak, climb
from pgjax.engine.start import Start
from pgjax.targets.guided import Anchor
from pgjax.targets.model import ModelTarget

_NEGLIGIBLE = 8.0  # a peak this far below the best, in log evidence, holds no mass that matters
_WORST_VARIANCE = 2.0  # of a step's log weight, past which a guide is no better than none
_BLOCK_VARIANCE = 0.5  # of a block's log weight
_STRIDES = (32, 8, 1)


class Verdict(NamedTuple):
    anchor: Anchor
    stride: int
    alone: bool  # whether the guide needs no plain sweep beside it
    draws: Probe  # of θ and the path, from the approximation


def find_peaks(
    rng: np.random.Generator, model: ModelTarget, starts: list[Start], spread: np.ndarray
) -> list[tuple[Start, Peak]]:
    """The distinct peaks that matter, highest first, each with the start that led to it."""
    found: list[tuple[Start, Peak]] = []
    for start in starts if len(spread) else starts[:1]:
        if peak := climb(rng, model, start, spread, [peak for _, peak in found]):
            found.append((start, peak))

    def mass(peak: Peak) -> float:
        return peak.log_evidence + np.linalg.slogdet(peak.factor)[1]

    found.sort(key=lambda pair: -mass(pair[1]))
    kept = [pair for pair in found[1:] if mass(pair[1]) > mass(found[0][1]) - _NEGLIGIBLE]
    return found[:1] + [pair for pair in kept if _apart(model, pair[0], found[0][1], pair[1])]


def _apart(model: ModelTarget, start: Start, first: Peak, second: Peak) -> bool:
    """Whether a valley lies between two peaks, rather than one long ridge."""
    line = np.linspace(first.centre, second.centre, POPULATION)
    evidence = probe(model, start.theta, line, np.linspace(first.mode, second.mode, POPULATION), 15)
    heights = evidence.log_evidence
    return bool(heights.min() < min(heights[0], heights[-1]) - _NEGLIGIBLE)


def judge(
    rng: np.random.Generator, model: ModelTarget, start: Start, peak: Peak, paths: np.ndarray
) -> Verdict | None:
    """Try the guide at `peak`; None if it cannot help. `paths` come from plain filters there."""
    shape = POPULATION, *peak.mode.shape
    middle = np.tile(peak.centre, (POPULATION, 1))
    noise = rng.standard_normal(shape, np.float32)
    here = probe(model, start.theta, middle, peak.mode, 6, noise)
    with np.errstate(invalid="ignore", over="ignore"):
        variance = np.fmin(here.log_potentials.var(0), 10 * _WORST_VARIANCE).mean()
    if not (np.isfinite(here.log_evidence).all() and variance < _WORST_VARIANCE):
        return None

    # Look for other modes of the path, from the filters' paths and from far and wide.
    mode, sd = here.mode[0], here.coordinates.std(0)
    reach = rng.choice([1.0, 3.0], (POPULATION, 1, 1)) * (mode.std(0) + 2 * sd)
    anchors = mode + reach * noise
    anchors[: len(paths)] = paths
    others = probe(model, start.theta, middle, anchors, 20, np.zeros(shape))
    settled = (np.abs(others.coordinates - others.mode) < 0.1 * sd).all(-1)
    elsewhere = settled & (np.abs(others.mode - mode) > 3 * sd).any(-1)
    if elsewhere[: len(paths)].mean() > 0.05:
        return None

    half = rng.standard_normal((POPULATION // 2, len(peak.centre))) @ peak.factor.T
    offsets = np.concatenate([half, -half])
    draws = probe(model, start.theta, peak.centre + offsets, mode, 4, noise)
    usable = np.isfinite(draws.log_evidence) & np.isfinite(draws.log_potentials).all(1)
    if usable.sum() < POPULATION // 2:
        return None
    draws = jax.tree.map(lambda a: a[usable], draws)
    slope = np.zeros((len(peak.centre), *mode.shape))
    if len(peak.centre) <= POPULATION // 2:
        changes = (draws.mode - mode).reshape(len(draws.mode), -1)
        slope = (np.linalg.pinv(offsets[usable], rcond=1e-9) @ changes).reshape(slope.shape)
    stride = next(k for k in _STRIDES if k == 1 or k * variance < _BLOCK_VARIANCE)
    anchor = Anchor(mode, slope.astype(mode.dtype), peak.centre.astype(mode.dtype))
    return Verdict(anchor, stride, not elsewhere.any(), draws)
