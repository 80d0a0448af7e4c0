"""The probability that a censored observation lies where it is known to.

NumPyro's own gives a tail at least the rounding error of one, and does not look at the support.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammainc, gammaincc, log_ndtr

from pgjax.distributions.supports import feasible, hull
from pgjax.distributions.validity import MIXTURES, Law, core, in_support, is_discrete, satisfies

_SYMMETRIC = dist.Cauchy, dist.Laplace, dist.Logistic, dist.SoftLaplace, dist.StudentT


def log_censored(law: Law, value: Array, log_density: Callable[[Law, Array], Array]) -> Array:
    """`log_density` scores the values that were seen exactly."""
    base, value = core(law.base_dist), value.astype(float)

    def exact(seen: Array, value: Array, otherwise: Array) -> Array:
        filled = jnp.where(seen, value, feasible(base, value.shape))
        return jnp.where(seen, log_density(base, filled), otherwise)

    if not isinstance(law, dist.IntervalCensoredDistribution):
        side = isinstance(law, dist.RightCensoredDistribution)
        return exact(~law.censored, value, _log_tails(base, value)[side])
    left, right = law.left_censored, law.right_censored
    low = jnp.where(left & ~right, -jnp.inf, value[..., 0])
    high = jnp.where(right & ~left, jnp.inf, value[..., 1])
    (below_low, above_low), (below_high, above_high) = _log_tails(base, low), _log_tails(base, high)
    # The smaller tails are known the more exactly.
    larger = jnp.where(below_high < above_low, below_high, above_low)
    smaller = jnp.where(below_high < above_low, below_low, above_high)
    some = smaller < larger
    between = larger + jax.nn.log1mexp(jnp.where(some, larger - smaller, 1.0))
    result = jnp.where(some, between, -jnp.inf)
    outside = jnp.logaddexp(*(jnp.where(left & right, a, 0.0) for a in (below_low, above_high)))
    result = jnp.where(left & right, jnp.where(low <= high, outside, -jnp.inf), result)
    return exact(~left & ~right & jnp.isclose(low, high), low, result)


def _log_tails(law: Law, value: Array) -> tuple[Array, Array]:
    """log P(X ≤ value) and log P(X > value), for any value."""
    value, point = jnp.floor(value) if is_discrete(law) else value, feasible(law, value.shape)
    inside = satisfies(hull(law), value) if isinstance(law, MIXTURES) else in_support(law, value)
    below, above = _inner_tails(law, jnp.where(inside, value, point))
    return (
        jnp.where(inside, below, jnp.where(value > point, 0.0, -jnp.inf)),
        jnp.where(inside, above, jnp.where(value < point, 0.0, -jnp.inf)),
    )


def _inner_tails(law: Law, value: Array) -> tuple[Array, Array]:
    kind = type(law)
    if kind is dist.Normal:
        score = (value - law.loc) / law.scale
        return log_ndtr(score), log_ndtr(-score)
    if kind in (dist.Exponential, dist.Weibull):
        weibull = kind is dist.Weibull
        hazard = (value / law.scale) ** law.concentration if weibull else value * law.rate
        return jax.nn.log1mexp(hazard), -hazard
    if kind.cdf is dist.TransformedDistribution.cdf:
        transform: Any = dist.transforms.ComposeTransform(law.transforms)
        below, above = _log_tails(core(law.base_dist), jnp.asarray(transform.inv(value)))
        rises = transform.sign > 0
        return jnp.where(rises, below, above), jnp.where(rises, above, below)
    limits, below = jnp.finfo(value.dtype), law.cdf(value)
    if kind in _SYMMETRIC:
        above = law.cdf(2 * law.loc - value)
    elif kind in (dist.Gamma, dist.Chi2):
        above = gammaincc(law.concentration, law.rate * value)
    elif kind is dist.Poisson:
        above = gammainc(value + 1, law.rate)
    else:
        above = jnp.maximum(1 - below, limits.eps)
    return jnp.log(jnp.maximum(below, limits.tiny)), jnp.log(jnp.maximum(above, limits.tiny))
