"""Linear and partly linear models at the defaults, against grids and Kalman filters."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from statsmodels.datasets import macrodata
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.tsa.statespace.sarimax import SARIMAX

import pgjax
from benchmarks import linear
from tests import models
from tests.adaptation.test_hard_states import check_switching_level
from tests.exact import assert_chain_mean, assert_gaussian, forward_backward, kalman_filter

KEY = jax.random.key(0)


def fit(model, y, moves, **options):
    result = pgjax.sample(KEY, model, y, progress=False, **options)
    assert result.attrs["moves"] == moves and result.attrs["converged"]
    assert np.isfinite(result.sample_stats["lp"]).all()
    return result


def assert_posterior(draws, grid, log_densities):
    """The mean and the mean square, in the SDs of the exact posterior."""
    weights = special.softmax(log_densities)
    mean = weights @ grid
    scores = (draws.values - mean) / np.sqrt(weights @ (grid - mean) ** 2)
    assert_chain_mean(np.stack([scores, scores**2], -1), [0, 1], precision=0.12)


def test_an_arima_model_without_observation_noise_from_a_diffuse_start(tmp_path):
    shocks = np.random.default_rng(0).normal(size=81)
    y, grid = 50 + (shocks[1:] + 0.5 * shocks[:-1]).cumsum(), np.linspace(-0.99, 0.99, 100)

    def transition(p, x, u):
        shock = jnp.array([1, p["ma"]])
        return dist.MultivariateNormal(jnp.array([x.sum(), 0]), jnp.outer(shock, shock))

    model = pgjax.StateSpaceModel(
        {"ma": dist.Uniform(-1, 1)},
        lambda p, u: dist.Normal(jnp.zeros(2), jnp.array([1e6, abs(p["ma"])])),
        transition,
        lambda p, x, u: dist.Delta(x[0]),
    )
    pgjax.sample(KEY, model, y, num_samples=50, checkpoint=tmp_path, progress=False)
    result = fit(model, y, "kalman_tries", checkpoint=tmp_path)
    peer = SARIMAX(np.diff(y), order=(0, 0, 1))
    assert_posterior(result.posterior["ma"], grid, [peer.loglike([ma, 1.0]) for ma in grid])
    np.testing.assert_allclose(result.states["x"][..., 0] - y, 0, atol=1e-6)
    ahead = pgjax.forecast(KEY, model, result, 1).predictions["y"][..., 0]
    assert_chain_mean(ahead - result.states["x"].values[:, :, -1].sum(-1), 0.0, precision=0.03)


def test_particles_that_cannot_meet_an_exact_observation_say_so():
    model = dataclasses.replace(models.DRIFT, observation=lambda p, x, u: dist.Delta(x))
    with pytest.raises(pgjax.SamplingError, match="has no noise"):
        pgjax.sample(KEY, model, models.DRIFT_Y, guide=False, progress=False)


def level_and_slope(seen):
    """The slope is fixed but unknown, so that a grid over it and the level is exact."""
    return pgjax.StateSpaceModel(
        {"sd": dist.HalfNormal(0.5)},
        lambda p, u: dist.Normal(jnp.zeros(2), jnp.array([1.0, 0.1])),
        lambda p, x, u: dist.Normal(jnp.array([x.sum(), x[1]]), jnp.array([p["sd"], 0])),
        lambda p, x, u: seen(x[0]),
    )


@pytest.mark.parametrize(
    ("seen", "law", "moves"),
    [
        (
            lambda x: dist.Poisson(jnp.exp(x)),
            lambda x: stats.poisson(np.exp(x)).pmf,
            "guided_kalman_tries",
        ),
        (lambda x: dist.StudentT(3, x), lambda x: stats.t(3, x).pdf, "hamiltonian kalman_tries"),
    ],
    ids=["Poisson", "Student-t"],
)
def test_a_trend_under_other_observations(seen, law, moves):
    y = np.array([1, 0, 0, 2, 1, np.nan, 3, 9, 2, 4, 0, 5, 3, 6, 4])
    levels, slopes = np.linspace(-5, 11, 400), np.linspace(-0.3, 0.45, 16)
    grid = np.arange(0.025, 2, 0.05)
    table = np.where(np.isnan(y)[:, None], 1, law(levels)(np.nan_to_num(y)[:, None]))
    heights, lasts = np.zeros((2, len(grid), len(slopes)))
    for (i, sd), (j, slope) in itertools.product(enumerate(grid), enumerate(slopes)):
        steps = special.softmax(-0.5 * ((levels - levels[:, None] - slope) / sd) ** 2, 1)
        smoothed, total = forward_backward(stats.norm.pdf(levels), steps, table)
        heights[i, j], lasts[i, j] = total - 2 * sd**2 - 50 * slope**2, smoothed[-1] @ levels
    result = fit(level_and_slope(seen), y, moves)
    assert_posterior(result.posterior["sd"], grid, special.logsumexp(heights, 1))
    last = (special.softmax(heights) * lasts).sum()
    assert_chain_mean(result.states["x"][..., -1, 0], last, precision=0.04)


def test_a_trend_with_stochastic_volatility_against_importance_sampling():
    y, rng = np.array([0.0, 0.3, 3.0, -1.0, 2.5, 2.4, 2.6, 2.5]), np.random.default_rng(0)
    sd = np.abs(rng.normal(0, 0.3, (400_000, 2)))
    h, mean, variance, heights = rng.normal(0, 1.5, sd.shape), y[0], 9.0, 0.0
    for t, value in enumerate(y):
        if t:
            h = rng.normal(h, sd)
            variance = variance + np.exp(h[:, 0])
        total = variance + np.exp(h[:, 1])
        heights = heights + stats.norm.logpdf(value, mean, np.sqrt(total))
        mean, variance = mean + variance / total * (value - mean), variance - variance**2 / total
    result = fit(linear.trend_volatility(y).model, y, "elementwise_hamiltonian")
    draws = [result.posterior["sd"], result.states["h"][:, :, -1], result.states["trend"][..., -1]]
    exact = special.softmax(heights) @ np.column_stack([sd, h, mean])
    assert_chain_mean(np.dstack(draws), exact, precision=0.05)


@pytest.mark.slow
def test_many_volatilities_agree_with_each_alone():
    y = linear.simulated_returns(60, 6)
    together = fit(linear.volatilities(y).model, y, "elementwise_hamiltonian", num_samples=2000)
    alone = fit(linear.volatilities(y[:, :1]).model, y[:, :1], "guided_tries", num_samples=2000)
    for name in "mu", "phi", "sigma":
        ours, theirs = (own.posterior[name].values[..., 0] for own in (together, alone))
        assert_chain_mean((ours - theirs) / theirs.std(), 0.0, precision=0.06)


@pytest.mark.slow
def test_sharp_counts_far_from_the_start_leave_no_chain_frozen():
    """The differences between the groups' slopes are those of their own regressions."""
    rng, times = np.random.default_rng(0), np.arange(20)
    odds = np.linspace(-5, -2, 9) + rng.normal(0, 0.05, (20, 1)).cumsum(0)
    y = rng.binomial(3000, special.expit(odds))
    model = pgjax.StateSpaceModel(
        {"line": dist.Normal(0, 10).expand([2, 9])},
        lambda p, u: dist.Normal(0, 0.05),
        lambda p, x, u: dist.Normal(x, 0.05),
        lambda p, x, t: dist.Binomial(3000, logits=p["line"][0] + p["line"][1] * t + x),
    )
    slopes = fit(model, y, "elementwise_hamiltonian").posterior["line"].values[:, :, 1]
    own = [
        GLM(np.c_[k, 3000 - k], np.c_[0 * times + 1, times], families.Binomial()).fit() for k in y.T
    ]
    means, errors = np.array([(each.params[1], each.bse[1]) for each in own]).T
    scores = (np.diff(slopes) - np.diff(means)) / np.hypot(errors[1:], errors[:-1])
    assert np.abs(scores.mean((0, 1))).max() < 0.2
    np.testing.assert_allclose(scores.std((0, 1)), 1, atol=0.1)


