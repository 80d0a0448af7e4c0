"""Structural and other ready models, against statsmodels and SciPy at fixed parameters."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from scipy import stats

import pgjax
from pgjax import components, models
from pgjax.distributions.stationary import stationary

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = pd.DataFrame(RNG.standard_normal((40, 3)), columns=["price", "unused", "rain"])
Y = RNG.standard_normal(40).cumsum() + np.sin(np.arange(40) * np.pi / 2) + 2 * X["price"].to_numpy()
Y[[20, 21]] = np.nan
WIDE = 1e4  # an SD of the first state, after a few rows of which the start no longer counts


def terms(model, theta, y=Y, inputs=None):
    found = pgjax.particle_filter(KEY, model, y, theta, inputs=inputs, num_particles=2)
    return found.sample_stats["log_likelihood"].values


def theirs(parameters, **options):
    model = sm.tsa.UnobservedComponents(Y, **options)
    model.ssm.initialize_approximate_diffuse(WIDE**2)
    return model.loglikeobs([parameters[name] for name in model.param_names])


def test_a_trend_a_season_and_a_regression():
    parts = components.trend(), components.seasonal(4), components.regression(["rain", "price"])
    wide = dict.fromkeys(["trend_start_sd", "trend_start_slope_sd", "seasonal_start_sd"], WIDE)
    theta = {
        "trend_sd": 0.5,
        "trend_slope_sd": 0.1,
        "seasonal_sd": 0.2,
        "noise_sd": 0.7,
        "b": [-1, 2],
    }
    variances = {"level": 0.25, "trend": 0.01, "seasonal": 0.04, "irregular": 0.49}
    parameters = {f"sigma2.{n}": v for n, v in variances.items()} | {"beta.x1": -1, "beta.x2": 2}
    exact = theirs(parameters, level="lltrend", seasonal=4, exog=X[["rain", "price"]].to_numpy())
    found = terms(models.structural(Y, *parts, **wide), theta, inputs=X)
    np.testing.assert_allclose(found[6:], exact[6:], atol=1e-4)


def test_a_smooth_trend_and_two_waves_of_which_one_is_fractional():
    parts = (
        components.trend(smooth=True),
        components.seasonal(7.5, harmonics=2),
        components.seasonal(3, harmonics=1),
    )
    wide = [
        "trend_start_sd",
        "trend_start_slope_sd",
        "seasonal_7.5_start_sd",
        "seasonal_3_start_sd",
    ]
    theta = {"trend_slope_sd": 0.1, "seasonal_7.5_sd": 0.2, "seasonal_3_sd": 0.3, "noise_sd": 0.7}
    variances = {
        "trend": 0.01,
        "freq_seasonal_7.5(2)": 0.04,
        "freq_seasonal_3(1)": 0.09,
        "irregular": 0.49,
    }
    waves = [{"period": 7.5, "harmonics": 2}, {"period": 3, "harmonics": 1}]
    exact = theirs(
        {f"sigma2.{n}": v for n, v in variances.items()}, level="strend", freq_seasonal=waves
    )
    found = terms(models.structural(Y, *parts, **dict.fromkeys(wide, WIDE)), theta)
    np.testing.assert_allclose(found[10:], exact[10:], atol=1e-4)


def gaussian(covariance, y=Y):
    seen = ~np.isnan(y)
    return stats.multivariate_normal.logpdf(y[seen], None, covariance[np.ix_(seen, seen)])


def test_a_cycle_a_damped_trend_a_drifting_coefficient_and_ones_own():
    own = components.Component(
        "decay",
        lambda scale: {"sd": dist.HalfNormal(scale.step)},
        transition=lambda p, x, u: dist.Normal(0.6 * x, p["sd"]),
        initial=lambda p, u: dist.Normal(0.0, p["sd"] / 0.8),
    )
    parts = (
        components.cycle(),
        components.trend(smooth=True, damped=True),
        components.regression("price", drifting=True),
    )
    starts = {
        "trend_start": 0.0,
        "trend_start_sd": 2.0,
        "trend_start_slope_sd": 0.3,
        "regression_start_sd": 1.5,
    }
    theta = {
        "cycle_sd": 0.4,
        "cycle_period": 9.0,
        "cycle_damping": 0.9,
        "trend_slope_sd": 0.3,
        "trend_damping": 0.7,
    }
    theta |= {"regression_sd": [0.2], "decay_sd": 0.8, "noise_sd": 0.5}
    t, price = np.arange(40), X["price"].to_numpy()
    lag = t[:, None] - t
    sums = 0.3 * (lag > 0) @ np.tril(0.7 ** np.abs(lag))
    covariance = 0.16 / 0.19 * 0.9 ** np.abs(lag) * np.cos(2 * np.pi * lag / 9) + 4 + sums @ sums.T
    covariance += np.outer(price, price) * (2.25 + 0.04 * np.minimum.outer(t, t))
    covariance += 0.6 ** np.abs(lag) + 0.25 * np.eye(40)
    found = terms(models.structural(Y, *parts, own, **starts), theta, inputs=X)
    assert found.sum() == pytest.approx(gaussian(covariance))


@pytest.mark.parametrize(("p", "d", "q"), [(3, 0, 1), (1, 1, 2), (0, 2, 1)])
def test_arima(p, d, q):
    ar, ma = [0.5, -0.3, 0.2][:p], [0.4, 0.1][:q]
    theta = {"sd": 1.3} | ({"ar": ar} if p else {}) | {"ma": ma}
    model = models.arima(Y, p, d, q, mean=0.0, **({"start_sd": WIDE} if d else {}))
    exact = sm.tsa.SARIMAX(Y, order=(p, d, q)).loglikeobs(np.array([*ar, *ma, 1.69]))
    np.testing.assert_allclose(terms(model, theta)[d + 1 :], exact[d + 1 :], atol=1e-3)


@settings(max_examples=5)
@given(st.lists(st.floats(-2, 2), min_size=4, max_size=4), st.sampled_from([1, -1]))
def test_the_prior_of_arma_coefficients(z, sign):
    with jax.enable_x64(True):
        (transform,), z = stationary(4, sign).transforms, jnp.array(z)
        coefficients = transform(z)
        assert np.abs(np.linalg.eigvals(np.vstack([sign * coefficients, np.eye(3, 4)]))).max() < 1
        slope = np.linalg.slogdet(jax.jacfwd(transform)(z))[1]
        exact = stats.norm.logpdf(z, 0, 0.9).sum() - slope
        assert stationary(4, sign).log_prob(coefficients) == pytest.approx(exact)


def test_two_factors():
    y, loadings = X.to_numpy(), np.array([[0.9, 0], [0.3, 0.6], [-0.4, 0.2]])
    theta = {
        "leading": [0.9, 0.6],
        "loadings": [0.3, -0.4, 0.2],
        "sd": [0.5, 0.6, 0.7],
        "phi": [0.8, -0.2],
    }
    exact = sm.tsa.DynamicFactor(y, k_factors=2, factor_order=1).loglikeobs(
        np.r_[loadings.ravel(), np.square(theta["sd"]), 0.8, 0, 0, -0.2]
    )
    np.testing.assert_allclose(
        terms(models.dynamic_factor(X, 2, mean=0.0), theta, X), exact, atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "law"),
    [
        ({"family": "student_t", "nu": 4.0, "noise_sd": 2.0}, lambda x: stats.t(4, x, 2)),
        ({"family": "poisson", "exposure": "n"}, lambda x: stats.poisson(np.exp(x) * [9, 8, 7])),
        (
            {"family": "negative_binomial", "dispersion": 3.0},
            lambda x: stats.nbinom(3, 3 / (3 + np.exp(x))),
        ),
        (
            {"family": "binomial", "trials": "n"},
            lambda x: stats.binom([9, 8, 7], 1 / (1 + np.exp(-x))),
        ),
    ],
)
def test_the_families(options, law):
    y, x = np.array([3, 0, 5]), np.array([0.2, -0.4, 0.5])
    fixed = {"level_sd": 1.0, "level_start": 0.0, "level_start_sd": 1.0}
    target = models.structural(y, components.level(), **fixed, **options).condition(
        y, {"n": [9, 8, 7]}
    )
    seen = law(x).logpmf(y) if hasattr(law(x).dist, "pmf") else law(x).logpdf(y)
    exact = seen.sum() + stats.norm.logpdf(np.diff(x, prepend=0)).sum()
    assert target.log_density({}, {"level": x}) == pytest.approx(exact, rel=1e-5)


def test_capture_histories_have_the_cormack_jolly_seber_likelihood():
    target = models.capture_recapture(survival=0.7, detection=0.4, marking=0.5).condition(
        [0, 1, 0, 1, 0]
    )
    paths = np.array([*itertools.product(range(4), repeat=5)])
    total = np.exp(jax.vmap(lambda path: target.log_density({}, path))(paths)).sum()
    assert total == pytest.approx(0.25 * (0.7 * 0.6) * (0.7 * 0.4) * (1 - 0.7 * 0.4), rel=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: models.structural(Y, components.level), "no component"),
        (lambda: models.structural(Y, components.regression(1)), "with a state"),
        (lambda: models.structural(Y, *2 * [components.level()]), "claim the name"),
        (lambda: models.structural(Y, components.level(), family="poisson"), "counts"),
        (lambda: models.structural(Y, components.level(), trials=3), "needs the family"),
        (lambda: models.structural(Y, components.level(), sd=1), "no parameter 'sd'"),
        (lambda: models.structural(X, components.level()), "one series"),
        (lambda: components.seasonal(4, harmonics=3), "at most 2"),
        (
            lambda: models.structural(Y, components.level(), components.regression(1)).condition(Y),
            "as `inputs`",
        ),
        (
            lambda: models.structural(
                Y, components.level(), components.regression("tax")
            ).condition(Y, X),
            "'tax'",
        ),
    ],
)
def test_a_wrong_model_is_refused(make, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        make()


def test_a_fit_shows_each_component():
    parts = components.level(), components.seasonal(4), components.regression(["price"])
    fit = pgjax.sample(KEY, models.structural(Y, *parts), Y, inputs=X, progress=False)
    assert fit.attrs["converged"] and fit.attrs["method"] == "kalman"
    assert abs(fit.posterior["b"].mean() - 2) < 3 * fit.posterior["b"].std()
    np.testing.assert_allclose(
        fit.states["regression"], fit.posterior["b"].values * X["price"].values, atol=1e-4
    )
    assert [axis.get_ylabel() for axis in pgjax.plot_components(fit)] == [
        "y",
        "level",
        "regression",
        "seasonal",
    ]
    pyplot.close("all")
