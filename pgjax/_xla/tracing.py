"""What pgjax needs of JAX beyond its stable names."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import Tracer, eval_context
from jax.experimental import checkify, multihost_utils
from jax.extend.core import get_opaque_trace_state

__all__ = ["eval_context", "get_opaque_trace_state", "multihost_utils"]


def is_traced(value: Any) -> bool:
    return isinstance(value, Tracer)


def indexes_out_of_range(function: Callable[..., None], *args: Any) -> Array:
    error: Any = checkify.checkify(function, checkify.index_checks)(*args)[0]
    return jnp.array([False, *error._pred.values()]).any()
