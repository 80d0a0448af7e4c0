"""A Gaussian vector with no noise in some directions, as a smaller one and a linear map."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from pgjax.laws.density import standardise
from pgjax.laws.validity import Law, core
from pgjax.numerics.linalg import dot

# Of a coordinate's variance. It is the same in either precision, so that both agree.
_NEGLIGIBLE = 8 * np.finfo(np.float32).eps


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
    root = _root(core(law))
    return Pattern(jnp.diagonal(root) != 0, (root != 0).any(1))


def reduced(law: Law, pattern: Pattern) -> tuple[Law, Callable[[Array], Array], Array]:
    """The law of the free coordinates, the whole value given those, and whether `pattern` holds."""
    inner: Any = core(law)
    free, random = map(np.array, pattern)
    mean, kept = (
        jnp.broadcast_to(jnp.asarray(inner.loc, float), law.shape()).ravel(),
        np.flatnonzero(free),
    )
    now, tied = pattern_of(law), np.flatnonzero(random & ~free)
    holds = ~(now.free & ~free).any() & ~(now.random & ~random).any()
    root = _rows(_root(inner).T, kept).T if hasattr(inner, "scale_tril") else None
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
        values: dict[Any, Array] = dict(zip(kept, drawn, strict=True))
        if root is not None and len(tied):
            shifts = dot(
                _rows(root, tied), standardise(_rows(root, kept), drawn - _rows(mean, kept))
            )
            values.update(zip(tied, _rows(mean, tied) + shifts, strict=True))
        return jnp.stack([values.get(i, own) for i, own in enumerate(mean)]).reshape(law.shape())

    return part, whole, holds


def draw_gaussian(law: Law, noise: Array) -> Array:
    """A draw in which a scale may be zero; NaN if one is negative."""
    inner: Any = core(law)
    if hasattr(inner, "scale_tril"):
        return inner.loc + dot(_root(inner), noise)
    return inner.loc + jnp.where(inner.scale >= 0, inner.scale, jnp.nan) * noise


def _rows(array: Array, indices: np.ndarray) -> Array:
    """By slices: the gradient of a gather is a scatter, which no fused loop can hold."""
    return jnp.concatenate([array[:0], *(array[i : i + 1] for i in indices)])


def _root(law: Law) -> Array:
    """A Cholesky factor with a column of zeros wherever a coordinate follows from earlier ones."""
    covariance = vars(law).get("covariance_matrix")
    if covariance is None:
        covariance = jnp.matmul(law.scale_tril, law.scale_tril.T, precision="highest")
    covariance = jnp.asarray(covariance, float)
    index, negligible = jnp.arange(len(covariance)), _NEGLIGIBLE * jnp.diagonal(covariance)

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        free = ~(jnp.abs(rest[j, j]) <= negligible[j])
        column = rest[:, j] * lax.rsqrt(jnp.where(free, rest[j, j], 1.0))
        column = jnp.where(free & (index >= j), column, 0.0)
        return rest - column[:, None] * column, column

    return lax.scan(eliminate, covariance, index, unroll=len(index) <= 4)[1].T
