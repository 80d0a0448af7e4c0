"""Tuning the scales and the step of a Hamiltonian move."""

import jax
import jax.numpy as jnp
import numpy as np

from pgjax.model.parameters import Poolings
from pgjax.samplers.leapfrog import Metric
from pgjax.samplers.pooling import fit_pooling
from pgjax.samplers.protocol import ByChain
from pgjax.samplers.window import Window

_LARGEST_DENSE = 50
_REACHING_FROM, _TURN, _MOST_REACH = 0.2, 1.05, 60
_POOLED_FROM = 0.3  # of warm-up; until then the chains may be where the scales differ


def first_metric(
    scale: np.ndarray, num_chains: int, pooling: Poolings = None, reach: float | None = None
) -> ByChain:
    """Until a window has tuned it, every move tries its own step from a wide range."""
    fields = np.diag(scale) if len(scale) <= _LARGEST_DENSE else scale, -1.0, 1.0, 0.0
    dtype = jnp.result_type(float)
    metric = Metric(*fields, pooling or None, reach)
    return ByChain(
        jax.tree.map(lambda a: np.repeat(np.asarray(a, dtype)[None], num_chains, 0), metric)
    )


def fit_metric(tuning: ByChain, window: Window, *, with_noise: bool = False) -> ByChain:
    """New scales or, at the end, the recent average of the noisy step size."""
    old, (dz, dg, log_steps) = tuning.value, window.statistics
    if window.share < 1 and dz.shape[-1]:
        scale, count = _scale(dz, dg, old.scale, window.share >= _POOLED_FROM, with_noise)
        fields = scale, np.where(count > 1, -0.7, old.log_step), 0.1, 0.0
        pooling = fit_pooling(old.pooling or (), window) or old.pooling
    else:
        recent = np.column_stack([log_steps[:, log_steps.shape[1] // 2 :], old.log_step])
        fields = old.scale, np.nanmean(recent, 1), 0.1, old.age
        pooling = old.pooling
    new = Metric(*fields, pooling, None if old.reach is None else _reach(old.reach, window))
    return ByChain(jax.tree.map(lambda a, b: np.broadcast_to(a, b.shape).astype(b.dtype), new, old))


def _reach(old: np.ndarray, window: Window) -> np.ndarray:
    """Enough for a quarter turn in the slowest direction, which may be wider than any curvature.

    Repeating short trajectories would cost the square of that. Early windows still drift.
    """
    if window.share < _REACHING_FROM:
        return old
    turn = np.arccos(np.clip(window.correlation(), -1, 1))
    return np.clip(old * np.clip(_TURN / (turn + 1e-9), 0.7, 2.5), 1, _MOST_REACH)


def _scale(
    dz: np.ndarray, dg: np.ndarray, old: np.ndarray, pooled: bool, with_noise: bool
) -> tuple[np.ndarray, np.ndarray]:
    """From the secants of the leapfrog steps, and how many of those there were.

    The spread of the draws would be too wide, since θ given the path is far narrower than θ. With
    Δg = -HΔz, the matrix C that solves C·cov(Δg)·C = cov(Δz) is H⁻¹, wherever the chain is.
    Each secant counts alike, except in a move `with_noise`: there the path changes the gradient
    even where θ hardly moves, and such steps would shrink the scale without end.
    """
    sd = old.astype(float) if old.ndim == 2 else np.linalg.norm(old.astype(float), axis=-1)
    length = np.linalg.norm(dz / sd[:, None], axis=-1, keepdims=True)
    length = 1.0 * (length > 0) if with_noise else length
    dz, dg = (np.where(length > 0, a / np.maximum(length, 1e-300), 0) for a in (dz, dg))
    if pooled:
        dz, dg = (np.concatenate(a)[None] for a in (dz, dg))
    count = (dz != 0).any(-1).sum(1)
    moved, bent = (dz**2).sum(1), (dg**2).sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        # A coordinate whose steps rounded to nothing has far too small a scale.
        new = np.where((moved > 0) & (bent > 0), (moved / bent) ** 0.25, 30 * sd)
    new = np.where(count[:, None] > 1, np.minimum(new, 30 * sd), sd)
    if old.ndim == 2:
        return new, count
    shape = np.eye(sd.shape[1])
    if pooled and count[0] > 3 * len(shape):
        shape = _secant_factor(dz[0] / new[0], dg[0] * new[0])
    return new[..., None] * shape, count


def _secant_factor(dz: np.ndarray, dg: np.ndarray) -> np.ndarray:
    def power(matrix: np.ndarray, exponent: float) -> np.ndarray:
        values, vectors = np.linalg.eigh(matrix)
        return (vectors * np.maximum(values, 1e-9 * values[-1]) ** exponent) @ vectors.T

    root = power(dz.T @ dz, 0.5)
    return power(root @ power(root @ dg.T @ dg @ root, -0.5) @ root, 0.5)
