import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pgjax
from benchmarks.sweeps import CASES
from pgjax._xla.lanes import in_lanes


def test_each_rule_agrees_with_vmap():
    def function(table, shared, index):
        def step(total, row):
            picked = table.at[index].get(mode="promise_in_bounds") + table[index[0]]
            both = jnp.concatenate([picked, shared[None]]).reshape(2, 2, 3)[::-1]
            return total + jnp.stack([both.sum((0, 1)), both.max((0, 1))]) * row, both.T

        return lax.scan(step, jnp.zeros((2, 3)), jnp.arange(4.0), reverse=True)

    rng = np.random.default_rng(0)
    given = rng.normal(size=(5, 3, 7)), rng.normal(size=3), rng.integers(5, size=(3, 7))
    given = jax.tree.map(jnp.asarray, given)
    closed = jax.make_jaxpr(function)(given[0][..., 0], given[1], given[2][..., 0])
    expected = jax.vmap(function, (-1, None, -1), -1)(*given)
    for ours, theirs in zip(in_lanes(closed, given, [True, False, True]), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["vector", "categorical"])
def test_many_chains_in_one_vmap_make_the_sweeps_that_each_would_alone(name):
    case, keys = CASES[name](), jax.random.split(jax.random.key(0), 16)
    target = case.model.condition(np.random.default_rng(0).normal(size=(6, *case.row_shape)))
    state = pgjax.init(keys[0], target, {}, num_particles=8)
    together = jax.jit(jax.vmap(lambda key: pgjax.sweep(key, target, state).path))(keys)
    alone = np.stack([pgjax.sweep(key, target, state).path for key in keys])
    np.testing.assert_allclose(together, alone, atol=1e-5)
