import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import pgjax
from tests import models

KEY = jax.random.key(0)
PHI, SD = 0.9, 0.3
MODEL = pgjax.StateSpaceModel(
    {"mean": dist.Normal(0.0, 10.0), "precision": dist.Gamma(2.0, 1.0)},
    lambda p, u: dist.Normal(p["mean"], SD / np.sqrt(1 - PHI**2)),
    lambda p, x, u: dist.Normal(p["mean"] + PHI * (x - p["mean"]), SD),
    lambda p, x, u: dist.Normal(x, p["precision"] ** -0.5),
)
Y = np.where(np.arange(500) % 4 == 1, np.nan, 0.0)


def conjugate(first=1.0, gaps=jnp.isnan):
    def update(key, theta, path, y):
        mean_key, precision_key = jax.random.split(key)
        start = first * (1 - PHI**2)
        precision = 0.01 + (start + (len(path) - 1) * (1 - PHI) ** 2) / SD**2
        total = (start * path[0] + (1 - PHI) * (path[1:] - PHI * path[:-1]).sum()) / SD**2
        noise = dist.Gamma(2 + (~gaps(y)).sum() / 2, 1 + jnp.nansum((y - path) ** 2) / 2)
        return {
            "mean": dist.Normal(total / precision, precision**-0.5).sample(mean_key),
            "precision": noise.sample(precision_key),
        }

    return update


def test_a_right_update_passes():
    check = pgjax.check_update(KEY, MODEL, conjugate(), Y)
    assert check and "passed" in str(check)


@pytest.mark.parametrize(
    ("update", "length", "message"),
    [
        (conjugate(first=0.0), 10, "wrong.*mean.*first state"),
        (conjugate(first=0.0), None, "wrong.*mean"),
        (conjugate(gaps=jnp.isinf), 10, "wrong.*precision"),
        (lambda key, theta, path, y: {"precision": 1 / jnp.var(y - path)}, 10, "NaN"),
        (lambda key, theta, path, y: {"mean": theta["mean"]}, 10, "never changes"),
    ],
    ids=["first state", "first state of 500", "gaps counted", "gaps used", "no move"],
)
def test_a_wrong_update_is_caught(update, length, message):
    check = pgjax.check_update(KEY, MODEL, update, Y, length=length)
    assert not check
    assert re.search(message, str(check))


def test_a_metropolis_step_for_a_state_with_a_point_mass_passes():
    model = dataclasses.replace(models.HERD, initial=lambda p, u: dist.Delta(10))

    def update(key, theta, path, y):
        def log_density(p):
            return dist.Binomial(path[:-1], p).log_prob(path[1:]).sum()

        proposal_key, accept_key = jax.random.split(key)
        new = dist.Beta(8.0, 2.0).sample(proposal_key)
        accept = jnp.log(jax.random.uniform(accept_key)) < log_density(new) - log_density(
            theta["survival"]
        )
        return {"survival": jnp.where(accept, new, theta["survival"])}

    assert pgjax.check_update(KEY, model, update, models.HERD_Y)
