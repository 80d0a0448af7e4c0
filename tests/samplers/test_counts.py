"""The samplers for counts keep the joint law of (θ, path, y), however poorly they are tuned."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import pgjax
from pgjax import samplers, trees
from pgjax.distributions import tilts
from pgjax.likelihoods.tilted_filter import TiltedFilter
from pgjax.likelihoods.truncated import Truncated
from pgjax.run.group import iterate
from pgjax.run.problem import pose
from pgjax.structure.counted import counted, grid_of
from pgjax.twisting import relaxed
from tests.exact import Mismatch, assert_same_means
from tests.samplers.test_joint_distribution import poor_proposal

COUNT, LENGTH, REPEATS = 4000, 4, 4
PRIOR = {"level": dist.Normal(0.0, 0.7), "sigma": dist.Gamma(8.0, 16.0)}
THETA = {"level": np.float32(0.8), "sigma": np.float32(0.3)}


def animals(p, x):
    kept = numpyro.sample("kept", dist.Binomial(x, jax.nn.sigmoid(p["level"])))
    return kept + numpyro.sample("new", dist.Poisson(4 * p["sigma"]))


def model_of(initial, transition):
    return pgjax.StateSpaceModel(
        PRIOR, initial, transition, lambda p, x, u: dist.Poisson(0.2 + 2 * p["sigma"] * x["n"])
    )


SURVEY = model_of(
    lambda p, u: {"n": numpyro.sample("first", dist.Poisson(6 * p["sigma"]))},
    lambda p, x, u: {"n": animals(p, x["n"])},
)


def many_flows(p, x, u):
    """Two sub-steps with competing exits, a drifting rate, and a law that has no tilt."""
    rate = numpyro.sample("rate", dist.LogNormal(0.5 * jnp.log(x["rate"]), p["sigma"]))
    extra = numpyro.sample("extra", dist.DiscreteUniform(0, 2))

    def half(n, _):
        shares = jax.nn.softmax(jnp.array([p["level"] + 1, 0.0, -1.0]))
        kept, _, twins = numpyro.sample("fates", dist.Multinomial(n, shares, total_count_max=500))
        return kept + 2 * twins + numpyro.sample(
            "new", dist.Poisson(rate * jnp.ones(2))
        ).sum(), None

    return {"n": scan(half, x["n"] + extra, None, length=2)[0], "rate": rate}


FLOWS = model_of(lambda p, u: {"n": 9, "rate": 1.0}, many_flows)


def growing(p, x, u):
    log_r = numpyro.sample("log_r", dist.Normal(0.5 * x["log_r"] + 0.2 * p["level"], p["sigma"]))
    return {"log_r": log_r, "n": jnp.exp(log_r) * (x["n"] + x["old"]) / 2, "old": x["n"]}


RENEWAL = model_of(lambda p, u: growing(p, {"log_r": 0.0, "n": 3.0, "old": 3.0}, u), growing)


def check(model, sampler, tune):
    model, rng = dataclasses.replace(model), np.random.default_rng(0)
    keys, nothing = (
        jax.random.split(jax.random.key(0), COUNT),
        model.condition(np.full(LENGTH, np.nan)),
    )
    thetas = {"level": rng.normal(0, 0.7, COUNT), "sigma": rng.gamma(8, 1 / 16, COUNT)}

    def from_the_prior(key, theta):
        path = pgjax.smc.gibbs.filtered(key, nothing, theta, 2).path
        return path, nothing.outputs(theta, path)[1]["n"]

    paths, n = jax.jit(jax.vmap(from_the_prior))(keys, thetas)
    y = rng.poisson(0.2 + 2 * thetas["sigma"][:, None] * n).astype(float)
    y[:, 2] = np.nan
    tuning = jax.tree.map(jnp.asarray, (tune(model.condition(np.arange(LENGTH))), poor_proposal()))

    def chain(given):
        key, state, target = (
            jax.random.fold_in(given[0], 1),
            samplers.Chain(*given[1:3]),
            model.condition(given[3]),
        )

        def step(state, key):
            state, info, _ = iterate(key, target, samplers.Cycle([sampler]), (tuning,), state)
            return state, (trees.take(info.batch.draws, 1), info.failed_at)

        draws, failed_at = jax.lax.scan(step, state, jax.random.split(key, REPEATS))[1]
        theta, path = trees.take(draws, REPEATS - 1)
        return theta, target.outputs(theta, path)[1]["n"], failed_at

    def statistics(theta, n):
        level, sigma, log_n = theta["level"][:, None], theta["sigma"][:, None], np.log1p(n)
        misfit = np.nan_to_num(np.sqrt(y) - np.sqrt(0.2 + 2 * sigma * n))
        columns = [level, np.log(sigma), log_n, np.diff(log_n), misfit]
        return np.hstack([*columns, *(c**2 for c in columns), level * log_n, sigma * log_n])

    *after, failed_at = jax.device_get(
        jax.jit(lambda *a: jax.lax.map(chain, a))(keys, thetas, paths, y)
    )
    before, after = statistics(thetas, np.asarray(n)), statistics(*after)
    assert (failed_at < 0).all() and (np.abs(after - before) > 1e-3).any(1).mean() > 0.7
    assert_same_means(before, after)


@pytest.fixture(autouse=True)
def _the_guide_is_misled(monkeypatch, own_code):
    """A Gauss-Newton step would mend any anchor, and so hide a fault in the weights."""
    quadratics = relaxed._quadratics

    def misleading(*given):
        means, slopes, curvatures = quadratics(*given)
        return means, slopes + 0.25, curvatures

    monkeypatch.setattr(relaxed, "_quadratics", misleading)


def poor_anchor(target):
    course = relaxed.expected_course(target, THETA)
    return trees.repeat(
        course._replace(state=1.7 * course.state, surprises=course.surprises + 0.4), 1
    )


TILTED = samplers.TiltedMarginal(2, num_tries=6, num_draws=4)
# About half of the prior's paths pass this size.
CUT = samplers.TruncatedEnumeration(6, num_tries=6, num_draws=4)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(SURVEY, marks=pytest.mark.slow),
        FLOWS,
        pytest.param(RENEWAL, marks=pytest.mark.slow),
    ],
    ids=["survey", "flows", "renewal"],
)
def test_the_tilted_filter_keeps_the_joint_law(model):
    check(model, TILTED, poor_anchor)


def test_a_weight_that_leaves_out_the_tilt_fails(monkeypatch):
    either = tilts._either
    monkeypatch.setattr(tilts, "_either", lambda *a: either(*a)._replace(log_ratio=jnp.zeros_like))
    with pytest.raises(Mismatch):
        check(SURVEY, TILTED, poor_anchor)


@pytest.mark.slow
def test_a_fresh_estimate_at_the_current_theta_fails(monkeypatch):
    weigh = TiltedFilter.weigh
    monkeypatch.setattr(
        TiltedFilter, "weigh", lambda self, key, thetas, _: weigh(self, key, thetas)
    )
    with pytest.raises(Mismatch):
        check(SURVEY, TILTED, poor_anchor)


def test_a_low_cut_off_keeps_the_joint_law():
    check(SURVEY, CUT, grid_of)


def test_taking_the_cut_off_for_the_model_fails(monkeypatch):
    monkeypatch.setattr(Truncated, "largest", lambda *_: jnp.zeros((), int))
    with pytest.raises(Mismatch):
        check(SURVEY, CUT, grid_of)


@pytest.mark.parametrize(("by", "matrices"), [("nothing", 1), ("time", 4), ("unit", 3)])
def test_a_ragged_panel_has_the_likelihood_and_paths_of_the_forward_algorithm(by, matrices):
    def effect(t, unit):
        return {"nothing": 0, "time": 0.3 * t, "unit": 0.5 * unit}[by]

    def transition(p, x, u, *, t, unit):
        deaths = numpyro.sample(
            "deaths", dist.Binomial(x, jax.nn.sigmoid(effect(t, unit) - p["a"]))
        )
        return x - deaths + numpyro.sample("births", dist.Poisson(1 + 0.2 * x))

    model = pgjax.StateSpaceModel(
        {"a": dist.Normal()},
        lambda p, u, *, unit: dist.Poisson(2.0 + unit),
        transition,
        lambda p, x, u: dist.Binomial(x, 0.6),
    )
    y = [np.array([2, 0, np.nan, 3, 1.0]), np.array([1.0]), np.array([4, 2, 2.0])]
    target, n = pose(model, y, panel=True).build(), np.arange(24)
    likelihood = Truncated(target, grid := grid_of(target), 24)
    assert len(grid.later.distinct) <= matrices and len(grid.seen.distinct) == 6

    def matrix(t, unit):
        kept = stats.binom.pmf(n, n[:, None], 1 / (1 + np.exp(effect(t, unit) - 0.7)))
        return np.einsum(
            "xk,xkn->xn", kept, stats.poisson.pmf(n - n[:, None], 1 + 0.2 * n[:, None, None])
        )

    total, means = 0, []
    for unit, own in enumerate(y):
        seen = np.nan_to_num(stats.binom.pmf(own[:, None], n, 0.6), nan=1)
        ahead, behind = [stats.poisson.pmf(n, 2 + unit) * seen[0]], [np.ones(24)]
        for t in range(1, len(own)):
            ahead.append(ahead[-1] @ matrix(t, unit) * seen[t])
            behind.insert(0, matrix(len(own) - t, unit) @ (seen[-t] * behind[0]))
        total += np.log(ahead[-1].sum())
        means.extend(np.multiply(ahead, behind) @ n / ahead[-1].sum())

    def drawn(key):
        estimate, path = likelihood(key, theta := {"a": jnp.array(0.7)})
        return estimate, target.outputs(theta, path)[1], target.log_joint(theta, path)

    estimates, states, scores = jax.jit(jax.vmap(drawn))(jax.random.split(jax.random.key(0), 4000))
    assert estimates[0] == pytest.approx(total, abs=1e-4) and np.isfinite(scores).all()
    assert_same_means(means, states)


@pytest.mark.parametrize(
    ("sampler", "model", "says"),
    [(CUT, FLOWS, "one count"), (CUT, RENEWAL, "one count"), (TILTED, None, "real-valued")],
)
def test_a_model_of_another_kind_is_refused(sampler, model, says):
    indexed = dataclasses.replace(
        SURVEY, observation=lambda p, x, u: dist.Poisson(jnp.arange(1.0, 9)[x["n"]])
    )
    assert counted(indexed.condition(np.ones(3)), 6)
    with pytest.raises(ValueError, match=says):
        pgjax.sample(
            jax.random.key(0), model or indexed, np.ones(3), sampler=sampler, progress=False
        )
