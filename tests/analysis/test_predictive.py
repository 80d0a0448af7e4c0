"""`simulate`, `forecast`, `particle_filter` and the plots, against the Kalman filter."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from scipy import stats

import pgjax
from tests import models
from tests.exact import (
    Mismatch,
    assert_chain_gaussian,
    assert_gaussian,
    kalman_filter,
    kalman_smoother,
)

KEY = jax.random.key(0)
DATES = pd.date_range("2001-01-31", periods=10, freq="ME")
INPUTS = pd.DataFrame(
    {"push": [0, 0, 0, 2, 0, 0, 0, 0, -3, 0.0], "noise": 0.5 + np.arange(10) / 9}, DATES
)
Y = pd.Series([0.4, 1.1, 0.2, 2.9, 2.0, 1.7, 0.6], DATES[:7])

# y[t] = x[t] + 0.5·y[t-1] + noise, with an unknown drift.
MODEL = pgjax.StateSpaceModel(
    {"drift": dist.Normal(0.0, 0.5)},
    lambda p, u: dist.Normal(0.0, 1.0),
    lambda p, x, u: dist.Normal(p["drift"] + 0.6 * x + u["push"], 0.7),
    lambda p, x, u, *, past: dist.Normal(x + 0.5 * past[0], u["noise"]),
    lags=1,
)


def system(length, drift_variance=0.25):
    """For rows 1 to `length`, with the state (drift, x, y), whose last part is observed."""
    push, noise = INPUTS.to_numpy()[1 : length + 1].T
    slope = [[1, 0, 0], [1, 0.6, 0], [1, 0.6, 0.5]]
    made = models.linear(
        length, np.c_[0 * push, push, push], slope, np.zeros((3, 3)), [[0, 0, 1]], 0
    )
    made.state_noise[:, 1:, 1:] = 0.49
    made.state_noise[0] = [[drift_variance, 0, 0], [0, 1, 1], [0, 1, 1]]
    made.state_noise[:, 2, 2] += noise**2
    made.offset[0] = 0, 0, 0.5 * Y.iloc[0]
    return made


def part(law, cells):
    return law.mean[cells], law.covariance[np.ix_(cells, cells)]


def joined(states, y):
    return np.stack([states, y], -1).reshape(*states.shape[:2], -1)


def x_and_y(times):
    return [3 * t + i for t in times for i in (1, 2)]


@pytest.fixture(scope="module")
def fit():
    return pgjax.sample(KEY, MODEL, Y, inputs=INPUTS[:7], progress=False)


def test_the_posterior_of_a_model_with_lags(fit):
    exact = part(kalman_smoother(system(6), Y[1:].to_numpy()), [0, *range(1, 18, 3)])
    assert list(fit.states.indexes["time"]) == list(DATES[1:7])
    assert_chain_gaussian(np.dstack([fit.posterior["drift"], fit.states["x"]]), *exact)


def test_prior_predictive_draws_feed_their_own_past():
    made = pgjax.simulate(KEY, MODEL, Y, inputs=INPUTS[:7], num_draws=20_000)
    draws = np.dstack([made.prior["drift"], joined(made.states["x"], made.prior_predictive["y"])])
    exact = kalman_smoother(system(6), np.full(6, np.nan))
    assert_gaussian(draws[0], *part(exact, [0, *x_and_y(range(6))]))


def test_posterior_predictive_draws_follow_each_path(fit):
    y = pgjax.simulate(KEY, MODEL, fit).posterior_predictive["y"]
    noise = y - fit.states["x"] - 0.5 * y.shift(time=1, fill_value=Y.iloc[0])
    assert_gaussian(noise.values.reshape(-1, 6), 0.0, np.diag(INPUTS["noise"][1:7] ** 2))
    assert "posterior_predictive" not in fit.children


def check_forecast(fit, inputs):
    ahead = pgjax.forecast(KEY, MODEL, fit, inputs=inputs)
    exact = kalman_smoother(system(9), np.r_[Y[1:], [np.nan] * 3])
    draws = np.dstack([fit.posterior["drift"], joined(ahead.states["x"], ahead.predictions["y"])])
    assert_chain_gaussian(draws, *part(exact, [0, *x_and_y([6, 7, 8])]))
    assert list(ahead.predictions.indexes["time"]) == list(DATES[7:])


def test_a_forecast_with_future_inputs_and_dates(fit, tmp_path):
    check_forecast(fit, INPUTS[7:][["noise", "push"]])
    fit.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    with xr.open_datatree(tmp_path / "fit.nc") as opened:
        check_forecast(opened, INPUTS[7:].to_dict("list"))
    with pytest.raises(Mismatch):
        check_forecast(fit, INPUTS.iloc[[6, 6, 6]].set_axis(DATES[7:]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"horizon": 3}, "future rows"),
        ({"horizon": 2, "inputs": INPUTS[7:]}, "horizon is 2.*3 rows"),
        ({"inputs": INPUTS[8:]}, "hole before row 7"),
        ({"inputs": INPUTS}, "7 past rows.*only the future"),
        ({"inputs": INPUTS.reset_index(drop=True)}, "begins with the past rows"),
        ({"inputs": INPUTS[7:][["push"]]}, "same columns"),
        ({"inputs": INPUTS[7:].replace(-3.0, np.nan)}, r"2001-09-30.*NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_future_is_refused(fit, arguments, message):
    with pytest.raises(ValueError, match=message):
        pgjax.forecast(KEY, MODEL, fit, **arguments)


def test_an_array_indexed_past_its_end_is_an_error(fit):
    def transition(p, x, u, *, t):
        return dist.Normal(x + jnp.ones(8)[t])

    model = dataclasses.replace(MODEL, transition=transition)
    with pytest.raises(ValueError, match=r"2001-09-30.*past its end"):
        pgjax.forecast(KEY, model, fit, inputs=INPUTS[7:])


def test_large_counts_are_simulated_exactly_and_overflow_is_marked():
    model = pgjax.StateSpaceModel(
        {"rate": dist.LogNormal(0.0, 30.0)},
        lambda p, u: dist.Poisson(p["rate"]),
        lambda p, x, u: dist.Binomial(x, 0.5),
        lambda p, x, u: dist.Binomial(x, 0.2),
    )
    made = pgjax.simulate(KEY, model, 2, theta={"rate": 4e10}, num_draws=5000)
    assert_gaussian(made.prior_predictive["y"][0, :, 1].values, 4e9, np.array([[4e9]]))
    with pytest.warns(UserWarning, match="overflowed"):
        made = pgjax.simulate(KEY, model, 2)
    lost = made.prior_predictive["y"].isnull().all("time")
    np.testing.assert_array_equal(lost, made.prior["rate"] > 2**62)


def test_the_filter_matches_the_kalman_filter():
    size, y = 20_000, Y[1:].to_numpy()
    found = pgjax.particle_filter(
        KEY, MODEL, Y, {"drift": 0.0}, inputs=INPUTS[:7], num_particles=size
    )
    predicted, filtered, total = kalman_filter(system(6, 0.0), y)
    terms = [
        stats.norm.logpdf(v, m[2], c[2, 2] ** 0.5) for v, (m, c) in zip(y, predicted, strict=True)
    ]
    mean, sd = np.transpose([(m[1], c[1, 1] ** 0.5) for m, c in filtered])
    # Five standard errors, if resampling doubles the variance of importance sampling.
    tolerance = 5 * np.sqrt(2 / found.sample_stats["ess"].values.min())
    assert tolerance < 0.1
    np.testing.assert_allclose(found.sample_stats["log_likelihood"], terms, atol=tolerance)
    assert found.attrs["log_likelihood"] == pytest.approx(total, abs=2 * tolerance)
    scores = (found.states["x"][0] - mean) / sd
    np.testing.assert_allclose([scores.mean("draw"), scores.std("draw") - 1], 0, atol=tolerance)


def test_a_filter_that_dies_names_the_date():
    y = pd.Series([6, 5, 11], DATES[:3])
    with pytest.raises(pgjax.SamplingError, match=r"time 2 \(2001-03-31\).*impossible"):
        pgjax.particle_filter(KEY, models.HERD, y, {"survival": 0.9})


def test_the_plots_show_the_numbers_and_keep_names_as_text(fit):
    name = r"$\cost$"
    fit = fit.copy()
    ahead = pgjax.forecast(KEY, MODEL, fit, inputs=INPUTS[7:])
    fit["states"] = xr.DataTree(fit.states.to_dataset().rename(x=name))
    for axes, expected in (
        (pgjax.plot_states(fit), fit.states[name].median(["chain", "draw"])),
        (pgjax.plot_forecast(ahead), ahead.predictions["y"].median(["chain", "draw"])),
        (pgjax.plot_update_rate(fit), fit.sample_stats["update_rate"][0]),
    ):
        np.testing.assert_allclose(axes.lines[0].get_ydata(), expected, rtol=1e-5)
        axes.figure.canvas.draw()
    assert pgjax.plot_states(fit).get_ylabel() == name
    pyplot.close("all")
