"""Geweke's test: a move leaves a draw of (θ, path, y) from the prior with the same joint law."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import pgjax
from pgjax.engine.iteration import iterate
from pgjax.engine.plan import Chain, Plan, Sweep, Tuning
from pgjax.laws.coordinates import Chart
from pgjax.moves import marginal as marginal_moves
from pgjax.moves.hamiltonian import Metric
from pgjax.moves.tries import Proposal
from pgjax.targets import frame as frames
from pgjax.targets.guided import GuidedSteps
from tests.exact import Mismatch, assert_same_means

COUNT, LENGTH, REPEATS = 6000, 5, 6
NAMES = "level", "sigma"

# A nonlinear mean, a positive part with non-Gaussian noise, and a parameter in the observation.
MODEL = pgjax.StateSpaceModel(
    prior={"level": dist.Normal(0.0, 0.7), "sigma": dist.Gamma(8.0, 16.0)},
    initial=lambda p, u: {"a": dist.Normal(0.0, p["sigma"]), "b": dist.LogNormal(0.0, 0.3)},
    transition=lambda p, x, u: {
        "a": dist.Normal(jnp.tanh(x["a"]), p["sigma"]),
        "b": dist.Gamma(6.0, 12 / (1 + x["b"])),
    },
    observation=lambda p, x, u: dist.Poisson(3 * x["b"] * jnp.exp(p["level"] + x["a"])),
)


@pytest.fixture(scope="module")
def prior_draws():
    rng = np.random.default_rng(0)
    level, sigma = rng.normal(0, 0.7, COUNT), rng.gamma(8, 1 / 16, COUNT)
    a, b = [rng.normal(0, sigma)], [rng.lognormal(0, 0.3, COUNT)]
    for _ in range(LENGTH - 1):
        a.append(rng.normal(np.tanh(a[-1]), sigma))
        b.append(rng.gamma(6, (1 + b[-1]) / 12))
    a, b = np.transpose(a), np.transpose(b)
    y = rng.poisson(3 * b * np.exp(level[:, None] + a)).astype(float)
    y[:, 2] = np.nan
    return {"level": level, "sigma": sigma}, {"a": a, "b": b}, y


def anchor_for(y, quality):
    """Anchors may depend on the data, but never on the current θ or path."""
    rough = jnp.stack([jnp.nan_to_num(jnp.log((y + 1) / 3)) / 2, jnp.zeros(LENGTH)], axis=1)
    slope = jnp.zeros((LENGTH, 2, 2)).at[:, 0, 0].set(-0.5)
    bad = pgjax.Anchor(jnp.full((LENGTH, 2), 0.8) - rough, -slope, jnp.ones(2))
    good = pgjax.Anchor(rough, slope, jnp.zeros(2))
    return jax.tree.map(lambda g, b: jnp.where(quality == 1, g, b), good, bad)


def statistics(theta, path, y):
    level, sigma = theta["level"][:, None], theta["sigma"][:, None]
    a, log_b = path["a"], np.log(path["b"])
    shocks = (a[:, 1:] - np.tanh(a[:, :-1])) / sigma
    misfit = np.nan_to_num(np.log((y + 1) / 3) - level - a - log_b)
    columns = [level, np.log(sigma), a, log_b, shocks, misfit]
    return np.hstack(columns + [c**2 for c in columns] + [level * a, sigma * a**2])


def runner(move, prior_draws, model=MODEL):
    """Compile `move(key, target, anchor, state)`; the result checks it for an anchor's quality."""

    def chain(key, theta, path, y, quality):
        target, anchor = model.condition(y), anchor_for(y, quality)
        state = pgjax.init(key, target, theta, num_particles=3, path=path)
        keys = jax.random.split(key, REPEATS)
        state = jax.lax.scan(lambda s, k: (move(k, target, anchor, s), None), state, keys)[0]
        return state.theta, state.path, state.status

    keys = jax.random.split(jax.random.key(1), COUNT)
    run = jax.jit(lambda quality: jax.lax.map(lambda a: chain(*a, quality), (keys, *prior_draws)))

    def check(quality):
        theta, path, status = jax.tree.map(np.asarray, run(quality))
        before, after = statistics(*prior_draws), statistics(theta, path, prior_draws[2])
        assert not status.any()
        assert (np.abs(after - before) > 1e-3).any(1).mean() > 0.7
        assert_same_means(before, after)

    return check


def guided_sweep(key, target, anchor, state):
    return pgjax.sweep(key, pgjax.guide(target, anchor), state, resampling="killing")


