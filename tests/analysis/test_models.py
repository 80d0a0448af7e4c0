"""Each ready model has the density that its docstring states, written out here with SciPy."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from statsmodels.tsa.regime_switching.markov_autoregression import MarkovAutoregression

import pgjax
from pgjax import models

RNG = np.random.default_rng(0)
X, Y, SLOPE = RNG.normal(size=(3, 12))
normal = stats.norm.logpdf
AR = {"phi": 0.8, "sigma": 0.4}


def assert_density(model, expected, y=Y, path=X, inputs=None):
    """With all parameters fixed, the log density is that of the path and the series."""
    found = model.condition(y, inputs).log_density({}, path)
    assert found == pytest.approx(sum(np.nansum(term) for term in expected), rel=1e-5)


def ar1(x):
    return normal(x[0], 0, 0.4 / 0.6) + normal(x[1:], 0.8 * x[:-1], 0.4).sum()


def test_volatility():
    sd = np.exp(X / 2)
    assert_density(models.stochastic_volatility(mu=-1, **AR), [ar1(X + 1), normal(Y, 0, sd)])
    model = models.stochastic_volatility(t_errors=True, mu=-1, nu=5.0, **AR)
    assert_density(model, [ar1(X + 1), stats.t.logpdf(Y, 5, 0, sd)])


def test_leverage_makes_a_return_and_the_next_shock_jointly_normal():
    y = np.where(np.arange(12) == 4, np.nan, Y)
    shocks, scores = (X[1:] - 0.8 * X[:-1]) / 0.4, y * np.exp(-X / 2)
    pairs = stats.multivariate_normal(cov=[[1, -0.6], [-0.6, 1]]).logpdf(np.c_[scores[:-1], shocks])
    pairs[4] = normal(shocks[4])
    jacobians = -X[~np.isnan(y)].sum() / 2 - 11 * np.log(0.4)
    model = models.stochastic_volatility(leverage=True, mu=0.0, rho=-0.6, **AR)
    assert_density(model, [ar1(X[:1]), pairs, normal(scores[-1]), jacobians], np.r_[9.0, y])


def test_level_and_trend():
    start, noise = normal(X[0], Y.mean(), 10 * Y.std()), normal(Y, X, 2)
    sds = {"level_sd": 0.5, "noise_sd": 2.0}
    assert_density(models.local_level(Y, **sds), [start, normal(np.diff(X), 0, 0.5), noise])
    steps = normal(np.diff(X), SLOPE[:-1], 0.5), normal(np.diff(SLOPE), 0, 0.7)
    expected = [start, normal(SLOPE[0], 0, Y.std()), *steps, noise]
    model = models.local_trend(Y, slope_sd=0.7, **sds)
    assert_density(model, expected, path={"level": X, "slope": SLOPE})


def test_count_regression():
    counts, inputs = RNG.poisson(3, 12), np.c_[Y, SLOPE]
    model = models.count_regression(2, intercept=1.0, b=[0.2, -0.1], **AR)
    seen = stats.poisson.logpmf(counts, np.exp(1 + inputs @ [0.2, -0.1] + X))
    assert_density(model, [ar1(X), seen], counts, inputs=inputs)
    with pytest.raises(ValueError, match=r"count_regression\(1\)"):
        models.count_regression().condition(counts, counts)
    with pytest.raises(ValueError, match=r"count_regression\(0\)"):
        models.count_regression(1).condition(counts)


def test_theta_logistic():
    model = models.theta_logistic(tau=[0.3, 0.2, 0.5], state_precision=4.0, noise_precision=0.25)
    steps = normal(np.diff(X), 0.3 - 0.2 * np.exp(0.5 * X[:-1]), 0.5)
    assert_density(model, [normal(X[0]), steps, normal(Y, X, 2)])


def test_the_switching_likelihood_is_that_of_statsmodels():
    theta = {"matrix": [[0.7, 0.3], [0.1, 0.9]], "means": [-0.5, 0.6], "phi": [0.4, -0.2]}
    model = models.markov_switching_ar(Y, order=2, sigma=0.9, **theta)
    found = pgjax.particle_filter(jax.random.key(0), model, Y, {}, num_particles=100_000)
    theirs = MarkovAutoregression(Y, k_regimes=2, order=2, switching_ar=False)
    expected = theirs.loglikeobs(np.array([0.7, 0.1, -0.5, 0.6, 0.81, 0.4, -0.2]))
    tolerance = 5 * np.sqrt(2 / found.sample_stats["ess"].values.min())
    np.testing.assert_allclose(found.sample_stats["log_likelihood"], expected, atol=tolerance)


def test_the_default_prior_of_the_persistence_is_a_stretched_beta():
    model = models.stochastic_volatility(mu=-1.0, sigma=0.4)
    fixed = models.stochastic_volatility(mu=-1.0, **AR).condition(Y).log_density({}, X)
    prior = model.condition(Y).log_density({"phi": 0.8}, X) - fixed
    assert prior == pytest.approx(stats.beta.logpdf(0.8, 20, 1.5, -1, 2), abs=1e-3)
    with pytest.raises(TypeError, match=r"'rho'.*mu"):
        models.stochastic_volatility(rho=dist.Uniform(-1, 1))
