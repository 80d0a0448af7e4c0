"""A Gaussian vector with no noise in some directions, as a smaller one and a linear map."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from pgjax.distributions.density import standardise
from pgjax.distributions.validity import Law, core
from pgjax.numerics.linalg import dot

# How much rounding can leave of a variance that is zero, as a share of the terms that cancelled.
_SINGLE, _DOUBLE = 4 * float(np.finfo(np.float32).eps), 64 * float(np.finfo(np.float64).eps)


class Pattern(NamedTuple):
    """Flags for each flat coordinate."""

    free: Any  # it has noise beyond that of the earlier ones
    random: Any  # it has any noise


def is_gaussian_vector(law: Law) -> bool:
    if type(core(law)) is dist.MultivariateNormal:
        return len(law.shape()) == 1
    return type(core(law)) is dist.Normal and np.size(core(law).scale) > 1


def pattern_of(law: Law) -> Pattern:
    if type(core(law)) is dist.Normal:
        noisy = jnp.broadcast_to(core(law).scale, law.shape()).ravel() != 0
        return Pattern(noisy, noisy)
    return _pattern(_root(core(law)))


def _pattern(root: Array) -> Pattern:
    return Pattern(jnp.diagonal(root) != 0, (root != 0).any(1))


def reduced(law: Law, pattern: Pattern) -> tuple[Law, Callable[[Array], Array], Array]:
    """The law of the free coordinates, the whole value given those, and whether `pattern` holds."""
    inner: Any = core(law)
    free, random = map(np.array, pattern)
    mean, kept = (
        jnp.broadcast_to(jnp.asarray(inner.loc, float), law.shape()).ravel(),
        np.flatnonzero(free),
    )
    root, tied = None, np.flatnonzero(random & ~free)
    if hasattr(inner, "scale_tril"):
        # The pattern may come from 32 bits, whose rounding then stays in the model's constants.
        square = _eliminated(_covariance(inner), np.where(free, 0.0, _SINGLE))
        now, root = _pattern(square), _rows(square.T, kept).T
    else:
        now = pattern_of(law)
    holds = ~(now.free & ~free).any() & ~(now.random & ~random).any()
    if root is None or not len(kept):
        scale = (
            0.0
            if root is not None
            else _rows(jnp.broadcast_to(inner.scale, law.shape()).ravel(), kept)
        )
        part = dist.Normal(_rows(mean, kept), scale)
    else:
        part = dist.MultivariateNormal(_rows(mean, kept), scale_tril=_rows(root, kept))

    def whole(drawn: Array) -> Array:
        shifted = jnp.zeros(0)
        if root is not None and len(tied):
            shifts = dot(
                _rows(root, tied), standardise(_rows(root, kept), drawn - _rows(mean, kept))
            )
            shifted = _rows(mean, tied) + shifts
        source, pieces = np.where(free, 0, np.where(random & (root is not None), 1, 2)), []
        for run in np.split(np.arange(len(mean)), np.flatnonzero(np.diff(source)) + 1):
            own = source[run[0]]
            start = run[0] if own == 2 else (source[: run[0]] == own).sum()
            pieces.append((drawn, shifted, mean)[own][start : start + len(run)])
        return jnp.concatenate(pieces).reshape(law.shape())

    return part, whole, holds


def semidefinite_root(covariance: Array) -> Array:
    """A Cholesky factor, with a column of zeros where a coordinate has no noise of its own."""
    return _eliminated(covariance, _DOUBLE if covariance.dtype == jnp.float64 else _SINGLE)


def draw_gaussian(law: Law, noise: Array) -> Array:
    """A draw in which a scale may be zero; NaN if one is negative."""
    inner: Any = core(law)
    if hasattr(inner, "scale_tril"):
        return inner.loc + dot(_root(inner), noise)
    return inner.loc + jnp.where(inner.scale >= 0, inner.scale, jnp.nan) * noise


def _rows(array: Array, indices: np.ndarray) -> Array:
    """By slices: the gradient of a gather is a scatter, which no fused loop can hold."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return jnp.concatenate([array[:0], *(array[run[0] : run[-1] + 1] for run in runs if len(run))])


def _root(law: Law) -> Array:
    """A Cholesky factor with a column of zeros wherever a coordinate follows from earlier ones."""
    covariance = _covariance(law)
    root = _eliminated(covariance, _SINGLE)
    given = vars(law).get("covariance_matrix", law.scale_tril)
    if jnp.result_type(given, float) == jnp.float64:
        # This fails for a singular matrix that was once rounded to 32 bits.
        finer = _eliminated(covariance, _DOUBLE)
        root = jnp.where(jnp.isfinite(finer).all(), finer, root)
    if "covariance_matrix" in vars(law):
        return root
    # A factor resolves noise that its square would round away.
    lower = jnp.tril(jnp.asarray(law.scale_tril, float))
    least = 8 * jnp.finfo(lower.dtype).eps * jnp.abs(lower).max(1)
    return jnp.where((jnp.diagonal(lower) > least).all(), lower, root)


def _covariance(law: Law) -> Array:
    covariance = vars(law).get("covariance_matrix")
    if covariance is None:
        covariance = jnp.matmul(law.scale_tril, law.scale_tril.T, precision="highest")
    return jnp.asarray(covariance, float)


def _eliminated(covariance: Array, rounding: Any) -> Array:
    """The factor in which a pivot within `rounding` of zero is zero; NaN if one is negative."""
    index, variances = jnp.arange(len(covariance)), jnp.diagonal(covariance)

    def eliminate(state: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[Any, Array]:
        # Row j of `residuals` combines the coordinates into what the earlier ones leave of j.
        (rest, residuals), (j, share) = state, row
        free = ~(jnp.abs(rest[j, j]) <= share * (residuals[j] ** 2 * variances).sum())
        inverse = lax.rsqrt(jnp.where(free, rest[j, j], 1.0))
        column = jnp.where(free & (index >= j), rest[:, j] * inverse, 0.0)
        residuals -= (column * inverse)[:, None] * residuals[j]
        return (rest - column[:, None] * column, residuals), column

    start = covariance, jnp.eye(len(index), dtype=covariance.dtype)
    rows = index, jnp.broadcast_to(jnp.asarray(rounding, covariance.dtype), index.shape)
    return lax.scan(eliminate, start, rows, unroll=len(index) <= 4)[1].T


def resolvable(law: Law) -> Law:
    """In 64 bits, a normal law whose positive scale is at least 64 of the floats at its centre.

    Smaller noise would round away, and leave a path with no density. Nothing else can tell the two
    laws apart. In 32 bits something could, so warm-up goes on to 64 where a scale comes near.
    """
    if type(inner := core(law)) is not dist.Normal or jnp.result_type(float) != jnp.float64:
        return law
    centre, scale = jnp.asarray(inner.loc), jnp.asarray(inner.scale)
    least = lax.stop_gradient(64 * np.finfo(np.float64).eps * jnp.abs(centre))
    scale = jnp.where((scale > 0) & (scale < least), least, scale)
    widened: Any = dist.Normal(centre, scale)
    widened.given = inner
    return widened.expand(law.shape()).to_event(law.event_dim)


def as_given(law: Law) -> Law:
    """The innermost law, as it was before `resolvable`."""
    return vars(core(law)).get("given", core(law))
