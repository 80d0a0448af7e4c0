"""What a fit says about its own mixing, and what other tools make of it."""

import arviz as az
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr

import pgjax
from tests import models
from tests.exact import assert_chain_gaussian, kalman_smoother

KEY = jax.random.key(0)
SYSTEM = models.linear(8, 0.0, 0.8 * np.eye(2), np.eye(2), np.eye(2), [[1, 0.8], [0.8, 1]])
SENSORS = pd.DataFrame(
    np.random.default_rng(0).normal(size=(8, 2)),
    pd.period_range("2001-01", periods=8, freq="M"),
    ["north", "$outh/east"],
).mask(np.array([[1, 1], [0, 1], [1, 0], [0, 0], [1, 1], [0, 1], [0, 0], [1, 1]], bool))


@pytest.fixture(scope="module")
def fit():
    y = pd.Series(models.DRIFT_Y, pd.date_range("2001", periods=5, freq="YS", tz="UTC"))
    return pgjax.sample(KEY, models.DRIFT, y, progress=False)


def test_a_table_with_partly_missing_rows_under_correlated_noise(tmp_path):
    table = SENSORS.astype("Float64")
    fit = pgjax.sample(KEY, models.CORRELATED, table, inputs=SYSTEM._asdict(), progress=False)
    exact = kalman_smoother(SYSTEM, SENSORS.to_numpy())
    assert_chain_gaussian(fit.states["x"], exact.mean, exact.covariance)
    assert list(fit.observed_data["y_dim_0"]) == list(SENSORS.columns)
    assert list(fit.states.indexes["time"]) == list(SENSORS.index.to_timestamp())
    fit.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    with xr.open_datatree(tmp_path / "fit.nc") as opened:
        xr.testing.assert_identical(opened.load(), fit)


def test_the_summary_agrees_with_arviz(fit, capsys):
    theirs = az.from_datatree(fit) if az.__version__.startswith("0.") else fit
    row = pgjax.summary(fit).loc["drift"]
    assert row["ess"] == pytest.approx(float(az.ess(theirs, method="mean")["drift"]), rel=0.15)
    assert row["r_hat"] == pytest.approx(float(az.rhat(theirs)["drift"]), abs=0.005)
    assert row["mean"] == pytest.approx(fit.posterior["drift"].mean().item(), rel=1e-5)
    assert az.plot_trace(theirs) is not None
    pgjax.print_summary(fit)
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("r_hat", "Acceptance", "Update rate", "No sign"))


def test_an_earlier_fit_starts_each_chain_at_its_last_draw(fit):
    def hold(key, theta, path, y):
        return {"drift": theta["drift"]}

    options = {"update": hold, "num_warmup": 0, "num_samples": 2, "progress": False}
    warm = pgjax.sample(KEY, models.DRIFT, [*models.DRIFT_Y, 1.0], init=fit, **options)
    np.testing.assert_array_equal(warm.posterior["drift"][:, 0], fit.posterior["drift"][:, -1])
    with pytest.raises(ValueError, match="none of the parameters"):
        pgjax.sample(KEY, models.HERD, models.HERD_Y, init=fit)


def narrow(step_sd, noise_sd):
    return pgjax.StateSpaceModel(
        {"centre": dist.Normal()},
        lambda p, u: dist.Normal(p["centre"], step_sd),
        lambda p, x, u: dist.Normal(p["centre"], step_sd),
        lambda p, x, u: dist.Normal(x, noise_sd(u)),
    )


def test_a_parameter_that_is_tied_to_the_path_is_named():
    with pytest.warns(pgjax.MixingWarning, match="tied to the path.*centre") as caught:
        fit = pgjax.sample(KEY, narrow(0.05, lambda u: 9.0), np.zeros(9), guide=False)
    assert "particles" not in str(caught[0].message)
    assert not fit.attrs["converged"]


def test_a_frozen_path_is_never_reported_as_converged(capsys):
    model = narrow(1.0, lambda u: 3.0 - 2.9999 * (u == 2))
    y = pd.Series(np.zeros(4), pd.date_range("1990", periods=4, freq="MS"))
    with pytest.warns(pgjax.MixingWarning, match=r"\(1990-03-01\).*too few particles") as caught:
        fit = pgjax.sample(KEY, model, y, num_particles=2, guide=False)
    assert "tied" not in str(caught[0].message)
    assert not fit.attrs["converged"]
    assert fit.sample_stats["state_ess"].sel(state="x[1990-03-01]") == 0
    assert "Not converged" in capsys.readouterr().out
