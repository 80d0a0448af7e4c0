import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgjax.numerics import linalg

# Up to size 4 the routines are written out.
pytestmark = pytest.mark.parametrize("size", [1, 2, 4, 5])
SEEDS = st.integers(0, 2**32 - 1)


def square(seed, size):
    return np.random.default_rng(seed).normal(size=(size, size))


@jax.jit
def products(a, b):
    return linalg.dot(a, b), linalg.dot(a, b[0]), linalg.dot(a[0], b), linalg.dot(a[0], b[0])


@given(seed=SEEDS)
def test_dot(size, seed):
    a, b = square(seed, size), square(seed + 1, size)
    expected = a @ b, a @ b[0], a[0] @ b, a[0] @ b[0]
    for ours, theirs in zip(products(a, b), expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@given(seed=SEEDS)
def test_cholesky_and_its_inverse(size, seed):
    root = square(seed, size)
    matrix = root @ root.T + np.eye(size)
    lower = np.linalg.cholesky(matrix)
    np.testing.assert_allclose(jax.jit(linalg.cholesky)(matrix), lower, atol=1e-4)
    np.testing.assert_allclose(jax.jit(linalg.invert_lower)(lower), np.linalg.inv(lower), atol=1e-4)
    np.testing.assert_allclose(jax.jit(linalg.diagonal)(matrix), np.diag(matrix), rtol=1e-6)


@given(seed=SEEDS)
def test_positive_part(size, seed):
    root, positive_part = square(seed, size), jax.jit(linalg.positive_part)
    definite, rank_one = root @ root.T + np.eye(size), np.outer(root[0], root[0])
    for matrix in (definite, rank_one, 0 * root):
        np.testing.assert_allclose(positive_part(matrix), matrix, atol=1e-4)
    np.testing.assert_allclose(positive_part(-definite), 0, atol=1e-6)
    assert np.linalg.eigvalsh(positive_part(root + root.T)).min() > -1e-5
