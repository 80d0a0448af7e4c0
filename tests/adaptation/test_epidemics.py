"""Compartment models and simulators, against the enumerated posterior of a tiny epidemic."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC
from scipy import special, stats

import pgjax
from benchmarks import epidemic, gpu_checks
from pgjax.adaptation.policy import Policy
from pgjax.run.problem import pose
from tests.exact import assert_chain_mean, assert_continuous_law, forward_backward

KEY = jax.random.key(0)
PEOPLE, GAMMA, Y = 6, 0.3, np.array([1.0, 4.0, np.nan, 3.0, 1.0])
STATES = np.array([(s, i) for s in range(PEOPLE) for i in range(PEOPLE + 1 - s)])
PRIOR = {"beta": dist.LogNormal(0.0, 0.6), "gamma": GAMMA, "rho": 0.9}


@functools.cache
def exact_means(steps):
    """Of log beta, of I at each time, and of their products."""
    grid, tables, scores = np.linspace(-3, 3, 61), [], []
    for log_beta in grid:
        matrix = np.zeros((len(STATES),) * 2)
        for (a, (s, i)), (b, (s2, i2)) in itertools.product(enumerate(STATES), repeat=2):
            if s2 <= s and 0 <= (recovered := i + s - s2 - i2) <= i:
                risk, cure = -np.expm1([-np.exp(log_beta) * i / PEOPLE, -GAMMA])
                ways = special.comb(s, s2) * special.comb(i, recovered)
                chance = risk ** (s - s2) * (1 - risk) ** s2 * cure**recovered
                matrix[a, b] = ways * chance * (1 - cure) ** (i - recovered)
        matrix = np.linalg.matrix_power(matrix, steps)
        seen = np.nan_to_num(stats.poisson.pmf(Y[:, None], 0.9 * STATES[:, 1] + 0.1), nan=1)
        table, score = forward_backward(
            matrix[STATES.tolist().index([PEOPLE - 1, 1])], matrix, seen
        )
        tables.append(np.r_[log_beta, table @ STATES[:, 1], log_beta * table @ STATES[:, 1]])
        scores.append(score + stats.norm.logpdf(log_beta, 0, 0.6))
    return special.softmax(scores) @ np.array(tables)


def assert_exact(beta, infectious, steps=1):
    log_beta, infectious = np.log(np.asarray(beta))[..., None], np.asarray(infectious)
    draws = np.concatenate([log_beta, infectious, log_beta * infectious], -1)
    assert_chain_mean(draws, exact_means(steps), precision=0.05)


def simulate_day(key, beta, s, i):
    """Person by person, as no distribution is."""
    chances = jax.random.uniform(key, (2, PEOPLE))
    infected = ((jnp.arange(PEOPLE) < s) & (chances[0] > jnp.exp(-beta * i / PEOPLE))).sum()
    recovered = ((jnp.arange(PEOPLE) < i) & (chances[1] > jnp.exp(-GAMMA))).sum()
    return {"S": s - infected, "I": i + infected - recovered}


def simulator(p, x, u):
    return simulate_day(numpyro.prng_key(), p["beta"], x["S"], x["I"])


SIR = pgjax.models.sir(PEOPLE, **PRIOR)
SIMULATED = dataclasses.replace(
    SIR, initial=lambda p, u: simulator(p, {"S": PEOPLE - 1, "I": 1}, u), transition=simulator
)


@pytest.mark.parametrize(
    ("model", "steps"),
    [
        pytest.param(SIR, 1, marks=pytest.mark.slow),
        (pgjax.models.sir(PEOPLE, steps=3, **PRIOR), 3),
        (SIMULATED, 1),
    ],
    ids=["compartments", "sub-steps", "simulator"],
)
def test_a_tiny_epidemic_at_the_defaults(model, steps):
    fit = pgjax.sample(KEY, model, Y, progress=False)
    assert fit.attrs["method"] == "marginal" and fit.attrs["converged"]
    assert fit.states["I"].dtype.kind == "i" and fit.attrs["guide"] == (model is not SIMULATED)
    assert_exact(fit.posterior["beta"], fit.states["I"], steps)


def test_a_simulator_with_sub_steps_through_numpyro():
    def model(y):
        beta = numpyro.sample("beta", PRIOR["beta"])

        def period(x, now):
            x = scan(lambda x, _: (simulator({"beta": beta}, x, None), None), x, None, length=2)[0]
            law = dist.Poisson(0.9 * numpyro.deterministic("I", x["I"]) + 0.1)
            numpyro.sample("y", law.mask(now[1]), obs=now[0])
            return x, x["I"]

        rows = np.nan_to_num(y), ~np.isnan(y)
        numpyro.deterministic("mode", scan(period, {"S": PEOPLE - 1, "I": 1}, rows)[1].max())

    options = {"num_chains": 4, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(pgjax.ParticleGibbs(model), num_warmup=300, num_samples=1000, **options)
    mcmc.run(KEY, Y)
    draws = mcmc.get_samples(group_by_chain=True)
    assert_exact(draws["beta"], draws["I"], 2)
    np.testing.assert_array_equal(draws["mode"], draws["I"].max(-1))


def walking(draw, length):
    def transition(p, x, u):
        return scan(lambda x, _: (draw(x), None), x, None, length=length)[0]

    return pgjax.StateSpaceModel(
        {}, lambda p, u: dist.Normal(0.0, 1e-4), transition, lambda p, x, u: dist.Normal(x)
    )


@pytest.mark.parametrize(("length", "has_density"), [(7, True), (20, False)])
def test_each_sub_step_has_noise_of_its_own(length, has_density):
    model = walking(lambda x: numpyro.sample("x", dist.Normal(x)), length)
    assert model.condition(np.zeros(2)).memory == (1 if has_density else None)
    states = pgjax.particle_filter(KEY, model, np.full(2, np.nan), {}).states["x"]
    assert_continuous_law(states[0, :, 1], stats.norm(0, length**0.5).cdf)


def test_what_a_simulator_cannot_do_is_refused():
    def looped(p, x, u):
        return jax.lax.fori_loop(0, 3, lambda _, x: simulator(p, x, u), x)

    with pytest.raises(ValueError, match="inside a JAX loop"):
        pose(dataclasses.replace(SIMULATED, transition=looped), Y)
    with pytest.raises(ValueError, match=r"density.*simulator"):
        pgjax.sample(KEY, SIMULATED, Y, method="backward")
    with pytest.raises(ValueError, match="discrete parameter 'seed'"):
        pgjax.sample(
            KEY, dataclasses.replace(SIMULATED, prior=SIR.prior | {"seed": dist.Poisson(2)}), Y
        )


@pytest.mark.slow
def test_a_start_that_explains_nothing_recovers():
    model = dataclasses.replace(
        pgjax.models.sir(10_000, 10, beta=dist.LogNormal(-1.0, 0.5), gamma=0.3, rho=0.5),
        observation=lambda p, x, u: dist.Binomial(x["I"], p["rho"]),
    )
    y = pd.Series([15, 42, 120, 330, 850, 1750], pd.date_range("2020-03-01", periods=6))
    fit = pgjax.sample(KEY, model, y, num_samples=200, progress=False)
    assert 1.8 < fit.posterior["beta"].mean() < 2.4


@pytest.mark.slow
def test_an_outbreak_that_no_start_explains_is_an_error_that_names_the_day():
    model = dataclasses.replace(SIR, observation=lambda p, x, u: dist.Binomial(x["I"], p["rho"]))
    y = pd.Series([1, PEOPLE + 1, 2], pd.date_range("2020-03-01", periods=3))
    with pytest.raises(pgjax.SamplingError, match=r"time 1 \(2020-03-02\).*impossible"):
        pgjax.sample(KEY, model, y, progress=False)


@pytest.mark.slow
def test_a_theta_that_the_path_pins_gets_the_marginal_move(monkeypatch):
    for rule in "_truncated", "_tilted":
        monkeypatch.setattr(Policy, rule, lambda *_: None)
    model = pgjax.StateSpaceModel(
        {"chance": dist.Beta(2.0, 2.0)},
        lambda p, u: dist.Binomial(2000, p["chance"]),
        lambda p, x, u: dist.Binomial(2000, p["chance"]),
        lambda p, x, u: dist.Binomial(x, 0.005),
    )
    y, grid = np.array([4, 7, 3, 5, 6]), np.linspace(0.001, 0.999, 500)
    fit = pgjax.sample(KEY, model, y, progress=False)
    weights = stats.binom.pmf(y[:, None], 2000, 0.005 * grid).prod(0) * grid * (1 - grid)
    assert fit.attrs["method"] == "marginal"
    assert_chain_mean(fit.posterior["chance"], weights @ grid / weights.sum(), precision=0.005)


@pytest.mark.parametrize(
    ("known", "says"),
    [
        (gpu_checks.survey, "summed out"),
        pytest.param(gpu_checks.herd, "guided", marks=pytest.mark.slow),
    ],
)
def test_a_population_has_the_posterior_of_the_forward_algorithm(known, says):
    fit = pgjax.sample(KEY, (known := known()).model, known.y, num_samples=2000, progress=False)
    draws = np.dstack([fit.posterior["a"], fit.states["x"]])
    assert says in fit.attrs["sampler"] and gpu_checks.judge_moments(draws, known).passed


@pytest.mark.slow
def test_far_tries_find_no_mode_in_the_rounding_of_a_look_ahead():
    """Such a mode lies ten thousand log units below the posterior."""
    case = epidemic.outbreak(3000, 200, 0)
    fit = pgjax.sample(KEY, case.model, case.y, progress=False)
    assert (
        fit.attrs["guide"]
        and fit.attrs["converged"]
        and np.ptp(fit.sample_stats["lp"].values) < 1000
    )
