"""Each likelihood is log p(y | θ) itself, and its path follows the posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import pgjax
from pgjax.likelihoods import twisted_filter
from pgjax.likelihoods.forward_algorithm import ForwardAlgorithm
from pgjax.likelihoods.laplace import Laplace
from pgjax.likelihoods.particle_filter import ParticleFilter
from pgjax.likelihoods.twisted_filter import TwistedFilter
from tests.exact import assert_gaussian, forward_backward

Y, THETA = np.array([0.3, 1.4, -0.2, 2.0]), {"sd": np.float32(0.8)}
KEYS = jax.random.split(jax.random.key(0), 4000)
WALK = pgjax.StateSpaceModel(
    {"sd": dist.HalfNormal()},
    lambda p, u: dist.Normal(0, p["sd"]),
    lambda p, x, u: dist.Normal(x, p["sd"]),
    lambda p, x, u: dist.Normal(x),
)
PRIOR = 0.64 * np.minimum.outer(*[np.arange(1, 5)] * 2)
EXACT = stats.multivariate_normal(cov=PRIOR + np.eye(4)).logpdf(Y)


def test_laplace_is_exact_for_a_linear_gaussian_model():
    def call(key):
        noise = jax.random.normal(key, (1, 4, 1))
        return Laplace(WALK.condition(Y), np.zeros((1, 4, 1)), 2, noise)(key, THETA)

    found, paths = jax.jit(lambda: jax.lax.map(call, KEYS))()
    np.testing.assert_allclose(found, EXACT, rtol=1e-5)
    covariance = np.linalg.inv(np.linalg.inv(PRIOR) + np.eye(4))
    assert_gaussian(paths, covariance @ Y, covariance)


def test_the_particle_filter_is_unbiased():
    likelihood = ParticleFilter(WALK.condition(Y), 4)
    ratios = np.exp(jax.jit(lambda: jax.lax.map(lambda k: likelihood(k, THETA)[0], KEYS))() - EXACT)
    assert abs(ratios.mean() - 1) < 5 * stats.sem(ratios) < 0.1


def test_the_forward_algorithm_is_exact():
    model = pgjax.StateSpaceModel(
        {"sd": dist.HalfNormal()},
        lambda p, u: dist.Bernoulli(0.5),
        lambda p, x, u: dist.Bernoulli(0.1 + 0.6 * x),
        lambda p, x, u: dist.Normal(x, p["sd"]),
    )
    matrix, table = np.array([[0.9, 0.1], [0.3, 0.7]]), stats.norm.pdf(Y[:, None], [0, 1], 0.8)
    found = jax.jit(ForwardAlgorithm(model.condition(Y)).__call__)(KEYS[0], THETA)[0]
    np.testing.assert_allclose(
        found, forward_backward(np.full(2, 0.5), matrix, table)[1], rtol=1e-5
    )


def highest_far_estimate():
    """Of a probability, where the look-ahead dwarfs the weights: the noise is next to none."""
    model = pgjax.StateSpaceModel(
        {"mean": dist.Normal(), "sd": dist.HalfNormal()},
        lambda p, u: dist.Normal(0, p["sd"]),
        lambda p, x, u: dist.Normal(x, p["sd"]),
        lambda p, x, u: dist.Poisson(jnp.exp(p["mean"] + x)),
    )
    rng = np.random.default_rng(0)
    target, sizes = model.condition(rng.poisson(7, 100)), rng.uniform(10, 80, (2, 256))
    thetas = {"mean": jnp.asarray(-sizes[0]), "sd": jnp.exp(-sizes[1])}
    slope = rng.normal([[-1.0], [0.0]], 0.1, (100, 2, 1))
    twisted = pgjax.guide(target, pgjax.Anchor(rng.normal(2, 0.1, (100, 1)), slope, np.zeros(2)))

    def estimates(thetas):
        gaussians = jax.vmap(lambda theta: twisted.gaussian(theta, "wide"), out_axes=1)(thetas)
        return TwistedFilter(target, gaussians, 2, 12).weigh(KEYS[0], thetas).log_terms.sum(1)

    return np.nanmax(jax.jit(estimates)(thetas))


@pytest.mark.usefixtures("own_code")
def test_a_twisted_filter_has_no_false_peak_far_from_its_anchor(monkeypatch):
    assert -np.inf < highest_far_estimate() < -100
    monkeypatch.setattr(twisted_filter, "_moderate", lambda ahead: ahead)
    assert highest_far_estimate() > 0
