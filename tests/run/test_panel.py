"""Many series that share θ, against the exact Gaussian posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import linalg

import pgjax
from pgjax.model.target import ModelSteps
from tests import models
from tests.exact import Mismatch, assert_chain_gaussian, assert_gaussian, kalman_smoother

KEY = jax.random.key(0)


def with_effects(count):
    def prior():
        centre = numpyro.sample("centre", dist.Normal(0.0, 2.0))
        numpyro.sample("effect", dist.Normal(centre, 0.8).expand([count]))

    return pgjax.StateSpaceModel(
        prior,
        lambda p, u: dist.Normal(0.0, 1.0),
        lambda p, x, u: dist.Normal(0.7 * x + u, 0.5),
        lambda p, x, u, *, unit: dist.Normal(p["effect"][unit] + x, 0.6),
    )


def path_prior(u):
    system = models.linear(len(u), np.c_[np.r_[0, u[1:]]], 0.7, 0.25, 1.0, 1.0)
    system.state_noise[0] = 1.0
    return kalman_smoother(system, np.full(len(u), np.nan))


def posterior(y, inputs):
    """The joint law of (centre, effects, all states)."""
    count, paths = len(y), [path_prior(u) for u in inputs]
    effects = 4.0 + np.diag(np.r_[0, np.full(count, 0.64)])
    covariance = linalg.block_diag(effects, *(path.covariance for path in paths))
    mean = np.concatenate([np.zeros(count + 1), *(path.mean for path in paths)])
    unit, values = np.repeat(range(count), [len(u) for u in inputs]), np.concatenate(y)
    seen = ~np.isnan(values)
    design = np.hstack([np.eye(count + 1)[unit + 1], np.eye(len(unit))])[seen]
    spread = design @ covariance @ design.T + 0.36 * np.eye(seen.sum())
    gain = np.linalg.solve(spread, design @ covariance).T
    return mean + gain @ (values[seen] - design @ mean), covariance - gain @ spread @ gain.T


def simulated(count):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(0, 0.3, n) for n in rng.integers(1, 9, count)]
    y = [path_prior(u).draw(1, i)[0] + rng.normal(1, 0.8) for i, u in enumerate(inputs)]
    y = [series + rng.normal(0, 0.6, len(series)) for series in y]
    y[0][1] = np.nan
    return y, inputs


@pytest.mark.parametrize("count", [3, 200])
def test_a_random_effect_for_each_unit(count):
    y, inputs = simulated(count)
    dated = {f"site {i}": pd.Series(s, 2000 + i % 3 + np.arange(len(s))) for i, s in enumerate(y)}
    model = with_effects(count)
    fit = pgjax.sample(KEY, model, dated, inputs=inputs, panel=True, progress=False)
    x = fit.states["x"]
    assert x.dims == ("chain", "draw", "unit", "time")
    assert list(x.sel(unit="site 1").dropna("time")["time"]) == list(dated["site 1"].index)
    states = x.values[:, :, x.notnull().values[0, 0]]
    draws = np.dstack([fit.posterior["centre"], fit.posterior["effect"], states])
    assert_chain_gaussian(draws, *posterior(y, inputs), pairs=count == 3)
    assert fit.attrs["converged"]

    ahead = pgjax.forecast(KEY, model, fit, inputs=[[0.0, 2.0]] * count)
    for unit in "site 1", "site 2":
        new = ahead.states["x"].sel(unit=unit).dropna("time")
        assert list(new["time"]) == [dated[unit].index[-1] + step for step in (1, 2)]
        last = x.sel(unit=unit, time=dated[unit].index[-1]).values.ravel()
        shocks = new.values.reshape(-1, 2) - np.c_[0.7 * last, 0.49 * last + 2]
        assert_gaussian(shocks, 0.0, 0.25 * np.array([[1, 0.7], [0.7, 1.49]]))


def traced_twice(count):
    """Paths before and after tracing sweeps from exact draws, and their exact law."""
    y, inputs = simulated(count)
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Normal(0.0, 1.0),
        lambda p, x, u: dist.Normal(0.7 * x + u, 0.5),
        lambda p, x, u: dist.Normal(x, 1.5),
    )
    laws = []
    for series, u in zip(y, inputs, strict=True):
        system = models.linear(len(u), np.c_[np.r_[0, u[1:]]], 0.7, 0.25, 1.0, 1.5**2)
        system.state_noise[0] = 1.0
        laws.append(kalman_smoother(system, series))
    target = model.condition(y, inputs, panel=True)

    def sweeps(key, path):
        def step(state, key):
            return pgjax.sweep(key, target, state, method="trace", resampling="systematic"), None

        state = pgjax.init(key, target, {}, num_particles=6, path=path)
        return jax.lax.scan(step, state, jax.random.split(key))[0].path

    before = np.hstack([law.draw(10_000, seed) for seed, law in enumerate(laws)])
    after = jax.lax.map(lambda pair: sweeps(*pair), (jax.random.split(KEY, len(before)), before))
    mean = np.concatenate([law.mean for law in laws])
    assert_gaussian(after, mean, linalg.block_diag(*(law.covariance for law in laws)))
    return (np.abs(after - before) > 1e-4).mean(0)


def test_tracing_gives_each_unit_a_particle_system_of_its_own():
    assert traced_twice(8).min() > 0.3


@pytest.mark.usefixtures("own_code")
def test_restarting_inside_a_series_fails(monkeypatch):
    build = ModelSteps.__init__

    def restart_everywhere(self, *args):
        build(self, *args)
        self.restarts = jnp.ones_like(self.restarts)

    monkeypatch.setattr(ModelSteps, "__init__", restart_everywhere)
    with pytest.raises(Mismatch):
        traced_twice(3)
