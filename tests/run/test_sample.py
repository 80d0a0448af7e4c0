"""`sample` from the outside: what it returns, and that its draws have the exact posterior."""

import dataclasses
import itertools
import subprocess
import sys

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import special, stats
from statsmodels.datasets import nile

import pgjax
from tests import models
from tests.exact import Mismatch, assert_chain_gaussian, assert_chain_mean, kalman_smoother

PLAIN = {"guide": False, "num_particles": 8, "method": "backward", "resampling": "multinomial"}


def sample(model, y, seed=0, **options):
    options = {"num_warmup": 300, "num_samples": 2000, "progress": False} | PLAIN | options
    return pgjax.sample(jax.random.key(seed), model, y, **options)


def sample_drift(y=models.DRIFT_Y, **options):
    return sample(models.DRIFT, y, update=models.draw_drift, **options)


def drift_and_path(fit):
    return np.concatenate([fit.posterior["drift"].values[..., None], fit.states["x"].values], -1)


@pytest.fixture(scope="module")
def fit():
    return sample_drift()


def test_groups_and_dimensions(fit):
    assert isinstance(fit, xr.DataTree)
    assert {"posterior", "states", "sample_stats", "observed_data"} <= set(fit.children)
    assert list(fit.posterior.data_vars) == ["drift"]
    assert fit.posterior["drift"].dims == ("chain", "draw")
    assert fit.states["x"].dims == ("chain", "draw", "time")
    assert fit.states["x"].shape == (4, 2000, 5)
    assert (fit.sample_stats.sizes["chain"], fit.sample_stats.sizes["draw"]) == (4, 2000)
    np.testing.assert_allclose(fit.observed_data["y"], models.DRIFT_Y, rtol=1e-6)


def test_arviz_reads_the_result(fit):
    if az.__version__.startswith("0."):  # Before 1.0, ArviZ reads no `DataTree` directly.
        fit = az.from_datatree(fit)
    summary = az.summary(fit)
    assert list(summary.index) == ["drift"]
    assert float(summary.loc["drift", "r_hat"]) < 1.02
    assert float(az.ess(fit)["drift"]) > 500


def test_joint_posterior_with_a_users_update(fit):
    law = models.drift_posterior()
    assert_chain_gaussian(drift_and_path(fit), law.mean, law.covariance)


def test_theta_paired_with_the_previous_path_fails_the_comparison(fit):
    law, draws = models.drift_posterior(), drift_and_path(fit)
    draws[..., 0] = np.roll(draws[..., 0], 1, axis=1)
    with pytest.raises(Mismatch):
        assert_chain_gaussian(draws, law.mean, law.covariance)


def test_runs_repeat_and_chains_differ(fit):
    draws = drift_and_path(fit)
    np.testing.assert_array_equal(drift_and_path(sample_drift()), draws)
    assert (drift_and_path(sample_drift(seed=1)) != draws).mean() > 0.99
    correlations = np.corrcoef(draws[..., 0])[np.triu_indices(4, 1)]
    assert np.abs(correlations).max() < 0.15


@pytest.mark.usefixtures("fit")
def test_a_second_call_compiles_nothing(caplog):
    def compilations():
        return [message for message in caplog.messages if message.startswith("Compiling")]

    y = models.DRIFT_Y - 1
    with jax.log_compiles():
        again = sample_drift(y, seed=2)
        assert compilations() == []
        jax.jit(lambda x: x + 1)(0.0)
        assert compilations()  # so the log does show them
    law = models.drift_posterior(y)
    assert_chain_gaussian(drift_and_path(again), law.mean, law.covariance)


@pytest.mark.usefixtures("fit")
def test_global_settings_are_left_alone():
    assert jnp.zeros(()).dtype == np.float32


