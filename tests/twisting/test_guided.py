import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pgjax
from pgjax.twisting.twisted import Anchor
from tests import models
from tests.exact import kalman_smoother

KEY = jax.random.key(0)


def test_the_guide_of_a_linear_gaussian_model_is_exact():
    """Every weight is even and log Ẑ is the likelihood, wherever the anchor lies."""
    system = models.CUBE._replace(state_noise=models.CUBE.state_noise + 0.3)
    y = models.CUBE_Y.copy()
    y[1, 0] = np.nan
    exact = kalman_smoother(system, y)
    target = models.CORRELATED.condition(y, system._asdict())
    state = pgjax.init(KEY, target, {}, num_particles=4, path=np.ones((3, 3)))
    anchor = pgjax.find_anchor(target, {}, state.path)
    np.testing.assert_allclose(anchor.path.ravel(), exact.mean, atol=1e-4)

    far = anchor._replace(path=anchor.path + 3)
    state = pgjax.cpf_step(KEY, pgjax.guide(target, far), state)
    np.testing.assert_allclose(state.log_weights, -np.log(4), atol=1e-3)
    np.testing.assert_allclose(state.log_normalizer, exact.log_likelihood, atol=1e-3)


def _second_order(p, x, u):
    """An AR(2) with a bounded part that depends on the new value."""
    level = numpyro.sample("level", dist.StudentT(5, 0.5 * x["lags"][0] + 0.2 * x["lags"][1], 0.6))
    share = numpyro.sample("share", dist.Beta(2 + jnp.exp(level / 4), 3.0))
    return {"lags": jnp.stack([level, x["lags"][0]]), "share": share}


def _first(p, u):
    level = numpyro.sample("level", dist.Normal(p["shift"], 1.0))
    return {"lags": jnp.stack([level, 0.0]), "share": 0.5}


TANGLED = pgjax.StateSpaceModel(
    {"shift": dist.Normal()},
    _first,
    _second_order,
    lambda p, x, u: dist.Poisson(x["share"] * jnp.exp(p["shift"] + x["lags"].sum())),
)


@jax.jit
def _two_sides(target, anchor, theta, noise):
    steps = pgjax.guide(target, anchor).at(theta)
    _, drawn = steps.colour(noise, lambda step: step)
    parents = steps.history(drawn.draw)
    log_potentials = jax.vmap(steps.log_potential)(parents, steps.rows, drawn.draw)
    # The proposals' density, by the change of variables from the noise to the whole path.
    used = np.ones(noise.shape, bool)
    used[0, 1] = False

    def flat_path(free):
        path = steps.colour(
            jnp.zeros_like(noise).at[used].set(free), lambda s: s.draw, mode="differentiable"
        )
        return jnp.append(path[1]["level"], path[1]["share"][1:])

    jacobian = jnp.linalg.slogdet(jax.jacfwd(flat_path)(noise[used]))[1]
    log_q = dist.Normal().log_prob(noise[used]).sum() - jacobian
    joint = target.log_density(theta, drawn.draw) - target.log_prior(theta)
    return log_q + log_potentials.sum(), joint, steps.whiten(drawn.draw)[used], noise[used]


@given(st.integers(0, 2**31))
def test_proposals_times_potentials_equal_the_joint_density(seed):
    rng = np.random.default_rng(seed)
    target = TANGLED.condition(rng.poisson(2.0, 4))
    assert target.memory == 2
    anchor = Anchor(rng.normal(0, 0.7, (4, 2)), rng.normal(0, 0.3, (4, 1, 2)), np.zeros(1))
    theta = {"shift": np.float32(rng.normal(0, 0.5))}
    product, joint, back, noise = _two_sides(target, anchor, theta, rng.normal(size=(4, 2)))
    np.testing.assert_allclose(product, joint, rtol=1e-4, atol=2e-3)
    np.testing.assert_allclose(back, noise, atol=2e-3)


def test_the_anchor_follows_the_mode_as_theta_moves():
    target = models.DRIFT.condition(models.DRIFT_Y)
    anchor = pgjax.find_anchor(target, {"drift": 0.0}, np.zeros(5))
    exact = models.drift_posterior()
    np.testing.assert_allclose(
        anchor.slope[:, 0, 0], exact.covariance[0, 1:] / exact.covariance[0, 0], atol=1e-3
    )


def test_misuse_is_named():
    with pytest.raises(ValueError, match="continuous states"):
        pgjax.find_anchor(models.finite_target(models.GUIDED), {}, np.zeros(3, int))
    target = models.DRIFT.condition(models.DRIFT_Y)
    with pytest.raises(ValueError, match="find_anchor"):
        pgjax.guide(target, Anchor(np.zeros((4, 1)), np.zeros((4, 0, 1)), np.zeros(0)))
    state = pgjax.init(KEY, target, {"drift": 0.0}, num_particles=2, path=np.zeros(5))
    with pytest.raises(TypeError, match="guided target"):
        pgjax.whitened_step(KEY, target, state, centre=0.0, covariance=1.0)


def test_noise_too_small_for_floats_to_hold_is_never_accepted():
    """Such noise rounds away, which would raise the density of every step."""
    model = pgjax.StateSpaceModel(
        {"sigma": dist.HalfNormal(0.1)},
        lambda p, u: dist.Normal(3.0, 1.0),
        lambda p, x, u: dist.Normal(x, p["sigma"]),
        lambda p, x, u: dist.Normal(x, 1.0),
    )
    rng, theta = np.random.default_rng(0), {"sigma": 0.02}
    target, path = model.condition(rng.normal(3, 1, 200)), 3 + rng.normal(0, 0.02, 200).cumsum()
    guided = pgjax.guide(target, pgjax.find_anchor(target, theta, path))
    state = pgjax.init(KEY, target, theta, num_particles=2, path=path)
    for key in jax.random.split(KEY, 20):
        moved = pgjax.whitened_step(key, guided, state, centre=-20.0, covariance=1.0)
        assert moved.theta["sigma"] > 1e-5
