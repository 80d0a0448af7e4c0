"""What version 0.1 stored opens whole."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pgjax
from pgjax.run import archive
from tests.run import released

FOLDER, KEY = Path(__file__).with_name("format_1"), jax.random.key(0)
QUICK = "sweep", "enumeration"


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in released.CALLS]
)
def test_a_checkpoint_of_each_strategy_resumes_with_every_draw(name, tmp_path):
    shutil.copytree(FOLDER / name, tmp_path, dirs_exist_ok=True)
    stored = archive.read(tmp_path / "draws-000000000.npz")["groups"]
    fit = released.fit(name, tmp_path, num_samples=60)
    for group, own in ("posterior", "posterior"), ("states", "states"), ("stats", "sample_stats"):
        for variable, draws in stored[group].items():
            np.testing.assert_array_equal(fit[own][variable][:, : draws.shape[1]], draws)
    assert fit.attrs["complete"] and len(np.unique(fit.posterior["drift"][:, -20:, 0])) > 4
    xr.testing.assert_identical(released.fit(name, tmp_path, num_samples=60), fit)


def test_a_saved_fit_serves_forecasts_simulations_and_a_new_start(capsys):
    fit, model = xr.open_datatree(FOLDER / "fit.nc").load(), released.walk()
    ahead = pgjax.forecast(KEY, model, fit, 2)
    assert ahead.predictions["time"][0] == pd.Timestamp("2021-03-28 02:00")
    steps = ahead.states["x"][..., 0] - fit.states["x"][..., -1] - fit.posterior["drift"][..., 0]
    assert abs(steps.mean()) < 0.5 and 0.6 < steps.std() < 1.4
    replicas = pgjax.simulate(KEY, model, fit).posterior_predictive["y"]
    assert 0.85 < (replicas - fit.states["x"]).std() < 1.15
    options = {"num_warmup": 0, "num_samples": 5, "progress": False}
    again = pgjax.sample(KEY, model, released.HOURLY, init=fit, **options)
    assert again.children.keys() == fit.children.keys()
    assert (
        again.attrs.keys() - fit.attrs.keys() == {"sampler", "tuning"}
        and fit.attrs.keys() < again.attrs.keys()
    )
    pgjax.print_summary(fit)
    assert "drift[0]" in capsys.readouterr().out
