"""The mixture from which independent tries of θ are drawn."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax.numerics.linalg import diagonal
from pgjax.trees import AnyArray

COMPONENTS = 9
_FITTED = 2000  # points; more would cost time and add little
_FLATTENING = 4.0  # the lower power is 1 - this / (d + 3)
_NARROWING = 0.7  # of a component's covariance, since a Student-t spreads wider than its scale


FREEDOM = 2  # of the Student-t that the independent tries come from; even


class Proposal(NamedTuple):
    """A mixture of Student-t distributions near the posterior of the unconstrained θ."""

    log_shares: AnyArray  # (M,)
    centres: AnyArray  # (M, d)
    factors: AnyArray  # (M, d, d), lower triangular
    inverses: AnyArray  # (M, d, d), of the factors

    def log_density(self, z: Array) -> Array:
        """Up to a constant."""
        distance = ((self.inverses * (z - self.centres)[:, None]).sum(-1) ** 2).sum(-1)
        log_determinant = jnp.log(diagonal(self.inverses)).sum(-1)
        tail = -0.5 * (FREEDOM + len(z)) * jnp.log1p(distance / FREEDOM)
        return jax.nn.logsumexp(self.log_shares + log_determinant + tail)


def proposal_at(modes: Sequence[Any], moved: np.ndarray) -> Proposal:
    """From centres and covariances' factors, for the coordinates of z that are `moved`."""
    covariances = [mode[1][moved] @ mode[1][moved].T for mode in modes]
    return _even_proposal([mode[0][moved] for mode in modes], covariances)


def _even_proposal(centres: Any, covariances: Any) -> Proposal:
    """A Student-t at each of a few centres, in the shape of a full mixture."""
    which = np.arange(COMPONENTS) % len(centres)
    shares = np.full(COMPONENTS, 1 / COMPONENTS)
    return _proposal(shares, np.array(centres)[which], np.array(covariances)[which])


def fit_proposal(old: Proposal, tried: np.ndarray, moved: np.ndarray) -> Proposal:
    """A broad Student-t, and narrower ones fitted by EM that follow skew and curved ridges.

    Half of those fit the posterior. The rest fit a power of it below one, and so cover the ends
    of its ridges, where a chain would otherwise stick. `moved` holds the chains' own draws.
    """
    size = old.centres.shape[1]
    z, count = _resampled_tries(tried, 1.0)
    if count < 3 * size + 2 and len(draws := np.unique(moved, axis=0)) > count:
        z, count = moved, len(draws) / 4  # the proposal is far off, and the chains know better
    if count < size + 2:
        return old
    # The old fit counts as a few draws, so that a poor window cannot collapse it.
    weight = min((2 * size + 10) / count, 1)
    before, centre = np.asarray(old.factors[0], float), z.mean(0)
    covariance = (1 - weight) * np.atleast_2d(np.cov(z.T)) + weight * before @ before.T
    if count < 10 * size * COMPONENTS:
        return _even_proposal([centre], [covariance])

    factor, parts = np.linalg.cholesky(covariance), [([0.1], centre[None], covariance[None])]
    for points in z, _resampled_tries(tried, max(1 - _FLATTENING / (size + 3), 0.4))[0]:
        mass, means, spreads = _fit_mixture(np.linalg.solve(factor, (points - centre).T).T)
        shares = 0.45 * np.sqrt(mass) / np.sqrt(mass).sum()
        parts.append(
            (list(shares), centre + means @ factor.T, _NARROWING * factor @ spreads @ factor.T)
        )
    shares, centres, covariances = map(np.concatenate, zip(*parts, strict=True))
    return _proposal(shares, centres, covariances)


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


def _resampled_tries(tried: np.ndarray, power: float) -> tuple[np.ndarray, float]:
    """Points from a `power` of the posterior, and their effective number.

    The tries are many more than the draws, and reach further.
    """
    tried = np.concatenate(tried)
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


def _proposal(shares: np.ndarray, centres: np.ndarray, covariances: np.ndarray) -> Proposal:
    factors = np.linalg.cholesky(covariances)
    fields = np.log(shares), centres, factors, np.linalg.inv(factors)
    return Proposal(*(field.astype(jnp.result_type(float)) for field in fields))
