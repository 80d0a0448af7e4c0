"""When a table fits in no form, the error is that of the form which the model needs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats

import pgjax
from pgjax.run.problem import pose
from tests import models

TABLE = pd.DataFrame({"heat": [0.5, 1.0, 1.5], "day": [0, 1, 0]})


def mistake(*_):
    raise TypeError("string indexing, or any other words of the user's")


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda u: mistake(u["heat"]), "words of the user's"),
        (lambda u: mistake(u.get("heat")), "words of the user's"),
        (lambda u: mistake(u @ jnp.ones(2)), "words of the user's"),
        (lambda u: u["cold"], r"'cold', but inputs has \['heat', 'day'\]"),
        (lambda u: u * jnp.ones(2), r"shape \(2,\).*forgotten axis"),
        (lambda u: u["heat"] * jnp.ones(3), r"shape \(3,\).*forgotten axis"),
    ],
)
def test_the_error_is_the_models_own(mean, message):
    model = dataclasses.replace(models.DRIFT, observation=lambda p, x, u: dist.Normal(x + mean(u)))
    with pytest.raises((TypeError, KeyError, ValueError), match=message):
        pose(model, np.zeros(3), TABLE)


def test_a_named_part_of_the_wrong_shape_is_named():
    def observation(p, x, u):
        return {"heat": dist.Normal(x), "day": dist.Normal(x * jnp.ones(4))}

    with pytest.raises(ValueError, match=r"shape \(4,\) for day"):
        pose(dataclasses.replace(models.DRIFT, observation=observation), TABLE)


def test_traced_counts_of_millions_are_scored_as_concrete_ones_are():
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Normal(),
        lambda p, x, u: dist.Normal(),
        lambda p, x, u: dist.Poisson(3e6 + 1000 * x),
    )
    y, path = np.array([3_000_500, 2_998_000, 3_001_234]), np.array([1.0, -1.0, 0.0])
    exact = (stats.norm.logpdf(path) + stats.poisson.logpmf(y, 3e6 + 1000 * path)).sum()
    traced = jax.jit(lambda y: model.condition(y).log_density({}, path))(y)
    np.testing.assert_allclose(traced, exact, atol=1e-3)


@pytest.mark.parametrize("inside", [True, False])
def test_a_factor_under_a_mask_and_a_plate_counts_beside_a_gap(inside):
    def observe(x, y):
        numpyro.sample("y", dist.Normal(x), obs=y)
        with numpyro.plate("twice", 2, dim=-2), handlers.mask(mask=~jnp.isnan(y)):
            numpyro.factor("pull", -jnp.abs(x - y))

    def model(y):
        def step(_, y):
            x = numpyro.sample("x", dist.Normal())
            return (observe(x, y) if inside else None), x

        x = scan(step, None, y)[1]
        if not inside:
            observe(x, y)

    y, x = np.array([1.0, np.nan, -2.0]), np.array([0.5, 0.1, 0.3])
    exact = stats.norm.logpdf(x).sum() + np.nansum(stats.norm.logpdf(y, x) - 2 * np.abs(x - y))
    np.testing.assert_allclose(pose(model, y).build().log_density({}, {"x": x}), exact, rtol=1e-5)
