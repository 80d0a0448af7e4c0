"""`loops.scan` rearranges a loop's body, and must not change its results."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pgjax._xla import fusion_primitive, loops

ROWS = np.random.default_rng(0).uniform(0.5, 2, (6, 3)).astype(np.float32)


def movable_work(scale, carry, row):
    new = jnp.tanh(carry) * jnp.log(scale) + lax.lgamma(row + 1) / 2
    return new, {"carried": new.sum(), "by row": jnp.exp(row), "constant": jnp.sqrt(scale)}


def passed_through(scale, carry, row):
    return row, (carry, row, scale, 1.0)


def control_flow(scale, carry, row):
    total = lax.fori_loop(0, 3, lambda i, a: a + jnp.sin(row[i]), 0.0)
    return lax.cond(row[0] > 1, lambda: carry * scale, lambda: carry + total), total


def library_calls(scale, carry, row):
    new = jnp.linalg.solve(jnp.diag(row) + scale, jnp.sort(carry)).at[0].add(1.0)
    return new, jnp.argmax(new)


def random_draws(scale, carry, row):
    key = jax.random.fold_in(jax.random.key(0), (100 * row[0]).astype(int))
    return jax.nn.softplus(carry + scale * jax.random.normal(key, (3,))), None


def looped(scan, body, scale, rows=ROWS, **options):
    return scan(lambda carry, row: body(scale, carry, row), jnp.ones(3), rows, **options)


def assert_same(function):
    ours, plain = (jax.jit(lambda s=scan: function(s))() for scan in (loops.scan, lax.scan))
    chex.assert_trees_all_close(ours, plain, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "body", [movable_work, passed_through, control_flow, library_calls, random_draws]
)
def test_equals_lax_scan(body):
    assert_same(lambda scan: [looped(scan, body, 1.5, reverse=way) for way in (False, True)])


def test_single_row():
    assert_same(lambda scan: looped(scan, movable_work, 1.5, ROWS[:1]))


def test_under_vmap():
    scales = jnp.array([0.5, 1.5, 2.0])
    assert_same(lambda scan: jax.vmap(lambda scale: looped(scan, control_flow, scale))(scales))


def test_gradient():
    def total(scan, scale, rows):
        options = {"mode": "differentiable"} if scan is loops.scan else {}
        return looped(scan, movable_work, scale, rows, **options)[1]["carried"].sum()

    assert_same(lambda scan: jax.grad(total, (1, 2))(scan, 1.5, ROWS))


@pytest.mark.parametrize("length", [700, 1009])
def test_a_long_loop_on_several_cores(length, monkeypatch):
    """It runs in blocks, of which the first is short."""
    monkeypatch.setattr(fusion_primitive, "cores", lambda: 2)
    rows = np.random.default_rng(0).uniform(0.5, 2, (length, 40, 3)).astype(np.float32)

    def body(scale, carry, row):
        new = scale * carry + row[0]
        return new, (new * row, new > 2, row[:0])

    assert_same(lambda scan: [looped(scan, body, 0.5, rows, reverse=way) for way in (False, True)])
