"""Fitting the anchor, the proposal and the metric to one window of warm-up, on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pgjax.engine.chunks import Batch, Evidence
from pgjax.moves.hamiltonian import Metric
from pgjax.moves.whitened import Proposal
from pgjax.targets.guided import Anchor

COMPONENTS = 5
LARGEST_DENSE_METRIC = 50
_MOST_FITTED = 2000  # draws; more would cost time and add little


class Window:
    """Collects a window's chunks. Paths are folded into sums, so their memory does not grow."""

    def __init__(self) -> None:
        self.iterations, self.failures, self.changes = 0, 0, np.zeros(())
        self._evidence, self._origin, self._products = [], None, np.zeros(())

    def add(self, batch: Batch) -> None:
        z, paths = np.asarray(batch.evidence.z), batch.evidence.coordinates
        self.iterations += z.shape[1]
        self.failures += int(batch.failures.sum())
        self.changes = self.changes + batch.changes
        self._evidence.append(batch.evidence._replace(coordinates=None))
        if paths is not None:
            if self._origin is None:
                self._origin = z[0, 0], np.array(paths[0, 0])
            design = self._design(z.reshape(z.shape[0] * z.shape[1], -1))
            changes = (paths - self._origin[1]).reshape(len(design), -1)
            self._products = self._products + (design.T @ changes).astype(float)

    def _design(self, z: np.ndarray) -> np.ndarray:
        assert self._origin is not None
        return np.column_stack([np.ones(len(z), z.dtype), z - self._origin[0]])

    def series(self, pick: Callable[[Evidence], Any]) -> np.ndarray:
        """One field, with leading axes (chain, iteration)."""
        return np.concatenate([pick(evidence) for evidence in self._evidence], axis=1).astype(float)

    @property
    def z(self) -> np.ndarray:
        """The draws of all chains."""
        return np.concatenate(self.series(lambda evidence: evidence.z))

    @property
    def update_rate(self) -> np.ndarray:
        """For each time, the share of iterations that changed the path."""
        return self.changes.mean(0) / self.iterations

    @property
    def nearly_independent(self) -> bool:
        """Whether successive draws of z, about the mean of all chains, are weakly correlated."""
        z = self.series(lambda evidence: evidence.z)
        z = z - z.mean((0, 1))
        return bool(((z[:, 1:] * z[:, :-1]).mean((0, 1)) < 0.4 * (z**2).mean((0, 1))).all())

    def anchor(self, old: Anchor | None) -> Anchor:
        """Regress the path on z, shrinking towards the `old` slope."""
        assert self._origin is not None
        z, (z_origin, origin) = self.z, self._origin
        count, size = z.shape
        centre, mean = z.mean(0), self._products[0] / count
        cross = self._products[1:] - np.outer(centre - z_origin, self._products[0])
        gram = (z - centre).T @ (z - centre)
        prior = (
            np.zeros_like(cross)
            if old is None
            else np.reshape(old.slope.swapaxes(0, 1), cross.shape)
        )
        ridge = (size + 10) / count * gram + np.diag(1e-6 * np.diag(gram) + 1e-30)
        slope = np.linalg.solve(gram + ridge, cross + ridge @ prior)
        fitted = (
            origin + mean.reshape(origin.shape),
            slope.reshape(size, *origin.shape).swapaxes(0, 1),
            centre,
        )
        return Anchor(*(np.ascontiguousarray(a, origin.dtype) for a in fitted))


def single_proposal(centre: np.ndarray, covariance: np.ndarray, dtype: Any) -> Proposal:
    """One Student-t, in the shape of a mixture."""
    centres, covariances = (np.repeat(a[None], COMPONENTS, 0) for a in (centre, covariance))
    return _proposal(np.full(COMPONENTS, 1 / COMPONENTS), centres, covariances, dtype)


def fit_proposal(z: np.ndarray, old: Proposal) -> Proposal:
    """A broad Student-t, and narrower ones fitted by EM that follow skew and curved ridges."""
    z = z[:: -(-len(z) // _MOST_FITTED)]
    (count, size), dtype = z.shape, old.centres.dtype
    # The old fit counts as a few draws, so that a chain that has hardly moved cannot collapse it.
    weight = min((2 * size + 10) / count, 1)
    before = np.asarray(old.factors[0], float)
    centre = z.mean(0)
    covariance = (1 - weight) * (z - centre).T @ (z - centre) / count + weight * before @ before.T
    if count < 20 * size * COMPONENTS:
        return single_proposal(centre, covariance, dtype)

    factor, parts = np.linalg.cholesky(covariance), COMPONENTS - 1
    white = np.linalg.solve(factor, (z - centre).T).T
    # Start from slices along the most skewed direction.
    along = white @ ((white**2).sum(1) @ white)
    members = np.eye(parts)[np.argsort(np.argsort(along)) * parts // count].T
    for _ in range(8):
        mass, means, spreads = _moments(white, members)
        gaps = white - means[:, None]
        distance = (gaps @ np.linalg.inv(spreads) * gaps).sum(-1)
        log_odds = (np.log(mass) - 0.5 * np.linalg.slogdet(spreads)[1])[:, None] - 0.5 * distance
        members = np.exp(log_odds - log_odds.max(0))
        members /= members.sum(0)
    mass, means, spreads = _moments(white, members)
    shares = np.append(0.2, 0.8 * mass / mass.sum())
    centres = np.vstack([centre, centre + means @ factor.T])
    covariances = np.concatenate([covariance[None], 0.85 * factor @ spreads @ factor.T])
    return _proposal(shares, centres, covariances, dtype)


def _moments(white: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each component's mass, mean and covariance, shrunk towards the whole's identity."""
    mass, prior = members.sum(1) + 1e-9, white.shape[1] + 2
    means = members @ white / mass[:, None]
    gaps = white - means[:, None]
    scatter = (gaps * members[..., None]).mT @ gaps + prior * np.eye(white.shape[1])
    return mass, means, scatter / (mass + prior)[:, None, None]


def _proposal(
    shares: np.ndarray, centres: np.ndarray, covariances: np.ndarray, dtype: Any
) -> Proposal:
    factors = np.linalg.cholesky(covariances)
    fields = np.log(shares), centres, factors, np.linalg.inv(factors)
    return Proposal(*(field.astype(dtype) for field in fields))


def first_metric(scale: np.ndarray, num_chains: int, *, tuned: bool) -> Metric:
    """Without warm-up to tune it, every move tries its own step from a wide range."""
    scale = np.diag(scale) if len(scale) <= LARGEST_DENSE_METRIC else scale
    fields = scale, -1.0, 0.1 if tuned else 1.0, 0.0
    return Metric(*(np.repeat(np.asarray(a, scale.dtype)[None], num_chains, 0) for a in fields))


def fit_metric(window: Window, old: Metric, *, pooled: bool) -> Metric:
    """Estimate the inverse Hessian from the secants of the leapfrog steps.

    The spread of the draws would be too wide, since θ given the path is far narrower than θ. With
    Δg = -HΔz, the matrix C that solves C·cov(Δg)·C = cov(Δz) is H⁻¹, wherever the chain is.
    """
    dz, dg = (window.series(lambda evidence, i=i: evidence.secant[i]) for i in range(2))
    scale = np.asarray(old.scale, float)
    sd = scale if scale.ndim == 2 else np.linalg.norm(scale, axis=-1)
    length = np.linalg.norm(dz / sd[:, None], axis=-1, keepdims=True)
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
