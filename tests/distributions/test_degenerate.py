"""Which coordinates of a Gaussian vector have noise, in each precision."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pgjax
from pgjax.distributions.degenerate import Pattern, pattern_of, reduced

NEARLY_SINGULAR = 1e6 + np.diag([0.25, 0.0])


@jax.jit
def free(covariance):
    return pattern_of(dist.MultivariateNormal(jnp.zeros(len(covariance)), covariance)).free


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@given(seed=st.integers(0, 2**32 - 1), rank=st.integers(1, 5))
def test_a_singular_covariance_has_its_rank(precision, seed, rank):
    rng = np.random.default_rng(seed)
    root = (rng.normal(size=(6, rank)) * 10 ** rng.uniform(-3, 3, (6, 1))).astype(precision)
    with jax.enable_x64(precision is np.float64):
        assert free(root @ root.T).sum() == rank


def test_a_long_random_walk_has_full_rank(dtype):
    assert free(np.minimum.outer(*[np.arange(1.0, 61)] * 2)).all()


@pytest.mark.parametrize("seed", range(6))
def test_a_pattern_from_32_bits_holds_in_64(seed):
    root = np.random.default_rng(seed).normal(size=3).astype(np.float32)
    pattern = Pattern((True, False, False), (True,) * 3)
    with jax.enable_x64(True):
        covariance = np.outer(root, root).astype(float)
        law = dist.MultivariateNormal(np.zeros(3), covariance, validate_args=False)
        _, whole, holds = reduced(law, pattern)
        assert holds
        np.testing.assert_allclose(whole(root[:1].astype(float)), root, rtol=1e-5)


@pytest.mark.parametrize("argument", ["covariance_matrix", "scale_tril"])
def test_a_nearly_singular_first_state_keeps_its_noise(argument):
    """A factor resolves it in 32 bits too. Five standard errors of the SD are 0.03."""
    matrix = np.linalg.cholesky(NEARLY_SINGULAR) if argument == "scale_tril" else NEARLY_SINGULAR
    with jax.enable_x64(argument == "covariance_matrix"):
        model = pgjax.StateSpaceModel(
            {},
            lambda p, u: dist.MultivariateNormal(jnp.zeros(2), **{argument: matrix}),
            lambda p, x, u: dist.Normal(x, 1.0),
            lambda p, x, u: dist.Normal(x[0], 1e4),
        )
        key = jax.random.key(0)
        simulated = pgjax.simulate(key, model, 2, num_draws=4000)
        filtered = pgjax.particle_filter(key, model, np.zeros(2), {}, num_particles=4000)
    for result in (simulated, filtered):
        first = result["states"]["x"].values[0, :, 0]
        assert np.diff(first).std() == pytest.approx(0.5, abs=0.03)


def test_a_fit_keeps_noise_that_32_bits_would_round_away():
    covariance = 1e6 + np.diag([0.25, 0.0])
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.MultivariateNormal(np.zeros(2), covariance),
        lambda p, x, u: dist.Normal(x),
        lambda p, x, u: dist.Normal(x[1]),
    )
    x = pgjax.sample(jax.random.key(0), model, [3.0], progress=False).states["x"].values
    np.testing.assert_allclose(np.diff(x).std(), 0.5, atol=0.05)
