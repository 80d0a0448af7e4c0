"""Degenerate, wide, finite and partly discrete states at the defaults, against exact answers."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import pgjax
from pgjax.likelihoods import forward_algorithm, forward_filtering
from pgjax.run.problem import pose
from pgjax.samplers import twisted_smc
from pgjax.structure.parts import continuous_part
from tests import models
from tests.exact import (
    Mismatch,
    assert_chain_gaussian,
    assert_chain_mean,
    assert_frequencies,
    assert_gaussian,
    forward_backward,
    kalman_smoother,
)
from tests.run.test_numpyro_kernel import draws_of

pytestmark = pytest.mark.usefixtures("particles")
KEY = jax.random.key(0)
Y = np.array([2.0, 0.5, np.nan, 2.2, -0.4, 1.0, 0.3, -1.5])


def fit(model, y, **options):
    return pgjax.sample(KEY, model, y, progress=False, **options)


def degenerate(slope, shock):
    system = models.linear(len(Y), 0.0, slope, np.outer(shock, shock), np.eye(len(shock))[:1], 0.5)
    system.state_noise[0] = np.eye(len(shock))
    return system


@pytest.mark.parametrize(
    ("model", "system", "memory"),
    [
        pytest.param(
            models.INDEPENDENT, degenerate([[1.2, -0.5], [1, 0]], [0.7, 0]), 2, id="AR(2)"
        ),
        pytest.param(
            models.CORRELATED,
            degenerate([[-1, -1, -1], [1, 0, 0], [0, 1, 0]], [0.3, 0, 0]),
            3,
            id="seasonal",
        ),
        pytest.param(
            models.CORRELATED,
            degenerate([[0.6, 1], [0, 0]], [0.7, 0.3]),
            None,
            id="ARMA",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_transition_without_noise_in_some_directions(model, system, memory):
    x, exact = (
        fit(model, Y[:, None], inputs=system._asdict()).states["x"],
        kalman_smoother(system, Y),
    )
    assert_chain_gaussian(x.values, exact.mean, exact.covariance)
    if memory:
        np.testing.assert_allclose(x[:, :, 1:, 1], x[:, :, :-1, 0], atol=1e-5)
    drawn = pgjax.simulate(KEY, model, len(Y), inputs=system._asdict()).states["x"][0]
    assert_gaussian(drawn.values, *kalman_smoother(system, np.nan * Y)[:2])


def tied_model():
    """The second coordinate's noise is half of the first's."""
    system = degenerate([[0.6, 0], [0.2, 0.3]], [0.8, 0.4])
    return dataclasses.replace(models.CORRELATED), system._asdict(), kalman_smoother(system, Y)


@pytest.mark.slow
def test_a_transition_without_noise_through_numpyro():
    model, inputs, exact = tied_model()
    assert_chain_gaussian(draws_of(model, Y[:, None], inputs)["x"], exact.mean, exact.covariance)


@pytest.mark.slow
@pytest.mark.usefixtures("own_code")
def test_leaving_a_tied_coordinate_at_its_mean_fails(monkeypatch):
    monkeypatch.setattr("pgjax.distributions.degenerate.standardise", lambda root, gap: 0 * gap)
    model, inputs, exact = tied_model()
    x = fit(model, Y[:, None], inputs=inputs).states["x"].values
    with pytest.raises(Mismatch):
        assert_chain_gaussian(x, exact.mean, exact.covariance)


def test_noise_that_turns_up_where_none_was_found_is_no_density():
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Normal(jnp.zeros(2)),
        lambda p, x, u: dist.Normal(x, jnp.array([1.0, x[0] > 5])),
        lambda p, x, u: dist.Normal(x[0]),
    )
    target = pose(model, Y[:2]).build()
    path = jax.tree.map(jnp.ones_like, target.blank_path())
    assert np.isfinite(target.log_density({}, path))
    assert np.isnan(target.log_density({}, jax.tree.map(lambda a: 6 * a, path)))


def wide_model(width):
    """With an unknown drift. The last result checks draws of that and of the path."""
    rng, noise = np.random.default_rng(0), 0.3 * (0.4 + 0.6 * np.eye(width))
    y = rng.normal(0.5, 1, (5, width))
    y[1, ::2] = np.nan
    model = pgjax.StateSpaceModel(
        {"drift": dist.Normal()},
        lambda p, u: dist.MultivariateNormal(jnp.zeros(width), noise),
        lambda p, x, u: dist.MultivariateNormal(p["drift"] + 0.7 * jnp.roll(x, 1), noise),
        lambda p, x, u: dist.Normal(x, 0.8),
    )
    slope = np.block(
        [[np.eye(1, width + 1)], [np.ones((width, 1)), 0.7 * np.roll(np.eye(width), 1, 0)]]
    )
    system = models.linear(
        5, 0.0, slope, np.pad(noise, (1, 0)), np.eye(width + 1)[1:], 0.64 * np.eye(width)
    )
    system.state_noise[0, 0, 0] = 1.0
    exact = kalman_smoother(system, y)
    kept = [i for i in range(len(exact.mean)) if i == 0 or i % (width + 1)]

    def check(drift, x):
        draws, covariance = np.dstack([drift, x.reshape(4, 1000, -1)]), exact.covariance
        assert_chain_gaussian(
            draws, exact.mean[kept], covariance[np.ix_(kept, kept)], pairs=width == 10
        )

    return model, y, check


@pytest.mark.parametrize("width", [10, pytest.param(50, marks=pytest.mark.slow)])
def test_a_wide_gaussian_state_from_a_checkpoint_on(width, tmp_path):
    model, y, check = wide_model(width)
    fit(model, y, num_samples=50, checkpoint=tmp_path)
    result = fit(model, y, checkpoint=tmp_path)
    assert result.attrs["method"] == "joint"
    check(result.posterior["drift"], result.states["x"].values)


@pytest.mark.slow
def test_a_wide_gaussian_state_through_numpyro():
    model, y, check = wide_model(10)
    draws = draws_of(model, y)
    check(draws["drift"], draws["x"])


@pytest.mark.parametrize(
    ("vanishing", "method"),
    [("state", "joint"), pytest.param("observation", "backward", marks=pytest.mark.slow)],
)
def test_a_wide_state_whose_noise_may_be_near_zero(vanishing, method):
    """The lowest tenth of the scale's posterior is where a frozen guide alone would never go."""
    rng, length, grid = np.random.default_rng(0), 20, np.linspace(-10, 1, 300)

    def scales(sd):
        return (sd, 1.0) if vanishing == "state" else (1.0, sd)

    step, noise = scales(0.02)
    y = rng.normal(rng.normal(0, step, (length, 8)).cumsum(0), noise)
    model = pgjax.StateSpaceModel(
        {"sd": dist.HalfNormal(0.5)},
        lambda p, u: dist.Normal(jnp.zeros(8), 2.0),
        lambda p, x, u: dist.Normal(x, scales(p["sd"])[0]),
        lambda p, x, u: dist.Normal(x, scales(p["sd"])[1]),
    )

    def log_posterior(z):
        (step, noise), times = scales(np.exp(z)), np.arange(length)
        covariance = 4 + step**2 * np.minimum.outer(times, times) + noise**2 * np.eye(length)
        return stats.multivariate_normal(cov=covariance).logpdf(y.T).sum() + z - 2 * np.exp(2 * z)

    result, weights = fit(model, y), special.softmax([log_posterior(z) for z in grid])
    z, low = np.log(result.posterior["sd"].values), weights.cumsum() < 0.1
    edge = grid[low][-1] + (grid[1] - grid[0]) / 2
    assert result.attrs["method"] == method
    assert_chain_mean(z, weights @ grid, precision=0.06)
    assert_chain_mean(z < edge, weights @ low, precision=0.015)


