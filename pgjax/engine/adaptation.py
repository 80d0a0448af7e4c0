"""Fitting the anchor, the proposal and the metric to one window of warm-up, on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpyro.diagnostics import effective_sample_size

from pgjax.engine.chunks import Batch, Evidence
from pgjax.engine.search import Peak
from pgjax.moves.hamiltonian import Metric
from pgjax.moves.tries import Proposal
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.guided import Anchor

COMPONENTS = 9
LARGEST_DENSE_METRIC = 50
_FITTED = 2000  # points; more would cost time and add little
_FLATTENING = 4.0  # the lower power is 1 - this / (d + 3)
_NARROWING = 0.7  # of a component's covariance, since a Student-t spreads wider than its scale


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
        return np.column_stack([np.ones(len(z), z.dtype), _regressors(z - self._origin[0])])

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
    def correlation(self) -> float:
        """The largest of successive draws of z, about the mean of all chains."""
        z = self.series(lambda evidence: evidence.z)
        z = z - z.mean((0, 1))
        lagged, spread = (z[:, 1:] * z[:, :-1]).mean((0, 1)), (z**2).mean((0, 1))
        return float(
            np.divide(lagged, spread, np.ones_like(spread), where=spread > 0).max(initial=0)
        )

    @property
    def draws_per_effective(self) -> float:
        """For the slowest coordinate of z."""
        z = self.series(lambda evidence: evidence.z)
        with np.errstate(all="ignore"):
            ratios = z.shape[0] * z.shape[1] / effective_sample_size(z) if z.size else np.ones(1)
        return float(np.nan_to_num(ratios, nan=1.0).max())

    @property
    def skewed(self) -> bool:
        """A sign of a curved ridge, whose ends a proposal takes longer to learn."""
        z = self.z - self.z.mean(0)
        return bool((np.abs((z**3).mean(0)) > 0.8 * z.std(0) ** 3).any())

    def peak(self, mode: np.ndarray, theta: Theta) -> Peak:
        """Where the draws lie. `theta` gives the discrete parameters."""
        return Peak(self.z.mean(0), np.diag(self.z.std(0) + 1e-30), mode, 0.0, theta)

    def still_anchor(self, path: np.ndarray) -> Anchor:
        """An anchor at `path`, with a slope of zero for later windows to fit."""
        centre = _regressors(self.z).mean(0).astype(path.dtype)
        return Anchor(path, np.zeros((len(path), len(centre), path.shape[1]), path.dtype), centre)

    def anchor(self, old: Anchor | None) -> Anchor:
        """Regress the path on z, shrinking towards the `old` slope."""
        assert self._origin is not None
        z, (z_origin, origin) = self.z, self._origin
        z, z_origin = _regressors(z), _regressors(z_origin)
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


def _regressors(z: np.ndarray) -> np.ndarray:
    """With many parameters a slope would be mostly noise, and as large as their number times T."""
    return z if z.shape[-1] <= LARGEST_DENSE_METRIC else z[..., :0]


def proposal_at(peaks: list[Peak], moved: np.ndarray, dtype: Any) -> Proposal:
    """For the coordinates of z that are `moved`."""
    covariances = [peak.factor[moved] @ peak.factor[moved].T for peak in peaks]
    return _even_proposal([peak.centre[moved] for peak in peaks], covariances, dtype)


def _even_proposal(centres: Any, covariances: Any, dtype: Any) -> Proposal:
    """A Student-t at each of a few centres, in the shape of a full mixture."""
    which = np.arange(COMPONENTS) % len(centres)
    shares = np.full(COMPONENTS, 1 / COMPONENTS)
    return _proposal(shares, np.array(centres)[which], np.array(covariances)[which], dtype)


def fit_proposal(window: Window, old: Proposal, moved: np.ndarray) -> Proposal:
    """A broad Student-t, and narrower ones fitted by EM that follow skew and curved ridges.

    Half of those fit the posterior. The rest fit a power of it below one, and so cover the ends
    of its ridges, where a chain would otherwise stick. `moved` holds the chains' own draws.
    """
    size, dtype = old.centres.shape[1], old.centres.dtype
    z, count = _resampled_tries(window, 1.0)
    if count < 3 * size + 2 and len(draws := np.unique(moved, axis=0)) > count:
        z, count = moved, len(draws) / 4  # the proposal is far off, and the chains know better
    if count < size + 2:
        return old
    # The old fit counts as a few draws, so that a poor window cannot collapse it.
    weight = min((2 * size + 10) / count, 1)
    before, centre = np.asarray(old.factors[0], float), z.mean(0)
    covariance = (1 - weight) * np.atleast_2d(np.cov(z.T)) + weight * before @ before.T
    if count < 10 * size * COMPONENTS:
        return _even_proposal([centre], [covariance], dtype)

    factor, parts = np.linalg.cholesky(covariance), [([0.1], centre[None], covariance[None])]
    for points in z, _resampled_tries(window, max(1 - _FLATTENING / (size + 3), 0.4))[0]:
        mass, means, spreads = _fit_mixture(np.linalg.solve(factor, (points - centre).T).T)
        shares = 0.45 * np.sqrt(mass) / np.sqrt(mass).sum()
        parts.append(
            (list(shares), centre + means @ factor.T, _NARROWING * factor @ spreads @ factor.T)
        )
    shares, centres, covariances = map(np.concatenate, zip(*parts, strict=True))
    return _proposal(shares, centres, covariances, dtype)


def _fit_mixture(white: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """EM, from slices along the most skewed direction."""
    along, parts = white @ ((white**2).sum(1) @ white), COMPONENTS // 2
    members = np.eye(parts)[np.argsort(np.argsort(along)) * parts // len(white)].T
    for _ in range(10):
        mass, means, spreads = _moments(white, members)
        gaps = white - means[:, None]
        distance = (gaps @ np.linalg.inv(spreads) * gaps).sum(-1)
        log_odds = (np.log(mass) - 0.5 * np.linalg.slogdet(spreads)[1])[:, None] - 0.5 * distance
        members = np.exp(log_odds - log_odds.max(0))
        members /= members.sum(0)
    return _moments(white, members)


def _resampled_tries(window: Window, power: float) -> tuple[np.ndarray, float]:
    """Points from a `power` of the posterior, and their effective number.

    The tries are many more than the draws, and reach further.
    """
    tried = np.concatenate(window.series(lambda evidence: evidence.tried))
    tried = tried[np.isfinite(tried[..., -2]).any(1)]
    z, log_density, log_proposal = tried[..., :-2], tried[..., -2], tried[..., -1]
    points = z.reshape(-1, z.shape[-1])
    if len(points) == 0:
        return points, 0.0
    log_weights = (power * log_density - log_proposal).ravel()
    weights = np.exp(log_weights - log_weights.max())
    weights = np.minimum(weights, weights.mean() * np.sqrt(len(weights)))  # Ionides (2008)
    levels = (np.arange(_FITTED) + 0.5) / _FITTED * weights.sum()
    return points[np.searchsorted(weights.cumsum(), levels)], weights.sum() ** 2 / (
        weights**2
    ).sum()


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
