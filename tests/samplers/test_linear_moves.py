"""Geweke's test of the samplers that use a Kalman filter or an elementwise guide."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import pgjax
from pgjax import samplers, trees
from pgjax.likelihoods import guided_kalman, kalman
from pgjax.model import parameters
from pgjax.run.group import iterate
from pgjax.samplers.marginal import draws_from
from pgjax.samplers.protocol import ByChain
from pgjax.twisting import elementwise
from tests.exact import Mismatch, assert_same_means
from tests.samplers.test_joint_distribution import METRIC, poor_proposal

COUNT, LENGTH, REPEATS = 5000, 4, 7
_RNG = np.random.default_rng(0)
ROUGH = _RNG.uniform(0.2, 1.0, (4, LENGTH, 2))


def trend(seen, step=lambda p, x: dist.Normal(x["a"] + 0.5 * x["b"], p["sigma"]), other=None):
    return lambda: pgjax.StateSpaceModel(
        {"level": dist.Normal(0.0, 0.7), "sigma": dist.Gamma(8.0, 16.0)},
        lambda p, u: {"a": dist.Normal(0.0, p["sigma"]), "b": (other or walk)(p, {"b": 0})},
        lambda p, x, u: {"a": step(p, x), "b": (other or walk)(p, x)},
        lambda p, x, u: seen(p, x),
    )


def walk(p, x):
    return dist.Normal(0.5 * x["b"], 0.6)


GAUSSIAN = trend(lambda p, x: dist.Normal(p["level"] + x["a"], 0.4 + p["sigma"]))
HEAVY = trend(lambda p, x: dist.StudentT(1 + 4 * p["sigma"], p["level"] + x["a"], 0.4))
COUNTS = trend(lambda p, x: dist.Poisson(jnp.exp(p["level"] + x["a"])))
VOLATILE = trend(
    lambda p, x: dist.Normal(p["level"] + x["a"], jnp.exp(x["b"] / 2)),
    lambda p, x: dist.Normal(x["a"], p["sigma"] * jnp.exp(x["b"])),
)
REGIMES = trend(
    lambda p, x: dist.Normal(p["level"] + x["a"] - x["b"], 0.5),
    other=lambda p, x: dist.Bernoulli(logits=2 * x["b"] - 1 + 4 * p["level"]),
)


def guide(size):
    return elementwise.Quadratics(*(ROUGH[..., :size] - np.array([0.5, 0, 0.6, 0])[:, None, None]))


def hierarchy():
    sigma = numpyro.sample("sigma", dist.Gamma(8.0, 16.0))
    return {"sigma": sigma, "level": numpyro.sample("level", dist.Normal(sigma, 3 * sigma**2))}


GIVEN = samplers.ConditionalSMC(3, given=("a",))
CASES = {
    "batch": (GAUSSIAN, samplers.Kalman(num_tries=6, num_draws=3), poor_proposal()),
    "gradient": (GAUSSIAN, samplers.Kalman(False), METRIC),
    "pooled": (
        lambda: dataclasses.replace(GAUSSIAN(), prior=hierarchy),
        samplers.Kalman(False),
        ByChain(METRIC.value._replace(pooling={"level": parameters.Pooling(0.5, 0.4, 0.6)})),
    ),
    "Student-t": (HEAVY, samplers.Kalman(False, num_tries=6), poor_proposal()),
    "regimes": (
        REGIMES,
        samplers.Cycle([samplers.Kalman(False, num_tries=6), GIVEN]),
        (poor_proposal(), None),
    ),
    "counts": (
        COUNTS,
        samplers.GuidedKalman(False, num_tries=5, num_draws=3),
        (2 * ROUGH[0, :, :1] - 2, ROUGH[1, :, :1], poor_proposal()),
    ),
    "volatility": (VOLATILE, samplers.ElementwiseHamiltonian(False), (guide(1), METRIC)),
    "elementwise": (COUNTS, samplers.ElementwiseHamiltonian(), (guide(2), METRIC)),
}


def statistics(theta, path, y):
    level, sigma, a, b = theta["level"][:, None], theta["sigma"][:, None], path["a"], path["b"]
    misfit = np.tanh(np.nan_to_num(np.arcsinh(y) - level - a))
    columns = [level, np.log(sigma), a, b, np.tanh(np.diff(a) / sigma), misfit]
    return np.hstack(columns + [c**2 for c in columns] + [level * a, level * b, a * b, misfit * b])


def check(name):
    make, sampler, tuning = CASES[name]
    model, keys = make(), jax.random.split(jax.random.key(1), COUNT)

    def from_the_prior():
        prior = model.prior
        p = prior() if callable(prior) else {n: numpyro.sample(n, law) for n, law in prior.items()}
        x, rows = None, []
        for t in range(LENGTH):
            laws = model.transition(p, x, t) if t else model.initial(p, t)
            x = {name: numpyro.sample(f"{name}{t}", law) for name, law in laws.items()}
            y = numpyro.sample(f"y{t}", model.observation(p, x, t))
            rows.append((x, y * (jnp.nan if t == 2 else 1.0)))
        return p, *jax.tree.map(lambda *a: jnp.stack(a), *rows)

    def chain(given):
        key, theta, path, y = given
        target, own = model.condition(y), jax.tree.map(jnp.asarray, tuning)

        def step(chain, key):
            chain, info, _ = iterate(key, target, sampler, own, chain)
            return chain if info.batch is None else trees.take(info.batch.draws, 1), info.failed_at

        return jax.lax.scan(step, samplers.Chain(theta, path), jax.random.split(key, REPEATS))

    draw = jax.jit(jax.vmap(lambda key: numpyro.handlers.seed(from_the_prior, key)()))
    *before, y = jax.device_get(draw(jax.random.split(jax.random.key(0), COUNT)))
    after, failed_at = jax.device_get(jax.jit(lambda *a: jax.lax.map(chain, a))(keys, *before, y))
    before, after = statistics(*before, y), statistics(*after, y)
    assert (failed_at < 0).all() and (np.abs(after - before)[:, 0] > 1e-3).mean() > 0.7
    assert_same_means(before, after)


@pytest.mark.parametrize("name", CASES)
def test_each_sampler_keeps_the_joint_law_with_a_poor_tuning(name):
    check(name)


_WEIGH = guided_kalman.GuidedKalman.weigh


@pytest.mark.parametrize(
    ("name", "owner", "part", "wrong"),
    [
        ("counts", guided_kalman.GuidedKalman, "weigh", lambda *a: _WEIGH(*a[:3])),
        ("counts", samplers.kalman, "draws_from", lambda *a: draws_from(*a[:5])),
        ("Student-t", kalman, "draw_weights", lambda *a: jnp.ones((LENGTH, 1))),
        ("regimes", kalman, "log_rest", lambda *a: 0.0),
        ("pooled", parameters, "_log_stretch", lambda factor: 0.0),
        ("elementwise", elementwise, "_log_determinants", lambda factors: 0 * factors[:, 0]),
    ],
    ids=[
        "a fresh estimate",
        "a fresh path",
        "stale weights",
        "no density of the regimes",
        "no stretch",
        "no Jacobian",
    ],
)
@pytest.mark.usefixtures("own_code")
def test_a_wrong_variant_fails(name, owner, part, wrong, monkeypatch):
    monkeypatch.setattr(owner, part, wrong)
    with pytest.raises(Mismatch):
        check(name)