def check_switching_level(draw):
    y, matrix, jumps = Y[:6], np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([-0.6, 0.6])

    def transition(p, x, u):
        regime = numpyro.sample("regime", dist.Categorical(jnp.asarray(matrix)[x["regime"]]))
        mean = 0.5 * x["level"] + jnp.asarray(jumps)[regime]
        return {"regime": regime, "level": numpyro.sample("level", dist.Normal(mean, p["sd"]))}

    model = pgjax.StateSpaceModel(
        {"sd": dist.LogNormal(-0.7, 0.4)},
        lambda p, u: {
            "regime": dist.Bernoulli(0.5),
            "level": numpyro.sample("start", dist.Normal()),
        },
        transition,
        lambda p, x, u: dist.Normal(x["level"], 0.7),
    )
    scores, means = [], []
    for log_sd, path in itertools.product(
        np.linspace(-2.5, 1, 15), itertools.product((0, 1), repeat=6)
    ):
        system = models.linear(6, np.c_[jumps[[*path]]], 0.5, np.exp(2 * log_sd), 1.0, 0.49)
        system.offset[0], system.state_noise[0] = 0.0, 1.0
        law = kalman_smoother(system, y)
        steps = np.log(matrix[path[:-1], path[1:]]).sum()
        scores.append(law.log_likelihood + steps + stats.norm.logpdf(log_sd, -0.7, 0.4))
        means.append(np.r_[log_sd, path, law.mean, path * law.mean])
    found = draw(model, y)
    regime, level = found["regime"], found["level"]
    draws = np.dstack([np.log(found["sd"]), regime, level, regime * level])
    assert_chain_mean(draws, special.softmax(scores) @ np.array(means), precision=0.025)


def with_a_guide(model, y):
    result = fit(model, y)
    assert result.attrs["guide"] and "whitened_tries" in result.attrs["moves"]
    return {n: a.values for group in ("posterior", "states") for n, a in result[group].items()}


def test_a_switching_level_has_the_guide_on_its_continuous_part():
    check_switching_level(with_a_guide)


@pytest.mark.slow
def test_a_switching_level_through_numpyro():
    check_switching_level(draws_of)


