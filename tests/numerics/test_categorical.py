import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special

from pgjax.numerics.categorical import cumulate, draw_one, search, weights_from
from pgjax.smc.resampling import SCHEMES
from tests.exact import assert_frequencies

# Both sides of each size at which the algorithm changes.
SIZES = [2, 3, 16, 17, 32, 33, 65, 100, 1024, 1025, 1500, 8192, 8193]
EXTREMES = np.array([2.0**-24, 1 - 2.0**-24, 1.0], np.float32)


@jax.jit
def inverted(weights, uniforms):
    totals = cumulate(weights)
    return totals, search(totals, uniforms), jax.vmap(search, (None, 0))(totals, uniforms)


@pytest.mark.parametrize("size", SIZES)
@given(seed=st.integers(0, 2**32 - 1), zeros=st.floats(0, 1), spread=st.floats(0, 10))
def test_search_finds_the_first_index_and_never_a_zero_weight(size, seed, zeros, spread):
    rng = np.random.default_rng(seed)
    weights = np.exp(spread * rng.normal(size=size)) * (rng.random(size) > zeros)
    last = rng.integers(size)
    weights[last], weights[last + 1 :] = 1, 0
    weights = (weights / weights.sum()).astype(np.float32)
    uniforms = np.r_[EXTREMES, 1 - rng.random(61, np.float32)]

    totals, together, singly = map(np.asarray, inverted(weights, uniforms))
    np.testing.assert_allclose(totals, np.cumsum(weights, dtype=float), rtol=1e-4)
    steps = np.diff(totals, prepend=0)
    assert (steps >= 0).all()
    assert (steps[weights == 0] == 0).all()
    np.testing.assert_array_equal(together, np.searchsorted(totals, uniforms * totals[-1]))
    np.testing.assert_array_equal(singly, together)
    assert (weights[together] > 0).all()


def test_float32_sum_that_ends_below_the_uniform():
    weights = np.zeros(1500, np.float32)
    weights[:1000] = 1e-3
    uniforms = np.full(64, EXTREMES[1])
    assert np.searchsorted(np.cumsum(weights), uniforms[0]) == 1500  # the plain recipe fails here
    np.testing.assert_array_equal(inverted(weights, uniforms)[1], 999)


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize("precision", [np.float32, np.float64])
@given(data=st.data(), level=st.sampled_from([-5000.0, -1.0, 0.0, 5000.0]))
def test_weights_are_normalised(size, precision, data, level):
    given_logs = data.draw(arrays(float, size, elements=st.floats(-50, 50) | st.just(-np.inf)))
    given_logs[data.draw(st.integers(0, size - 1))] = 0.0
    given_logs = (given_logs + level).astype(precision)
    with jax.enable_x64(precision is np.float64):
        weights = jax.device_get(jax.jit(weights_from)(given_logs))
    exact = given_logs.astype(float)
    np.testing.assert_allclose(weights.log, special.log_softmax(exact), atol=1e-4)
    np.testing.assert_allclose(weights.relative, np.exp(exact - exact.max()), atol=1e-5)
    np.testing.assert_allclose(weights.log_total, special.logsumexp(exact), rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize(
    "logs", [[-np.inf] * 3, [0.0, np.inf, 1.0], [0.0, np.nan, 1.0], [0.0, -np.nan, 1.0]]
)
def test_unusable_weights_become_even_and_are_flagged(logs, dtype):
    weights = jax.jit(weights_from)(np.array(logs, dtype))
    np.testing.assert_allclose(np.exp(weights.log), 1 / 3, rtol=1e-6)
    assert not np.isfinite(weights.log_total)


@pytest.mark.parametrize("size", [5, 64, 96, 1024])
def test_a_single_draw_follows_the_weights(size):
    rng = np.random.default_rng(size)
    weights = rng.gamma(0.5, size=size) * (np.arange(size) % 3 > 0)
    draw = jax.jit(jax.vmap(draw_one, (None, 0)))
    indices, exists = draw(jnp.log(weights), rng.uniform(1e-7, 1, (40_000, 2)))
    assert exists.all()
    assert_frequencies(np.asarray(indices), weights / weights.sum())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_millions_of_weights_in_32_bits(scheme):
    """Added one by one, late weights are rounded to the gaps between floats near their total."""
    size, rng = 2**23, np.random.default_rng(0)
    exact = np.full(size, 0.7)
    exact[0], exact[size // 2 :: 2] = 1.0, 0.1
    uniforms = 1 - rng.random(SCHEMES[scheme].num_uniforms(size), np.float32)

    @jax.jit
    def resample(log_weights, uniforms):
        weights = weights_from(log_weights)
        return weights.log, SCHEMES[scheme].others(uniforms, weights, jnp.int32(0), jnp.int32(0))

    logs, parents = map(np.asarray, resample(np.log(exact).astype(np.float32), uniforms))
    assert np.exp(logs.astype(float)).sum() == pytest.approx(1, abs=1e-4)
    shares = np.bincount(parents // (size // 8)) / size
    # Five standard errors of a share are 7e-4.
    np.testing.assert_allclose(shares, exact.reshape(8, -1).sum(1) / exact.sum(), atol=7e-4)
    assert exact[parents].mean() == pytest.approx((exact**2).sum() / exact.sum(), abs=7e-4)
