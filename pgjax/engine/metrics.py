"""Tuning the scales and the step of a Hamiltonian move."""

import numpy as np

from pgjax.engine.window import LARGEST_DENSE_METRIC, Window
from pgjax.moves.hamiltonian import Metric


def first_metric(scale: np.ndarray, num_chains: int, *, tuned: bool) -> Metric:
    """Without warm-up to tune it, every move tries its own step from a wide range."""
    scale = np.diag(scale) if len(scale) <= LARGEST_DENSE_METRIC else scale
    fields = scale, -1.0, 0.1 if tuned else 1.0, 0.0
    return Metric(*(np.repeat(np.asarray(a, scale.dtype)[None], num_chains, 0) for a in fields))


def fit_metric(window: Window, old: Metric, *, pooled: bool, joint: bool) -> Metric:
    """Estimate the inverse Hessian from the secants of the leapfrog steps.

    The spread of the draws would be too wide, since θ given the path is far narrower than θ. With
    Δg = -HΔz, the matrix C that solves C·cov(Δg)·C = cov(Δz) is H⁻¹, wherever the chain is.
    Each secant counts alike, except in a `joint` move: there the path changes the gradient even
    where θ hardly moves, and such steps would shrink the scale without end.
    """
    dz, dg = (window.series(lambda evidence, i=i: evidence.secant[i]) for i in range(2))
    scale = np.asarray(old.scale, float)
    sd = scale if scale.ndim == 2 else np.linalg.norm(scale, axis=-1)
    length = np.linalg.norm(dz / sd[:, None], axis=-1, keepdims=True)
    length = 1.0 * (length > 0) if joint else length
    dz, dg = (np.where(length > 0, a / np.maximum(length, 1e-300), 0) for a in (dz, dg))
    if pooled:
        dz, dg = (np.concatenate(a)[None] for a in (dz, dg))
    count = (dz != 0).any(-1).sum(1)
    moved, bent = (dz**2).sum(1), (dg**2).sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        # A coordinate whose steps rounded to nothing has far too small a scale.
        new = np.where((moved > 0) & (bent > 0), (moved / bent) ** 0.25, 30 * sd)
    new = np.where(count[:, None] > 1, np.minimum(new, 30 * sd), sd)
    if scale.ndim == 3:
        shape = np.eye(sd.shape[1])
        if pooled and count[0] > 3 * len(shape):
            shape = _secant_factor(dz[0] / new[0], dg[0] * new[0])
        new = new[..., None] * shape
    log_step = np.where(count > 1, -0.7, old.log_step)
    fields = new, log_step, old.caution, np.zeros_like(old.age)
    return Metric(
        *(np.broadcast_to(a, b.shape).astype(b.dtype) for a, b in zip(fields, old, strict=True))
    )


def _secant_factor(dz: np.ndarray, dg: np.ndarray) -> np.ndarray:
    def power(matrix: np.ndarray, exponent: float) -> np.ndarray:
        values, vectors = np.linalg.eigh(matrix)
        return (vectors * np.maximum(values, 1e-9 * values[-1]) ** exponent) @ vectors.T

    root = power(dz.T @ dz, 0.5)
    return power(root @ power(root @ dg.T @ dg @ root, -0.5) @ root, 0.5)


def settle_step(window: Window, metric: Metric) -> Metric:
    """Replace the last, noisy step size by its recent average."""
    steps = window.series(lambda evidence: evidence.log_step)
    return metric._replace(
        log_step=steps[:, steps.shape[1] // 2 :].mean(1).astype(metric.age.dtype)
    )