def test_thinning_keeps_every_third_draw(fit):
    thinned, whole = drift_and_path(sample_drift(thinning=3)), drift_and_path(fit)
    assert thinned.shape == (4, 2000 // 3, 6)
    # Which draw of each three is kept, and where the two spare ones are dropped, is left open.
    candidates = [whole[:, first::3][:, : 2000 // 3] for first in range(5)]
    assert any(c.shape == thinned.shape and np.allclose(c, thinned, atol=1e-5) for c in candidates)


@pytest.mark.parametrize("num_warmup", [300, 0])
def test_joint_posterior_with_the_automatic_update(num_warmup):
    fit, law = sample(models.DRIFT, models.DRIFT_Y, num_warmup=num_warmup), models.drift_posterior()
    assert fit.posterior.sizes["draw"] == 2000
    assert_chain_gaussian(drift_and_path(fit), law.mean, law.covariance)


def hierarchy():
    centre = numpyro.sample("centre", dist.Normal(0.0, 0.6))
    drift = numpyro.sample("drift", dist.Normal(centre, 0.8))
    numpyro.deterministic("step_sd", jnp.asarray(0.8))
    numpyro.deterministic("limit", 2 * drift)
    numpyro.factor("penalty", -0.5 * (drift + 2) ** 2)
    numpyro.sample("survey", dist.Normal(drift, 1.0), obs=-1.0)


def test_hierarchical_prior_with_a_factor_and_an_observed_site():
    model = dataclasses.replace(
        models.DRIFT,
        prior=hierarchy,
        transition=lambda p, x, u: dist.Normal((p["limit"] + x) / 2, p["step_sd"]),
    )
    fit = sample(model, models.DRIFT_Y, method="ancestor", resampling="killing")
    # The drift is standard normal, and the extra terms observe it at -2 and -1 with unit noise.
    law = models.drift_posterior(prior_mean=-1.0, prior_variance=1 / 3)
    assert_chain_gaussian(drift_and_path(fit), law.mean, law.covariance)
    variance = 0.36 * 0.64 + 0.36**2 * law.covariance[:1, :1]
    assert_chain_gaussian(fit.posterior["centre"].values, 0.36 * law.mean[0], variance)


REGIME_Y = np.array([-1.9, -0.8, 1.7, 0.9, 2.2, -1.2])
CONCENTRATION = np.array([[4.0, 1.5], [2.0, 3.0]])
CENTRES, NOISE_SD, NOISE_ODDS = np.array([-1.0, 1.0]), np.array([0.7, 1.4]), np.array([0.3, 0.7])


def regime_posterior_means():
    """By listing paths and noise levels, with the rows and the means integrated out."""
    chances, terms = [], []
    for noise, *path in itertools.product((0, 1), repeat=7):
        counts, design = CONCENTRATION.copy(), np.eye(2)[path]
        np.add.at(counts, (path[:-1], path[1:]), 1)
        spread = 0.25 * design @ design.T + NOISE_SD[noise] ** 2 * np.eye(6)
        residual = REGIME_Y - design @ CENTRES
        density = stats.multivariate_normal(cov=spread).pdf(residual)
        chances.append(NOISE_ODDS[noise] * special.beta(*counts.T).prod() * density)
        means = CENTRES + 0.25 * design.T @ np.linalg.solve(spread, residual)
        terms.append((noise, path, counts / counts.sum(1, keepdims=True), means))
    columns = zip(("noise", "x", "rows", "means"), zip(*terms, strict=True), strict=True)
    return {name: np.average(values, axis=0, weights=chances) for name, values in columns}


def test_vector_constrained_and_discrete_priors():
    model = pgjax.StateSpaceModel(
        prior={
            "rows": dist.Dirichlet(CONCENTRATION),
            "means": dist.Normal(CENTRES, 0.5),
            "noise": dist.Categorical(NOISE_ODDS),
            "sd": NOISE_SD,
        },
        initial=lambda p, u: dist.Categorical(jnp.array([0.5, 0.5])),
        transition=lambda p, x, u: dist.Categorical(p["rows"][x]),
        observation=lambda p, x, u: dist.Normal(p["means"][x], p["sd"][p["noise"]]),
    )
    fit = sample(model, REGIME_Y, num_samples=4000)
    draws = {name: a.values for name, a in fit.posterior.data_vars.items()}
    draws["x"] = fit.states["x"].values
    assert draws["x"].dtype.kind == draws["noise"].dtype.kind == "i"
    np.testing.assert_allclose(draws["rows"].sum(-1), 1, atol=1e-5)
    for name, expected in regime_posterior_means().items():
        assert_chain_mean(draws[name], expected, precision=0.015)


def test_equal_numbers_of_particles_times_states_and_chains():
    options = {"inputs": models.CUBE._asdict(), "num_chains": 3, "num_particles": 3}
    fit = sample(models.INDEPENDENT, models.CUBE_Y, **options)
    law = kalman_smoother(models.CUBE, models.CUBE_Y)
    assert fit.states["x"].dims[:3] == ("chain", "draw", "time")
    assert_chain_gaussian(fit.states["x"].values, law.mean, law.covariance)


def test_named_parts_become_variables():
    system = models.linear(3, [0.2, -0.1], [[0.9, 0.6], [0, 0.7]], np.eye(2), np.eye(2), np.eye(2))
    y = models.CUBE_Y[:, :2]
    fit = sample(models.NAMED, {"near": y[:, 0], "far": y[:, 1]}, inputs=system._asdict())
    assert set(fit.states.data_vars) == {"level", "growth"}
    assert set(fit.observed_data.data_vars) == {"near", "far"}
    draws = np.stack([fit.states["level"], fit.states["growth"]], -1)
    law = kalman_smoother(system, y)
    assert_chain_gaussian(draws, law.mean, law.covariance)


def test_nile_smoother_at_the_defaults(recwarn):
    flow = nile.load().data["volume"].to_numpy()
    model = pgjax.StateSpaceModel(
        prior={"level_sd": 38.0, "noise_sd": 123.0},
        initial=lambda p, u: dist.Normal(1000.0, 300.0),
        transition=lambda p, x, u: dist.Normal(x, p["level_sd"]),
        observation=lambda p, x, u: dist.Normal(x, p["noise_sd"]),
    )
    fit = pgjax.sample(jax.random.key(0), model, flow, progress=False)
    system = models.linear(len(flow), 0.0, 1.0, 38.0**2, 1.0, 123.0**2)
    system.offset[0], system.state_noise[0] = 1000.0, 300.0**2
    law = kalman_smoother(system, flow)
    assert fit.states["x"].shape == (4, 1000, 100)
    assert_chain_gaussian(fit.states["x"].values, law.mean, law.covariance, pairs=False)
    assert [str(w.message) for w in recwarn if issubclass(w.category, UserWarning)] == []


@pytest.mark.parametrize(
    "imports",
    [
        "import arviz, pgjax, numpyro.distributions, numpyro",
        "import arviz, numpyro.distributions, numpyro, pgjax",
        "import pgjax, sys; assert 'arviz' not in sys.modules; import arviz, numpyro",
    ],
)
def test_import_order(imports):
    check = (
        "trace = numpyro.handlers.trace(lambda: numpyro.factor('f', 1.0)).get_trace()\n"
        "assert 'f' in trace and callable(pgjax.sample)"
    )
    command = [sys.executable, "-c", f"{imports}\n{check}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
