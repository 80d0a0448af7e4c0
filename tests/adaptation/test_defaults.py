"""`sample` with nothing but a model and a series, against answers computed on a grid."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats
from statsmodels.datasets import nile
from statsmodels.tsa.statespace.structural import UnobservedComponents

import pgjax
from benchmarks.problems import simulated_ar1
from tests import models
from tests.exact import (
    assert_chain_gaussian,
    assert_chain_mean,
    forward_backward,
    kalman_filter,
    kalman_smoother,
)
from tests.translation import scan_models

pytestmark = pytest.mark.usefixtures("particles")


def fit(model, y, **options):
    return pgjax.sample(jax.random.key(0), model, y, progress=False, **options)


def autoregression(observation, sigma, prior=None):
    return pgjax.StateSpaceModel(
        prior or {},
        lambda p, u: dist.Normal(0.5, 2 * sigma),
        lambda p, x, u: dist.Normal(0.5 + 0.7 * x, sigma),
        observation,
    )


def on_grid(grid, likelihood, sigma):
    initial = stats.norm.pdf(grid, 0.5, 2 * sigma)
    return forward_backward(
        initial, stats.norm.pdf(grid, 0.5 + 0.7 * grid[:, None], sigma), likelihood
    )


def test_each_of_two_modes_gets_its_share():
    y = np.array([0.4, 2.5, 4.8, 0.1, 3.0, 6.1, 1.2, 0.0, 2.2, 3.9])
    result = fit(autoregression(lambda p, x, u: dist.Normal(x**2 / 20, 0.7), 4.0), y)
    grid = np.linspace(-25, 25, 1000)
    exact, _ = on_grid(grid, stats.norm.pdf(y[:, None], grid**2 / 20, 0.7), 4.0)
    shares = exact @ (grid > 0)
    assert shares.max() < 0.95
    assert_chain_mean(result.states["x"] > 0, shares, precision=0.03)


@pytest.mark.slow
def test_a_guide_is_not_doubted_for_newton_steps_that_have_yet_to_end():
    """A log variance has one mode, but a path from far above reaches it slowly."""
    rng, model = np.random.default_rng(0), pgjax.models.stochastic_volatility()
    y = rng.normal(0, np.exp(simulated_ar1(rng, 0.9, 0.4, 1500) / 2))
    attrs = fit(model, y, num_warmup=20, num_samples=5, num_chains=1).attrs
    assert attrs["guide"] and not attrs["unguided_particles"]


def test_a_long_series_whose_beginning_misleads():
    """The search starts from the first 2,048 times, where the level moves ten times as much."""
    rng, grid = np.random.default_rng(0), np.linspace(0.3, 0.6, 61)
    y = rng.normal(rng.normal(0, np.repeat([1.0, 0.1], [2048, 7000])).cumsum())
    model = pgjax.models.local_level(y, noise_sd=1.0, level_sd=dist.Uniform(0.0, 2.0))
    result, peer = fit(model, y, num_samples=150), UnobservedComponents(y, "local level")
    weights = special.softmax([peer.loglike(np.array([1.0, sd**2])) for sd in grid])
    assert_chain_mean(result.posterior["level_sd"], weights @ grid, precision=1e-3)


def test_student_t_outliers():
    y = np.random.default_rng(0).normal(1.5, 1.0, 30)
    y[[4, 15, 16]] = 6.0, -3.5, 40.0
    result = fit(autoregression(lambda p, x, u: dist.StudentT(3, x, 0.3), 1.0), y)
    grid = np.linspace(-10, 12, 1100)
    exact, _ = on_grid(grid, stats.t.pdf(y[:, None], 3, grid, 0.3), 1.0)
    assert_chain_mean(result.states["x"], exact @ grid, precision=0.08)
    assert_chain_mean(result.states["x"] ** 2, exact @ grid**2, precision=0.5)


def test_a_hidden_markov_model_with_an_unknown_rate():
    matrix, y = np.array([[0.9, 0.1], [0.3, 0.7]]), [0, 1, 0, 5, 7, 4, 1, 0, 2, 6, 0, 1]
    model = pgjax.StateSpaceModel(
        {"rate": dist.Gamma(4.0, 1.0), "matrix": matrix},
        lambda p, u: dist.Bernoulli(0.5),
        lambda p, x, u: dist.Categorical(p["matrix"][x]),
        lambda p, x, u: dist.Poisson(1 + x * p["rate"]),
    )
    result, rates = fit(model, y), np.linspace(0.01, 15, 300)
    tables = [stats.poisson.pmf(np.c_[y], [1, 1 + rate]) for rate in rates]
    states, scores = zip(*(forward_backward(np.ones(2), matrix, t) for t in tables), strict=True)
    weights = special.softmax(scores + stats.gamma.logpdf(rates, 4))
    assert not result.attrs["guide"]
    assert_chain_mean(result.posterior["rate"], weights @ rates, precision=0.05)
    shares = weights @ np.array(states)[..., 1]
    binomial = np.sqrt(shares * (1 - shares) / 4000)
    assert_chain_mean(result.states["x"], shares, precision=0.02, least_error=binomial)


def test_a_positive_state_with_gaps():
    y = np.array([np.nan, 3, 0, 1, np.nan, np.nan, 9, 6, 2, np.nan])
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Gamma(3.0, 1.0),
        lambda p, x, u: dist.Gamma(5.0, 5 / (1 + 0.6 * x)),
        lambda p, x, u: dist.Poisson(x),
    )
    result, grid = fit(model, y), np.linspace(0.01, 40, 1500)
    transition = stats.gamma.pdf(grid, 5, scale=(1 + 0.6 * grid[:, None]) / 5)
    likelihood = np.nan_to_num(stats.poisson.pmf(y[:, None], grid), nan=1.0)
    exact, _ = forward_backward(stats.gamma.pdf(grid, 3), transition, likelihood)
    assert result.attrs["guide"]
    assert_chain_mean(result.states["x"], exact @ grid, precision=0.08)


def test_vague_priors_and_a_poor_start_on_river_flows():
    y = nile.load().data["volume"].to_numpy()
    model = pgjax.StateSpaceModel(
        {"level_sd": dist.LogNormal(0.0, 10.0), "noise_sd": dist.LogNormal(0.0, 10.0)},
        lambda p, u: dist.Normal(0.0, 1e4),
        lambda p, x, u: dist.Normal(x, p["level_sd"]),
        lambda p, x, u: dist.Normal(x, p["noise_sd"]),
    )
    result = fit(model, y, init={"level_sd": 0.5, "noise_sd": 1e4})
    cells = np.stack(np.meshgrid(np.linspace(1.6, 5.0, 13), np.linspace(4.2, 5.3, 13)), -1)
    cells = cells.reshape(-1, 2)

    def log_posterior(cell):
        system = models.linear(len(y), 0.0, 1.0, np.exp(2 * cell[0]), 1.0, np.exp(2 * cell[1]))
        system.state_noise[0] = 1e8
        return kalman_filter(system, y)[2] + stats.norm.logpdf(cell, 0, 10).sum()

    draws = np.log(np.stack([result.posterior[n] for n in ("level_sd", "noise_sd")], -1))
    expected = special.softmax([log_posterior(cell) for cell in cells]) @ cells
    assert "guided_tries" in result.attrs["moves"]
    assert_chain_mean(draws, expected, precision=np.array([0.015, 0.004]))


def test_a_large_level_that_barely_moves():
    y = 4e6 + np.random.default_rng(0).normal(0, 0.02, 20).cumsum()
    system = models.linear(len(y), 0.0, 1.0, 1e-4, 1.0, 4e-4)
    system.offset[0], system.state_noise[0] = 4e6, 1.0
    result, exact = fit(models.SCALAR, y, inputs=system._asdict()), kalman_smoother(system, y)
    assert result.attrs["precision"] == "float64"
    assert not jax.config.jax_enable_x64
    assert_chain_gaussian(result.states["x"], exact.mean, exact.covariance, pairs=False)


def test_more_parameters_than_independent_tries_can_cover():
    rng, size = np.random.default_rng(0), 20
    u = rng.normal(size=(60, size))
    y = u @ rng.normal(size=size) + rng.normal(size=60)
    prior = {"b": dist.Normal(jnp.zeros(size), 3.0)}
    result = fit(
        autoregression(lambda p, x, u: dist.Normal(x + u @ p["b"], 0.2), 1.0, prior), y, inputs=u
    )
    system = models.linear(60, 0.5, 0.7, 1.0, 1.0, 1.0)
    system.state_noise[0] = 4.0
    path = kalman_smoother(system, np.full(60, np.nan))
    weighted = np.linalg.solve(path.covariance + 0.04 * np.eye(60), u).T
    covariance = np.linalg.inv(weighted @ u + np.eye(size) / 9)
    assert "whitened_hamiltonian" in result.attrs["moves"]
    mean = covariance @ weighted @ (y - path.mean)
    assert_chain_gaussian(result.posterior["b"], mean, covariance, pairs=False)


def test_counts_of_a_million_with_a_closed_over_array():
    """The data fit in 32 bits, but the textbook form of their log probability does not."""
    exposure, y = np.array([1e6, 2e6, 1.5e6]), np.array([1_000_900, 1_998_700, 1_501_000])
    first = dist.Normal(jnp.zeros(()), jnp.ones(()))
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: first,
        lambda p, x, u: dist.Normal(0.0, 1.0),
        lambda p, x, u: dist.Poisson((jnp.exp(x) * exposure)[u]).mask(u >= 0),
    )
    result = fit(model, y)
    # A million counts swamp the prior: the rate is Gamma(y), whose logarithm has these moments.
    mean, variance = special.digamma(y) - np.log(exposure), special.polygamma(1, y)
    assert result.attrs["precision"] == "float64"
    assert_chain_gaussian(result.states["x"], mean, np.diag(variance))
    assert jax.jit(lambda x: x * exposure)(1.0).dtype == jnp.float32


def test_parts_without_noise_follow_their_parameters():
    """A known first level that depends on θ, and a lagged copy of the state."""
    model = pgjax.StateSpaceModel(
        {"start": dist.Normal(1.0, 2.0)},
        lambda p, u: {"now": dist.Normal(p["start"], 0.0), "before": dist.Delta(0.0)},
        lambda p, x, u: {
            "now": dist.Normal(0.6 * x["now"] + 0.3 * x["before"]),
            "before": dist.Delta(x["now"]),
        },
        lambda p, x, u: dist.Normal(x["now"], 1.5),
    )
    y = np.array([2.0, 0.5, 3.1, 2.2, -0.4, 1.0])
    system = models.linear(6, 0.0, [[0.6, 0.3], [1, 0]], np.diag([1.0, 0]), [[1, 0]], 1.5**2)
    system.offset[0], system.state_noise[0] = [1, 0], np.diag([4.0, 0])
    result, exact = fit(model, y), kalman_smoother(system, y)
    np.testing.assert_array_equal(result.states["now"][..., 0], result.posterior["start"])
    np.testing.assert_array_equal(result.states["before"][..., 1:], result.states["now"][..., :-1])
    assert_chain_gaussian(result.states["now"], exact.mean[::2], exact.covariance[::2, ::2])


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_counts_of_twenty_million_with_a_gap(family):
    y = pd.Series([20_000_000, 20_011_000, None, 19_996_500], dtype="Int64")
    total, centre = 80_000_000, np.log(1 / 3) if family == "binomial" else np.log(2e7)
    laws = {
        "poisson": lambda x: dist.Poisson(jnp.exp(x)),
        "binomial": lambda x: dist.Binomial(total, logits=x),
    }
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Normal(centre, 5e-4),
        lambda p, x, u: dist.Normal(x, 3e-4),
        lambda p, x, u: laws[family](x),
    )
    grid, counts = (
        centre + np.linspace(-3e-3, 3e-3, 600),
        y.to_numpy(float, na_value=np.nan)[:, None],
    )
    table = stats.poisson.pmf(counts, np.exp(grid))
    if family == "binomial":
        table = stats.binom.pmf(counts, total, special.expit(grid))
    steps = stats.norm.pdf(grid, grid[:, None], 3e-4)
    exact, _ = forward_backward(
        stats.norm.pdf(grid, centre, 5e-4), steps, np.nan_to_num(table, nan=1)
    )
    mean = exact @ grid
    variance = (exact * (grid - mean[:, None]) ** 2).sum(1)
    assert_chain_gaussian(fit(model, y).states["x"], mean, np.diag(variance), pairs=False)


def test_gaps_in_a_numpyro_model():
    y = np.array([np.nan, 1.4, 0.2, np.nan, 1.6, np.nan])
    for model, system, name in (
        (scan_models.running_sum, models.linear(6, 0.0, 1.0, 0.49, 1.0, 1.0), "level"),
        (seen_after_the_scan, models.linear(6, 0.0, 0.8, 1.0, 1.0, 1.0), "x"),
    ):
        exact = kalman_smoother(system, y)
        assert_chain_gaussian(fit(model, y, guide=False).states[name], exact.mean, exact.covariance)


def seen_after_the_scan(y):
    numpyro.sample("y", dist.Normal(scan_models.walk(len(y))[1], 1.0), obs=y)


@pytest.mark.slow
def test_rounding_does_not_bias_a_hundred_thousand_times():
    rng, length = np.random.default_rng(0), 100_000
    y = rng.normal(0, 0.3, length).cumsum() + rng.normal(size=length)
    model = pgjax.models.local_level(y, noise_sd=1.0, level_sd=dist.Uniform(0.1, 1.0))
    result = fit(model, y, num_particles=16, num_warmup=40, num_samples=100, keep_paths="summary")
    peer = UnobservedComponents(y, "local level")
    grid = np.linspace(0.285, 0.315, 31)
    weights = special.softmax([peer.loglike(np.array([1.0, sd**2])) for sd in grid])
    assert_chain_mean(result.posterior["level_sd"], weights @ grid, precision=3e-4)
    smoothed = peer.smooth(np.array([1.0, (weights @ grid) ** 2]))
    mean, sd = result.state_summary["x"].values
    exact_sd = np.sqrt(smoothed.smoothed_state_cov[0, 0])
    assert abs(np.mean((mean - smoothed.smoothed_state[0]) / exact_sd)) < 0.002
    assert abs(np.mean(sd / exact_sd) - 1) < 0.01
