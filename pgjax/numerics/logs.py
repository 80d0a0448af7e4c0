"""Log densities that may be minus infinity or undefined."""

import jax.numpy as jnp
from jax import Array, lax

from pgjax._xla.reductions import reduced


def add_logs(cause: Array, effect: Array) -> Array:
    """What follows from an impossible draw does not matter, even if NaN."""
    return jnp.where(cause == -jnp.inf, cause, cause + effect)


def finite(array: Array, otherwise: Array | float = 0.0) -> Array:
    return jnp.where(jnp.isfinite(array), array, otherwise)


def log_sum(values: Array, axis: int) -> Array:
    """Its gradient is finite even if all the values are minus infinity."""
    top = lax.stop_gradient(reduced("max", values, axis))
    empty = top == -jnp.inf
    terms = jnp.exp(values - jnp.expand_dims(jnp.where(empty, 0.0, top), axis))
    return top + jnp.log(jnp.where(empty, 1.0, reduced("sum", terms, axis)))