@pytest.mark.slow
def test_three_factors_behind_twenty_series():
    case, truth = linear.factors(150, 20, 3)
    result = fit(case.model, case.y, "kalman_hamiltonian")
    loadings = result.posterior["loadings"].values.reshape(-1, 20, 3)
    assert (np.abs(loadings.mean(0) - truth) <= 5 * loadings.std(0)).all()


def test_the_filter_of_a_sharply_observed_trend_is_exact():
    y = 100 * np.log(macrodata.load_pandas().data["realgdp"].to_numpy())
    sds = {"level_sd": 0.7, "slope_sd": 0.15, "noise_sd": 0.2}
    model = pgjax.models.local_trend(y)
    first = model.initial({}, 0)
    system = models.linear(len(y), 0.0, [[1, 1], [0, 1]], np.diag([0.49, 0.0225]), [[1, 0]], 0.04)
    system.offset[0] = [first[name].loc for name in ("level", "slope")]
    system.state_noise[0] = np.diag([first[name].scale ** 2 for name in ("level", "slope")])
    _, filtered, total = kalman_filter(system, y)
    found = pgjax.particle_filter(KEY, model, y, sds)
    assert found.attrs["log_likelihood"] == pytest.approx(total, abs=1e-6)
    for t in (0, 1, 100):
        draws = np.column_stack([found.states[name][0, :, t] for name in ("level", "slope")])
        assert_gaussian(draws, *filtered[t])


def test_a_filter_that_would_collapse_takes_a_guide():
    y, grid = np.array([3000, 3300, np.nan, 2500, 9000, 8800]), np.linspace(7, 10, 3000)
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Normal(8.0, 1.0),
        lambda p, x, u: dist.Normal(x, 0.15),
        lambda p, x, u: dist.Poisson(jnp.exp(x)),
    )
    table = np.nan_to_num(stats.poisson.pmf(y[:, None], np.exp(grid)), nan=1.0)
    laws = stats.norm.pdf(grid, 8), stats.norm.pdf(grid, grid[:, None], 0.15)
    exact = forward_backward(*(law * (grid[1] - grid[0]) for law in laws), table)[1]
    found = pgjax.particle_filter(KEY, model, y, {})
    assert found.attrs["log_likelihood"] == pytest.approx(exact, abs=0.05)
    assert found.sample_stats["log_likelihood"].sum() == pytest.approx(exact, abs=0.05)


def test_a_filter_that_has_collapsed_gives_no_number():
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Poisson(100.0),
        lambda p, x, u: dist.Poisson(x),
        lambda p, x, u: dist.Normal(x),
    )
    with pytest.warns(UserWarning, match="collapsed at time 1"):
        found = pgjax.particle_filter(KEY, model, [100, 400], {})
    assert np.isnan(found.attrs["log_likelihood"])
    assert np.isnan(found.sample_stats["log_likelihood"]).values.tolist() == [False, True]


@pytest.mark.slow
def test_a_level_that_is_linear_given_its_regime():
    def draw(model, y):
        result = pgjax.sample(jax.random.key(0), model, y, progress=False)
        assert "given part of the state" in result.attrs["sampler"]
        return {n: a.values for group in ("posterior", "states") for n, a in result[group].items()}

    check_switching_level(draw)
