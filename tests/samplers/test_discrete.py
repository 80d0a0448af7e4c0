import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import pgjax
from pgjax.model.target import ModelTarget
from pgjax.samplers import Chain, DiscreteGibbs
from tests.exact import Mismatch, assert_frequencies, draw_cells, normalised

PATH, VALUES = np.array([9.0, 14.0]), np.arange(60)
MODEL = pgjax.StateSpaceModel(
    {},
    lambda p, u: dist.Normal(p["count"], 8.0),
    lambda p, x, u: dist.Normal(p["count"], 8.0),
    lambda p, x, u: dist.Normal(x),
)
PRIORS = {
    "enumerated": (dist.DiscreteUniform(3, 9), stats.randint(3, 10)),
    "unbounded": (dist.Poisson(6.0), stats.poisson(6)),
}


def check(prior):
    law, exact_prior = PRIORS[prior]
    target = dataclasses.replace(MODEL, prior={"count": law}).condition(PATH)
    exact = normalised(exact_prior.pmf(VALUES) * stats.norm.pdf(PATH[:, None], VALUES, 8).prod(0))
    before = draw_cells(exact, 40_000)[:, 0]

    def move(key, count):
        return (
            DiscreteGibbs().step(key, target, None, Chain({"count": count}, PATH))[0].theta["count"]
        )

    after = jax.jit(jax.vmap(move))(jax.random.split(jax.random.key(0), len(before)), before)
    assert (after != before).mean() > 0.3
    assert_frequencies(np.asarray(after), exact)


@pytest.mark.parametrize("prior", PRIORS)
def test_an_integer_parameter_keeps_its_exact_conditional(prior):
    check(prior)


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.usefixtures("own_code")
def test_ignoring_the_path_fails(prior, monkeypatch):
    monkeypatch.setattr(ModelTarget, "log_terms", lambda *_: jnp.zeros(2))
    with pytest.raises(Mismatch):
        check(prior)
