"""Drawing indices from weights by inverting their cumulative sum."""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax._xla.fusion import computed_once, one_kernel, stored
from pgjax._xla.machine import on_cpu
from pgjax._xla.reductions import largest
from pgjax.trees import take

_COLUMNS = 32
_COMPARISONS = 32  # Comparing with this many thresholds is faster than five table look-ups.
_LONGEST_RUN = 8192  # of 32-bit weights added one by one, each to a larger total that rounds it


class Weights(NamedTuple):
    """N weights, ready to draw from. If their sum is zero or not finite, they are even."""

    log: Array  # (N,), normalised
    relative: Array  # (N,), with largest entry 1
    cumulative: Array  # (N,), of `relative`
    log_total: Array  # (), of the weights as given; not finite if they were replaced

    def draw(self, uniform: Array) -> Array:
        return search(self.cumulative, uniform)


def weights_from(log_weights: Array) -> Weights:
    shifted, top = _shifted(log_weights)
    relative = jnp.exp(shifted)
    cumulative = cumulate(relative)
    log_sum = jnp.log(cumulative[-1])
    return Weights(shifted - log_sum, relative, cumulative, top + log_sum)


def draw_one(log_weights: Array, uniforms: Array) -> tuple[Array, Array]:
    """One index from two uniforms, and whether the weights' sum was positive and finite.

    Drawing a column of the weights and then a row avoids most of the slow cumulative sum.
    """
    shifted, top = _shifted(log_weights)
    relative, size = jnp.exp(shifted), len(log_weights)
    if not on_cpu() or size % _COLUMNS or not 2 * _COLUMNS < size <= _COLUMNS * 64:
        return search(cumulate(relative), uniforms[0]), jnp.isfinite(top)
    table = stored(relative).reshape(-1, _COLUMNS)
    column = search(cumulate(stored(functools.reduce(lax.add, table))), uniforms[0])
    row = search(cumulate(stored(lax.dynamic_index_in_dim(table, column, 1, False))), uniforms[1])
    return row * _COLUMNS + column, jnp.isfinite(top)


def _shifted(log_weights: Array) -> tuple[Array, Array]:
    log_weights = stored(jnp.where(jnp.isnan(log_weights), jnp.inf, log_weights))
    top = largest(log_weights)
    return jnp.where(jnp.isfinite(top), log_weights - top, 0.0), top


def cumulate(weights: Array) -> Array:
    """A cumulative sum in strict order: it never falls, and is flat across zero weights."""
    if not on_cpu():
        return _cumulate_at_once(weights)
    if len(weights) <= 16:
        return _masked_sums(weights)

    def running_total(weights: Array) -> Array:
        return lax.scan(
            lambda total, w: (total + w, total + w),
            jnp.zeros_like(weights[0]),
            weights,
            unroll=4 if len(weights) > 32 else 1,
        )[1]

    size = len(weights)
    if size <= _LONGEST_RUN or weights.dtype != jnp.float32:
        return one_kernel(running_total, weights)
    # Each block starts exactly where the last one ended, since both are the same rounded sum.
    width = math.isqrt(size) | 1
    blocks = jnp.pad(weights, (0, -size % width)).reshape(-1, width)
    within = stored(jax.vmap(functools.partial(one_kernel, running_total))(blocks))
    starts = jnp.pad(one_kernel(running_total, within[:-1, -1]), (1, 0))
    return (starts[:, None] + within).ravel()[:size]


def _masked_sums(weights: Array) -> Array:
    """All are added in one order, so a sum with a term more is never smaller."""
    index = np.arange(len(weights))
    return jnp.where(index[:, None] <= index, weights[:, None], 0).sum(0)


def _cumulate_at_once(weights: Array) -> Array:
    """On a GPU a loop costs a launch for each step, and `cumsum` can fall by rounding."""
    size = len(weights)
    if size <= 16:
        return jnp.stack(list(itertools.accumulate(weights)))
    if size <= 2 * _COLUMNS:
        return computed_once(_masked_sums(weights))
    blocks = jnp.pad(weights, (0, -size % _COLUMNS)).reshape(-1, _COLUMNS)
    within = jax.vmap(_cumulate_at_once)(blocks)
    ends = _cumulate_at_once(within[:, -1])[:, None]
    sums = jnp.minimum(jnp.pad(ends[:-1], ((1, 0), (0, 0))) + within, ends)
    return jnp.where(within == within[:, -1:], ends, sums).ravel()[:size]


def search(cumulative: Array, uniform: Array) -> Array:
    """For each uniform in (0, 1], the first index whose share of the total reaches it.

    The uniform is scaled by the computed total, so the index is in range and has positive weight.
    """
    size = len(cumulative)
    level = uniform * cumulative[-1]
    if size <= _COMPARISONS or not (on_cpu() or (level.ndim and size > 2 * _COMPARISONS)):
        return (cumulative.reshape(-1, *(1,) * level.ndim) < level).sum(0, dtype=jnp.int32)
    stride = 1 << ((size - 1) // (_COMPARISONS if level.ndim and on_cpu() else 4)).bit_length()
    # Fused with one another, the look-ups would not be vectorised without AVX-512.
    apart = stored if level.ndim else lambda array: array
    index, level = jnp.zeros(level.shape, jnp.int32), apart(level)
    for end in range(stride, size, stride):
        index += cumulative[end - 1] < level
    index = apart(index * stride)
    while stride := stride // 2:
        probe = take(cumulative, jnp.minimum(index + (stride - 1), size - 1))
        index = apart(jnp.where(probe < level, index + stride, index))
    return index