def whitened_tries(key, target, anchor, state):
    tuning = {"centre": jnp.array([0.2, -0.5]), "covariance": jnp.array([0.3, 0.1])}
    return pgjax.whitened_step(key, pgjax.guide(target, anchor), state, num_tries=6, **tuning)


def whitened_gradient(key, target, anchor, state):
    guided = pgjax.guide(target, anchor)
    return pgjax.hamiltonian_step(key, guided, state, covariance=0.05, whitened=True)


def given_path(key, target, anchor, state):
    return pgjax.hamiltonian_step(key, target, state, covariance=jnp.array([0.02, 0.05]))


def whole_iteration(key, target, anchor, state):
    """As `sample` makes it: a mixture of tries, then paired particles in blocks."""
    plan = Plan("backward", None, Sweep(6, "killing", 2), continuous=NAMES, tries=8)
    return iterated(key, target, state, plan, anchor=anchor)


def marginal(key, target, anchor, state):
    """Two particles make the estimates noisy, and so any fault large."""
    plan = Plan("marginal", None, continuous=NAMES, tries=4, marginal=Sweep(2, "systematic"))
    return iterated(key, target, state, plan)


def joint(key, target, anchor, state):
    """With a frame whose every part is arbitrary."""
    rng = np.random.default_rng(0)
    gain = 0.3 * rng.normal(size=(LENGTH, 2, 2))
    factor = np.tile([[0.4, 0.0], [0.1, 0.35]], (LENGTH, 1, 1))
    matrices = (frames.Matrices(m.mT, m) for m in (gain, factor, np.linalg.inv(factor)))
    scale, information, offset, parent = rng.uniform(0.3, 0.6, (4, LENGTH, 2))
    slopes = 0.2 + 0.2 * rng.normal(size=(2, 2, LENGTH, 2))
    fields = anchor.path, scale, information, offset - 0.4, parent, *matrices, *slopes
    frame = jax.tree.map(jnp.asarray, frames.Frame(np.array([0, -0.7]), np.ones(2), *fields))
    return iterated(key, target, state, Plan("joint", None, continuous=NAMES), frame=frame)


def iterated(key, target, state, plan, **tuning):
    factors = jnp.array([[[0.6, 0.0], [0.1, 0.3]], [[0.2, 0.0], [0.0, 0.5]]])
    centres, shares = jnp.array([[0.0, -0.7], [0.5, -1.0]]), jnp.array([0.7, 0.3])
    proposal = Proposal(jnp.log(shares), centres, factors, jnp.linalg.inv(factors))
    chain = Chain(state.theta, state.path, Metric(jnp.array([0.3, 0.2]), -1.2, 0.0, 0.0))
    chain, info = iterate(key, target, plan, Tuning(proposal=proposal, **tuning), chain, False)
    return state._replace(theta=chain.theta, path=chain.path, status=info.failed_at + 1)


@pytest.mark.parametrize(
    "move",
    [guided_sweep, whitened_tries, whitened_gradient, given_path, whole_iteration, marginal, joint],
)
def test_each_move_keeps_the_joint_law_with_a_good_and_a_bad_anchor(move, prior_draws):
    check = runner(move, prior_draws)
    check(1)
    check(0)


@pytest.mark.parametrize(
    ("move", "owner", "dropped"),
    [
        (whitened_tries, GuidedSteps, "_log_determinant"),
        (whitened_gradient, GuidedSteps, "_log_determinant"),
        (guided_sweep, Chart, "log_jacobian"),
        (given_path, Chart, "log_jacobian"),
        (joint, frames, "_log_stretch"),
    ],
)
def test_dropping_a_jacobian_fails(move, owner, dropped, prior_draws, monkeypatch):
    monkeypatch.setattr(owner, dropped, lambda *_: jnp.zeros(()))
    fresh = dataclasses.replace(MODEL)  # so that nothing compiled before is reused
    with pytest.raises(Mismatch):
        runner(move, prior_draws, fresh)(1)


def test_a_fresh_estimate_at_the_current_theta_fails(prior_draws, monkeypatch):
    estimates = marginal_moves.estimates

    def never_pinned(keys, model, thetas, path, pinned, *sweep):
        return estimates(keys, model, thetas, path, jnp.zeros_like(pinned), *sweep)

    monkeypatch.setattr(marginal_moves, "estimates", never_pinned)
    with pytest.raises(Mismatch):
        runner(marginal, prior_draws)(1)
