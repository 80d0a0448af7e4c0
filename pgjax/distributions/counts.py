"""Exact Poisson, binomial and multinomial draws that vectorise over particles.

JAX's own are several times slower, and its Poisson works in 32 bits, where the acceptance test is
mere rounding error for a rate in the millions. Small means are drawn by inversion, and large ones
by Hörmann's (1993) transformed rejection. Invalid arguments give -1, which is in no support.
"""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pgjax._xla.fusion import stored
from pgjax.numerics.noise import Source, Stream

_SMALL = 10.0  # a mean below this is inverted


@jax.jit
def poisson(stream: Stream, rate: ArrayLike) -> Array:
    rate = jnp.asarray(rate, float)
    valid = (rate >= 0) & (rate < jnp.iinfo(jnp.result_type(int)).max // 2)
    rate = jnp.where(valid, rate, 0.0)
    mean = jnp.maximum(rate, _SMALL)
    mode, width = jnp.floor(mean), 0.931 + 2.53 * jnp.sqrt(mean)
    log_peak = mode * _log_ratio(mean, mode) + (mode + 1 - mean) - _stirling_error(mode)
    height = (1.1239 + 1.1328 / (width - 3.4)) * jnp.sqrt(2 * math.pi * (mode + 1))
    hat = 0.02483 * width - 0.059, width, mean - mode + 0.43, height * jnp.exp(-log_peak)
    count = _draw(stream, rate, lambda k: rate, mode, hat, _falloff(mean, mode))
    return jnp.where(valid, count, -1)


@jax.jit
def binomial(stream: Stream, total: ArrayLike, success: ArrayLike, failure: ArrayLike) -> Array:
    """`failure` is 1 - `success`, which the caller may know more exactly."""
    total, success, failure = jnp.broadcast_arrays(total, success, failure)
    valid = (total >= 0) & (success >= 0) & (failure >= 0) & jnp.isfinite(total)
    size = jnp.where(valid, total, 0).astype(float)
    chance = jnp.where(valid, jnp.minimum(success, failure), 0.0)
    mean = jnp.maximum(size * chance, _SMALL)
    mode, sd = jnp.floor(mean + chance), jnp.sqrt(mean * (1 - chance))
    width = 1.15 + 2.53 * sd
    hat = (
        0.0248 * width + 0.01 * chance - 0.0873,
        width,
        mean - mode + 0.5,
        (2.83 + 5.1 / width) * sd,
    )
    successes, failures = _falloff(mean, mode), _falloff(size - mean, size - mode)
    odds = chance / (1 - chance)
    count = _draw(
        stream,
        size * chance,
        lambda k: odds * jnp.maximum(size - k, 0),
        mode,
        hat,
        lambda offset: successes(offset) + failures(-offset),
    )
    return jnp.where(valid, jnp.where(success <= failure, count, total.astype(int) - count), -1)


@jax.jit
def multinomial(key: Array, total: ArrayLike, shares: Array) -> Array:
    """Each count is binomial among what the earlier ones left, so `total` need not be known."""
    shares = jnp.moveaxis(shares, -1, 0)
    later = lax.scan(lambda s, own: (s + own, s), jnp.zeros_like(shares[0]), shares, reverse=True)[
        1
    ]

    def split(left: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        index, own, rest = row
        both = jnp.where(own + rest == 0, 1.0, own + rest)
        count = binomial(Source(key, index).stream(), left, own / both, rest / both)
        return left - count, count

    left = jnp.broadcast_to(jnp.asarray(total).astype(int), shares.shape[1:])
    return jnp.moveaxis(lax.scan(split, left, (jnp.arange(len(shares)), shares, later))[1], 0, -1)


def _draw(
    stream: Stream,
    mean: Array,
    growth: Callable[[int], Array],
    mode: Array,
    hat: tuple[Array, ...],
    falloff: Callable[[Array], Array],
) -> Array:
    """For `growth`, see `running_totals`. `falloff(j)` is log p(mode + j)/p(mode)."""
    tail, width, centre, height = stored(hat)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        number, kept = state
        u, v = stored(stream.pairs(number, mean.shape))
        u, edge = u - 0.5, 0.5 - jnp.abs(u - 0.5)
        offset = jnp.floor((2 * tail / edge + width) * u + centre)
        accepted = jnp.log(v * height / (tail / edge**2 + width)) <= falloff(offset)
        return number + 1, jnp.where(jnp.isnan(kept) & accepted, offset, kept)

    small = mean < _SMALL
    start = jnp.int32(1), jnp.where(small, 0.0, jnp.nan).astype(mean.dtype)
    offset = lax.while_loop(lambda state: jnp.isnan(state[1]).any(), attempt, start)[1]

    def invert(_: tuple[Array, Array]) -> tuple[Array, Array]:
        # The mass beyond these terms is below the resolution of the uniform.
        totals = running_totals(growth, 32 if mean.dtype == jnp.float32 else 48)
        return jnp.array(False), inverted(stored(stream.pairs(0, mean.shape)[0]), totals)

    # Unlike a branch, a loop of one pass is skipped under `vmap` if no particle needs it.
    blank = jnp.zeros(mean.shape, int)
    found = lax.while_loop(lambda state: state[0], invert, (small.any(), blank))[1]
    return jnp.where(small, found, mode.astype(int) + offset.astype(int))


def running_totals(growth: Callable[[int], Array], count: int) -> list[Array]:
    """Of the first probabilities, over that of zero. `growth(k)` is (k + 1)·p(k + 1)/p(k)."""
    first = jnp.ones_like(growth(0))
    masses = itertools.accumulate(
        range(count), lambda m, k: m * (growth(k) * (1 / (k + 1))), initial=first
    )
    return list(itertools.accumulate(masses))


def inverted(uniform: Array, totals: list[Array]) -> Array:
    level = uniform * totals[-1]
    return sum((total < level for total in totals[:-1]), jnp.zeros(uniform.shape, int))


def log_poisson(count: Array, mean: Array) -> Array:
    """With nothing large to cancel, and no library call. The mean must not be near zero."""
    return _log_shape(count, mean, count + 1 - mean) - 0.5 * jnp.log(math.tau * (count + 1))


def log_binomial(count: Array, total: Array, success: Array, failure: Array) -> Array:
    """Likewise, as two Poisson counts given their sum."""
    rest, means = total - count, (total * success, total * failure)
    excess = jnp.where(success <= failure, count - means[0], means[1] - rest)
    shapes = _log_shape(count, means[0], 1 + excess) + _log_shape(rest, means[1], 1 - excess)
    spread = math.tau * (count + 1) * (rest + 1) / (total + 1)
    return shapes - _log_shape(total, total, jnp.ones(())) - 0.5 * jnp.log(spread)


def _log_shape(count: Array, mean: Array, excess: Array) -> Array:
    return excess - count * jnp.log1p(excess / mean) - _stirling_error(count)


def _falloff(mean: Array, mode: Array) -> Callable[[Array], Array]:
    """The log of mean^k / k! at `mode` + j, less that at `mode`, with nothing large to cancel."""
    slope, error = stored((_log_ratio(mean, mode) + 1, _stirling_error(mode)))

    def falloff(offset: Array) -> Array:
        k = mode + offset
        value = offset * slope - (k + 0.5) * jnp.log1p(offset / (mode + 1))
        return jnp.where(k >= 0, value + error - _stirling_error(k), -jnp.inf)

    return falloff


def _log_ratio(mean: Array, mode: Array) -> Array:
    return jnp.log1p((mean - mode - 1) / (mode + 1))


def _stirling_error(k: Array) -> Array:
    """log k! less (k + 1/2)·log(k + 1) - (k + 1) + log √(2π)."""
    inverse = 1 / (k + 1)
    error = inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260))
    for j in range(4):
        exact = math.lgamma(j + 1) - (j + 0.5) * math.log(j + 1) + j + 1 - math.log(math.tau) / 2
        error = jnp.where(k == j, exact, error)
    return error
