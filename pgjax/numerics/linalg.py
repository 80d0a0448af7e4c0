"""Matrix routines for use inside loops: small sizes are written out, as library calls cost more."""

from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_WRITTEN_OUT = 4


def full_precision() -> AbstractContextManager[None]:
    """A GPU's default rounds a matrix product to ten bits in some batch shapes but not others."""
    return jax.default_matmul_precision("highest")


def dot(a: Array, b: Array) -> Array:
    """`a @ b` for vectors and matrices, at full precision on every device."""
    inner = len(b)
    if not 0 < inner <= _WRITTEN_OUT:
        return jnp.matmul(a, b, precision="highest")
    terms = [(a[..., k, None] if b.ndim == 2 else a[..., k]) * b[k] for k in range(inner)]
    return sum(terms[1:], terms[0])


def diagonal(matrix: Array) -> Array:
    return jnp.where(np.eye(matrix.shape[-1], dtype=bool), matrix, 0).sum(-1)


def cholesky(matrix: Array) -> Array:
    size = len(matrix)
    if size > _WRITTEN_OUT:
        return jnp.linalg.cholesky(matrix)
    columns = []
    for j in range(size):
        column = jnp.where(np.arange(size) >= j, matrix[:, j] * lax.rsqrt(matrix[j, j]), 0)
        matrix = matrix - column[:, None] * column
        columns.append(column)
    return jnp.stack(columns, axis=1)


def invert_lower(lower: Array) -> Array:
    """Invert a lower-triangular matrix."""
    size = len(lower)
    identity = jnp.eye(size, dtype=lower.dtype)
    if size > _WRITTEN_OUT:
        return jax.scipy.linalg.solve_triangular(lower, identity, lower=True)
    rows: list[Array] = []
    for i in range(size):
        rows.append((identity[i] - sum(lower[i, j] * rows[j] for j in range(i))) / lower[i, i])
    return jnp.stack(rows)


def inverse_root(matrix: Array) -> Array:
    """The Cholesky factor of the inverse."""
    if len(matrix) == 1:
        return lax.rsqrt(matrix)
    return invert_lower(cholesky(matrix[::-1, ::-1])[::-1, ::-1].T)


def positive_part(matrix: Array) -> Array:
    """A positive semidefinite matrix that equals `matrix` if that already is one.

    It is a Cholesky factorisation that skips negative pivots, far cheaper than eigenvalues.
    """
    size = len(matrix)
    if size == 1:
        return jnp.maximum(matrix, 0)

    def eliminate(parts: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], None]:
        rest, kept = parts
        limit = jnp.sqrt(jnp.maximum(diagonal(rest), jnp.finfo(matrix.dtype).tiny))
        column = jnp.clip(rest[:, j] / limit[j], -limit, limit)
        column = jnp.where((jnp.arange(size) >= j) & (rest[j, j] > 0), column, 0)
        square = column[:, None] * column
        return (rest - square, kept + square), None

    start = matrix, jnp.zeros_like(matrix)
    return lax.scan(eliminate, start, jnp.arange(size), unroll=size <= _WRITTEN_OUT)[0][1]
