"""Each operation that a GPU's threads may run, against the same one compiled by XLA."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pgjax._xla.fusion import one_kernel

_REAL = "cos exp expm1 floor is_finite log log1p logistic rsqrt sin sqrt tanh"
_ANY = "add eq ge gt le lt max min mul ne sub"
_BITS = "bitwise_and bitwise_or bitwise_xor"
_SHIFTS = "shift_left shift_right_arithmetic shift_right_logical"
_FLOATS = [0, 1e-30, 1e-9, 1e-3, 0.24, 0.26, 0.5, 0.999, 1, 1.5, 2.5, 7, 80, 1e3, 1e30, np.inf]


def _numbers(dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return np.array([*_FLOATS, *np.negative(_FLOATS[1:]), np.nan], dtype)
    return np.array([0, 1, 2, 5, 31, 32, 70, 2**31 - 1, -1, -7, -(2**31)]).astype(dtype)


def _cases(dtype: np.dtype, others: list[np.dtype]) -> Iterator[tuple[str, Callable[..., Any]]]:
    unary = {"f": f"abs neg sign square {_REAL}", "i": "abs neg sign bitwise_not"}
    binary = {"f": f"{_ANY} div", "b": f"eq ne {_BITS}"}
    for name in unary.get(dtype.kind, "bitwise_not").split():
        yield name, lambda a, b, name=name: getattr(lax, name)(a)
    for name in binary.get(dtype.kind, f"{_ANY} {_BITS} {_SHIFTS} rem").split():
        yield name, getattr(lax, name)
    for other in others:
        yield f"to {other}", lambda a, b, other=other: a.astype(other)
    yield "select", lambda a, b: jnp.where(a == b, b, a)
    if dtype.kind == "f":
        yield "cube", lambda a, b: a**3
        yield "inverse square", lambda a, b: a**-2


def mismatches(names: tuple[str, ...]) -> list[str]:
    """The operations on these types whose results differ, for ordinary and extreme numbers."""
    types, found = list(map(np.dtype, names)), []
    for dtype in types:
        cases = dict(_cases(dtype, types))
        pairs = np.array(list(itertools.product(_numbers(dtype), repeat=2)))
        rows = [np.repeat(column[:, None], 4, 1) for column in pairs.T]

        def loop(*rows: Any, cases: dict[str, Any] = cases) -> dict[str, Any]:
            return lax.scan(lambda _, row: (_, {n: f(*row) for n, f in cases.items()}), 0, rows)[1]

        fused = jax.jit(jax.vmap(lambda *rows, loop=loop: one_kernel(loop, *rows)))(*rows)
        for name, right in jax.jit(jax.vmap(loop))(*rows).items():
            tolerance = 16 * np.finfo(right.dtype).eps if right.dtype.kind == "f" else 0
            wrong = ~np.isclose(fused[name], right, tolerance, 1e-37, equal_nan=True)[:, 0]
            found += [f"{name} of {dtype} at {pairs[wrong][:1].ravel()}"] * int(wrong.any())
    return found
