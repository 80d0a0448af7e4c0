"""Each ready model has the density that its docstring states, written out here with SciPy."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from statsmodels.tsa.regime_switching.markov_autoregression import MarkovAutoregression

import pgjax
from pgjax import models
from pgjax.model.sites import Sites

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


@pytest.mark.parametrize("inputs", [None, 0.1 * SLOPE])
def test_renewal(inputs):
    theta = {"sd": 0.2, "seeded": 20.0, "dispersion": 8.0, "shares": np.arange(1, 8) / 28}
    model = models.renewal([1, 3], pd.Series([0, 2, 1, 1]), weekdays=True, rho=0.5, **theta)
    log_r, infections, y = 0.1 * X, [20.0] * 4, RNG.poisson(10, 12)
    for r in np.exp(log_r + (0 if inputs is None else inputs)):
        infections.append(r * (0.25 * infections[-1] + 0.75 * infections[-2]))
    mean = 0.5 * np.convolve(infections[1:], [0, 0.5, 0.25, 0.25], "valid")
    reports = stats.nbinom.logpmf(y, 8, 8 / (8 + mean * (np.arange(12) % 7 + 1) / 4))
    walk = normal(log_r[0], 0, 0.5), normal(np.diff(log_r), 0, 0.2)
    assert_density(model, [*walk, reports], y, {"log_r": log_r}, inputs)


@pytest.mark.parametrize("weights", [[], [0, 0], [1, -1], [[1.0]], [np.nan], 3])
def test_renewal_refuses_what_is_no_list_of_weights(weights):
    with pytest.raises(ValueError, match="generation must be a list of weights"):
        models.renewal(weights)


@pytest.mark.parametrize(
    "rates", [(0.3, 1.1, 0.2), (0.0, 2.0, 0.0), (0.0, 0.0, 0.0), (900.0, 300.0, 0.0)]
)
def test_competing_exits_are_multinomial(rates):
    def exits():
        return models.euler_multinomial(4, dict(zip("abc", rates, strict=True)), dt=0.5)

    stay = np.exp(-0.5 * sum(rates))
    law = stats.multinomial(4, [*((1 - stay) * np.array(rates) / (sum(rates) or 1)), stay])
    for counts in np.ndindex(5, 5, 5):
        if sum(counts) <= 4:
            sites = Sites(lambda name, _, counts=counts: np.int32(counts["abc".index(name)]))
            sites.run(exits)
            right = law.pmf([*counts, 4 - sum(counts)])
            assert np.exp(sites.log_density()) == pytest.approx(right, abs=1e-5)