@pytest.mark.slow
@pytest.mark.usefixtures("own_code")
def test_a_guide_given_the_wrong_discrete_path_fails(monkeypatch):
    def shifted(model, path):
        if isinstance(path["regime"], jax.ShapeDtypeStruct):
            return continuous_part(model, path)
        return continuous_part(model, path | {"regime": jnp.roll(path["regime"], 1)})

    monkeypatch.setattr(twisted_smc, "continuous_part", shifted)
    with pytest.raises(Mismatch):
        check_switching_level(with_a_guide)


SWITCHING = pgjax.models.markov_switching_ar(
    Y, order=1, means=[-0.5, 1.0], matrix=[[0.7, 0.3], [0.1, 0.9]], phi=[0.6], sigma=0.9
)


def check_enumerated_paths():
    """Two series, each of a first regime and then one for each of its two states."""
    series = [Y[3:6], Y[5:]]
    target, tables = SWITCHING.condition(series, panel=True), []
    for y in series:
        table = np.zeros((2, 2, 2))
        for path in np.ndindex(2, 2, 2):
            gaps, matrix = y - np.array([-0.5, 1.0])[[*path]], SWITCHING.prior["matrix"]
            prior = [0.25, 0.75][path[0]] * matrix[path[:-1], path[1:]].prod()
            table[path] = prior * stats.norm.pdf(gaps[1:], 0.6 * gaps[:-1], 0.9).prod()
        tables.append(table)
    thetas = {"lane": np.zeros(40_000)}
    paths, terms = jax.jit(lambda key: forward_algorithm.draw_paths(key, target, thetas))(KEY)
    columns = [
        paths[n][:, t]
        for first in (0, 2)
        for n, t in (("oldest", first), ("regime", first), ("regime", first + 1))
    ]
    joint = np.multiply.outer(*tables)
    assert_frequencies(np.column_stack(columns), joint / joint.sum())
    assert terms[:, 0].sum() == pytest.approx(np.log(joint.sum()), rel=1e-5)


def test_enumeration_draws_the_exact_paths_of_a_panel_with_a_lagged_regime():
    check_enumerated_paths()


@pytest.mark.usefixtures("own_code")
def test_enumeration_that_draws_each_parent_evenly_fails(monkeypatch):
    forward = forward_filtering.filtered
    monkeypatch.setattr(
        forward_filtering, "filtered", lambda *a: (*forward(*a)[:2], 1 + 0 * forward(*a)[2])
    )
    with pytest.raises(Mismatch):
        check_enumerated_paths()


def test_the_sums_of_many_tries_stay_accurate_on_a_long_series():
    """A plain sum of these terms in 32 bits is off by tens."""
    y, rates = np.random.default_rng(0).poisson(3, 100_000), np.array([0.99, 1, 1.02], "f4")
    model = pgjax.StateSpaceModel(
        {"rate": dist.Exponential()},
        lambda p, u: dist.Bernoulli(0.5),
        lambda p, x, u: dist.Bernoulli(0.5),
        lambda p, x, u: dist.Poisson(2.5 + x * p["rate"]),
    )
    terms = jax.jit(forward_filtering.summed)(model.condition(y), {"rate": rates})
    exact = np.log(stats.poisson.pmf(np.c_[y], 2.5) + stats.poisson.pmf(np.c_[y], 2.5 + rates)).sum(
        0
    )
    np.testing.assert_allclose((terms - terms[:, :1]).sum(0), exact - exact[0], atol=0.05)


def test_enumeration_keeps_a_state_that_the_past_all_but_rules_out():
    """The first state has odds of e^-200 after one time, and e^+200 after the third."""
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Bernoulli(0.5),
        lambda p, x, u: dist.Bernoulli(1.0 * x),
        lambda p, x, u: dist.Normal(20.0 * x),
    )
    result = fit(model, [20.0, 0.0, 0.0])
    assert result.attrs["method"] == "enumeration" and not result.states["x"].any()


@pytest.mark.slow
def test_enumeration_with_more_parameters_than_tries_can_cover():
    """Of thirty-two parameters, one matters; the others must keep their prior."""
    matrix, y = np.array([[0.9, 0.1], [0.3, 0.7]]), np.nan_to_num(Y)
    model = pgjax.StateSpaceModel(
        {"b": dist.Normal(jnp.zeros(32))},
        lambda p, u: dist.Bernoulli(0.5),
        lambda p, x, u: dist.Categorical(jnp.asarray(matrix)[x]),
        lambda p, x, u: dist.Normal(x * p["b"][0]),
    )
    grid, result = np.linspace(-5, 5, 200), fit(model, y)
    scores = [
        forward_backward(np.ones(2), matrix, stats.norm.pdf(y[:, None], [0, b]))[1] for b in grid
    ]
    expected = np.eye(32)[0] * (special.softmax(scores - grid**2 / 2) @ grid)
    assert result.attrs["moves"] == "enumeration_hamiltonian"
    assert_chain_mean(result.posterior["b"], expected, precision=0.04)
