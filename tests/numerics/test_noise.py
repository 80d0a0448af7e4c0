import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.extend.random import threefry_2x32
from scipy import stats

from pgjax.numerics.noise import Source, threefry
from tests.exact import assert_continuous_law, assert_gaussian

WORDS = st.integers(0, 2**32 - 1)
COUNT = 100_001  # odd, as float32 uniforms come in pairs


@given(arrays(np.uint32, 2, elements=WORDS), arrays(np.uint32, (2, 5), elements=WORDS))
def test_threefry_gives_the_bits_of_jax(words, counters):
    expected = threefry_2x32(words, counters)
    np.testing.assert_array_equal(jax.jit(threefry)(words, *counters), expected)


def test_uniform_law(dtype):
    draws = np.asarray(Source(jax.random.key(0)).uniform((COUNT,)))
    assert draws.dtype == dtype
    assert 0 < draws.min() < draws.max() < 1
    assert_continuous_law(draws, stats.uniform.cdf)
    assert (draws == draws.astype(np.float32)).all() == (dtype is np.float32)


def test_normal_law(dtype):
    draws = np.asarray(Source(jax.random.key(1)).normal((COUNT,)))
    assert draws.dtype == dtype
    assert np.isfinite(draws).all()
    assert_continuous_law(draws, stats.norm.cdf)


def test_positions_calls_and_keys_are_independent(dtype):
    def draws(key):
        source = Source(key)
        blocks = [source.normal((2, 2)).ravel(), source.normal((3,))]
        blocks.append(jax.vmap(jax.random.normal)(source.keys((2,))))
        blocks += [Source(child).normal((2,)) for child in jax.random.split(key)]
        return jax.numpy.concatenate(blocks)

    values = jax.jit(jax.vmap(draws))(jax.random.split(jax.random.key(2), 20_000))
    assert_gaussian(values, np.zeros(13), np.eye(13))


def test_every_kind_of_key_works():
    typed, raw = jax.random.key(3), jax.random.PRNGKey(3)
    np.testing.assert_array_equal(Source(typed).uniform((COUNT,)), Source(raw).uniform((COUNT,)))
    other = Source(jax.random.key(3, impl="rbg")).uniform((COUNT,))
    assert_continuous_law(other, stats.uniform.cdf)


def test_empty_shape():
    assert Source(jax.random.key(0)).normal((3, 0)).shape == (3, 0)
