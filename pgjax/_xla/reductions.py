"""Maxima and sums in the forms that the CPU compiler vectorises."""

import functools
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from pgjax._xla.fusion import stored
from pgjax._xla.machine import on_cpu

_MOST_WRITTEN_OUT, _WINDOW = 8, 32


def larger(a: Array, b: Array) -> Array:
    return lax.select(a > b, a, b)


def smaller(a: Array, b: Array) -> Array:
    return lax.select(a < b, a, b)


def reduced(kind: Literal["sum", "max", "min"], array: Array, axis: int) -> Array:
    """Written out, a short reduction leaves the loop over a later axis innermost."""
    if array.shape[axis] > _MOST_WRITTEN_OUT:
        return getattr(jnp, kind)(array, axis)
    combine = {"sum": lax.add, "max": larger, "min": smaller}[kind]
    return functools.reduce(combine, jnp.unstack(array, axis=axis))


def largest(values: Array) -> Array:
    """Of a vector, taken over integers in the same order: a float maximum is not vectorised."""
    if not on_cpu():
        return values.max()
    if _WINDOW < len(values) <= _WINDOW**2:  # it would be split into slow windows
        starts = [*range(0, len(values) - _WINDOW, _WINDOW), len(values) - _WINDOW]
        values = stored(functools.reduce(larger, [values[s : s + _WINDOW] for s in starts]))
    integer = jnp.int64 if values.dtype == jnp.float64 else jnp.int32

    def reorder(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(integer).max, bits)

    top = reorder(lax.bitcast_convert_type(values, integer)).max()
    return lax.bitcast_convert_type(reorder(top), values.dtype)
