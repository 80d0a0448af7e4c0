"""Mistakes in a call to `sample` give an error that names the cause."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import pgjax
from tests import models

Y = models.DRIFT_Y


def sample(model=models.DRIFT, y=Y, **options):
    small = {"num_chains": 2, "num_warmup": 0, "num_samples": 20, "num_particles": 4}
    options = small | {"guide": False, "progress": False} | options
    return pgjax.sample(jax.random.key(0), model, y, **options)


def drift_with(**changes):
    return dataclasses.replace(models.DRIFT, **changes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": []}, "empty"),
        ({"y": 1.5}, "row"),
        ({"y": ["a", "b"]}, "number"),
        ({"y": [0.0, np.inf]}, "infinite.* 1"),
        ({"y": Y[:, None]}, r"shape.*\(1,\)"),
        ({"y": {"price": Y}}, "price"),
        ({"inputs": np.zeros(4)}, "inputs"),
        ({"num_particles": 1}, "num_particles"),
        ({"num_chains": 0}, "num_chains"),
        ({"num_warmup": -1}, "num_warmup"),
        ({"num_samples": 10.5}, "num_samples"),
        ({"thinning": 0}, "thinning"),
        ({"method": "forward"}, "forward.*backward"),
        ({"resampling": "residual"}, "residual.*multinomial"),
        ({"num_draws": 10}, "num_draws"),
        ({"init": {"drfit": 0.0}}, "drfit"),
        ({"init": {"drift": np.zeros(7)}}, "drift"),
        ({"update": lambda key, theta, path, y: {"slope": 0.0}}, "slope"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_argument(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sample(**arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"observation": lambda p, x, u: dist.Normal(jnp.ones(3) * u, 1.0)},
            r"observation.*\(3,\)",
        ),
        ({"transition": lambda p, x, u: dist.Normal(x * jnp.ones(2), 1.0)}, r"shape"),
        ({"initial": lambda p, u: dist.Normal(jnp.zeros(2), 1.0)}, r"shape"),
        ({"proposal": lambda p, x, y, u: dist.Normal(jnp.zeros(2), 1.0)}, r"proposal"),
        ({"observation": lambda p, x, u: x}, "observation.*distribution"),
        ({"transition": lambda p, x: dist.Normal(x, 1.0)}, r"transition.*theta, x, u"),
        ({"prior": {"drift": "normal"}}, "drift"),
    ],
    ids=["forgotten sum", "transition", "initial", "proposal", "no law", "signature", "prior"],
)
def test_wrong_model(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sample(drift_with(**changes))


def test_impossible_observation_names_its_time():
    with pytest.raises((pgjax.SamplingError, ValueError), match=r"(?s)time 3\b") as caught:
        sample(models.HERD, np.array([6, 5, 4, 11, 2]))
    assert "observation" in str(caught.value)


def test_model_that_returns_nan():
    def observation(p, x, u):
        return dist.Normal(jnp.where(u == 2, jnp.log(-1 - x**2), x), 1.0)

    with pytest.raises((pgjax.SamplingError, ValueError), match=r"time 2\b") as caught:
        sample(drift_with(observation=observation))
    assert "nan" in str(caught.value).lower()


def test_matrix_whose_columns_sum_to_one():
    transposed = models.ASYMMETRIC.transition.copy()
    transposed[1:] = transposed[1:].mT
    inputs = models.ASYMMETRIC._replace(transition=transposed)._asdict()
    with pytest.raises((pgjax.SamplingError, ValueError), match=r"sum to (one|1)"):
        sample(models.FINITE, np.ones(3, int), inputs=inputs)


def test_unavailable_sweep_after_warm_up_is_never_skipped():
    def update(key, theta, path, y):
        return {"drift": jnp.where(jax.random.uniform(key) < 0.05, jnp.nan, 0.0)}

    with pytest.raises(pgjax.SamplingError, match=r"(?i)chain \d") as caught:
        sample(update=update, num_samples=500)
    assert "iteration" in str(caught.value).lower()


def test_a_frozen_path_is_reported_with_its_times():
    sharp = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Normal(),
        lambda p, x, u: dist.Normal(),
        lambda p, x, u: dist.Normal(x, jnp.where(u == 2, 1e-3, 3.0)),
    )
    y = pd.Series(np.zeros(4), index=[1990, 1991, 1992, 1993])
    with pytest.warns(pgjax.MixingWarning, match=r"not mixing at 1 of 4 times \(1992\)"):
        pgjax.sample(jax.random.key(0), sharp, y, num_particles=2, guide=False, progress=False)


def test_an_unavailable_sweep_stops_the_run_and_keeps_the_draws():
    model = pgjax.StateSpaceModel(
        {"count": dist.Normal()},
        lambda p, u: dist.Normal(),
        lambda p, x, u: dist.Normal(x),
        lambda p, x, u: dist.Normal(x, jnp.where(u == 2, 30.5 - p["count"], 1.0)),
    )
    options = {"init": {"count": 0.0}, "num_warmup": 0, "progress": False}
    options["update"] = lambda key, theta, path, y: {"count": theta["count"] + 1}
    with pytest.raises(pgjax.SamplingError, match=r"Chain 0.*iteration 30.*time 2.*scale") as error:
        pgjax.sample(jax.random.key(0), model, np.zeros(4), **options)
    kept = error.value.draws
    np.testing.assert_array_equal(kept.posterior["count"], [np.arange(1, 31)] * 4)
    assert not kept.attrs["complete"]


def test_names_that_a_tree_cannot_hold_lose_no_draws():
    model = dataclasses.replace(
        models.DRIFT,
        prior={"drift": 0.0, "step_sd": 1.0, "draw": dist.Normal(), "a/b": dist.Normal()},
    )
    fit = pgjax.sample(jax.random.key(0), model, Y, num_warmup=0, num_samples=5, progress=False)
    assert set(fit.posterior.data_vars) == {"draw_", "a.b"}
