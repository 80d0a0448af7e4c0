"""Sweeps on linear Gaussian models, against the Kalman smoother."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pgjax
from tests import models
from tests.exact import Mismatch, assert_gaussian, kalman_smoother

COUNT, SWEEPS = 4000, 12
NAN = np.nan


@partial(jax.jit, static_argnames=("kernel", "size", "method", "resampling"))
def run(target, thetas, paths, kernel=pgjax.sweep, size=8, **options):
    """The states after several sweeps from each start."""

    def chain(key, theta, path):
        state = pgjax.init(key, target, theta, num_particles=size, path=path)

        def step(state, key):
            return kernel(key, target, state, **options), None

        return lax.scan(step, state, jax.random.split(key, SWEEPS))[0]

    return jax.vmap(chain)(jax.random.split(jax.random.key(2), COUNT), thetas, paths)


def assert_smooths(target, system, y, shape=None, **options):
    """Exact paths stay exact under the sweeps, and do not simply stay where they were."""
    law = kalman_smoother(system, y)
    starts = law.draw(COUNT)
    paths = starts.reshape(COUNT, len(y), *(shape or ()))
    if known := system.state_noise[0].max() == 0:
        paths[:, 0] = system.offset[0]
    states = run(target, {}, paths, **options)
    assert (states.status == pgjax.Status.OK).all()
    assert_gaussian(states.path, law.mean, law.covariance)
    assert (np.abs(states.path - paths) > 1e-5).mean(0)[int(known) :].min() > 0.3


def scalar_system():
    """An input that is zero but for one spike, a changing slope, and a sharp last observation."""
    column = partial(np.reshape, shape=(6, 1, 1))
    system = models.linear(6, 0.0, column([0, 0.9, -0.5, 0.2, 1.1, 0.7]), 0.6, 1.0, 1.0)
    system.offset[2], system.noise[-1] = 3.0, 0.04
    return system


SYSTEM = scalar_system()
SERIES = {
    "gap first": [NAN, -0.4, 2.5, 1.2, 0.3, 1.5],
    "gap inside": [0.8, -0.4, NAN, NAN, 0.3, 1.5],
    "gap last": [0.8, -0.4, 2.5, 1.2, 0.3, NAN],
    "gaps everywhere": [NAN] * 6,
}
WHOLE = np.array([0.8, -0.4, 2.5, 1.2, 0.3, 1.5])
GAPPY = np.array(SERIES["gap first"])


@pytest.mark.parametrize("method", models.METHODS)
def test_inputs_line_up_with_times(method):
    assert_smooths(models.SCALAR.condition(WHOLE, SYSTEM._asdict()), SYSTEM, WHOLE, method=method)


@pytest.mark.parametrize("field", ["offset", "slope"])
def test_inputs_one_step_off_fail_the_comparison(field):
    inputs = SYSTEM._asdict() | {field: np.roll(getattr(SYSTEM, field), 1, axis=0)}
    with pytest.raises(Mismatch):
        assert_smooths(models.SCALAR.condition(WHOLE, inputs), SYSTEM, WHOLE, method="backward")


def test_ignoring_the_last_weights_fails_the_comparison():
    def kernel(key, target, state):
        filter_key, path_key = jax.random.split(key)
        state = pgjax.cpf_step(filter_key, target, state, ancestor_sampling=True)
        even = state.log_weights.at[-1].set(-np.log(8))
        return pgjax.backward_step(path_key, target, state._replace(log_weights=even))

    with pytest.raises(Mismatch):
        target = models.SCALAR.condition(WHOLE, SYSTEM._asdict())
        assert_smooths(target, SYSTEM, WHOLE, kernel=kernel)


@pytest.mark.parametrize("name", SERIES)
@pytest.mark.parametrize("model", [models.SCALAR, models.GUIDED_SCALAR], ids=["plain", "guided"])
def test_gaps(model, name):
    y = np.array(SERIES[name])
    assert_smooths(model.condition(y, SYSTEM._asdict()), SYSTEM, y, resampling="killing")


def test_gaps_leave_the_gradient_exact():
    target, law = models.SCALAR.condition(GAPPY, SYSTEM._asdict()), kalman_smoother(SYSTEM, GAPPY)
    path = law.draw(1)[0]
    gradient = jax.jit(jax.grad(partial(target.log_density, {})))(path)
    expected = np.linalg.solve(law.covariance, law.mean - path)
    np.testing.assert_allclose(gradient, expected, atol=1e-4)


def test_known_first_state():
    system = scalar_system()
    system.offset[0], system.state_noise[0] = 1.25, 0.0
    assert_smooths(models.KNOWN_START.condition(WHOLE, system._asdict()), system, WHOLE)


TREND = models.linear(
    4,
    [0.2, -0.1],
    [[0.9, 0.6], [0, 0.7]],
    np.diag([0.8, 0.5]),
    [[1, 0], [0.5, -1]],
    np.diag([1, 2]),
)
ALTERNATING = np.array([[1.1, NAN], [NAN, -1.5], [2.4, NAN], [1.0, 2.0]])


def test_alternating_sensors():
    target = models.INDEPENDENT.condition(ALTERNATING, TREND._asdict())
    assert_smooths(target, TREND, ALTERNATING, (2,), resampling="systematic")


def test_dropping_partly_missing_rows_fails_the_comparison():
    dropped = ALTERNATING + 0 * ALTERNATING.sum(1, keepdims=True)
    target = models.INDEPENDENT.condition(dropped, TREND._asdict())
    with pytest.raises(Mismatch):
        assert_smooths(target, TREND, ALTERNATING, (2,), resampling="systematic")


def test_alternating_sensors_with_correlated_noise():
    swap = 1 - np.eye(2)
    system = TREND._replace(state_noise=TREND.state_noise - 0.3 * swap, noise=TREND.noise + swap)
    target = models.CORRELATED.condition(ALTERNATING, system._asdict())
    assert_smooths(target, system, ALTERNATING, (2,))


def test_named_states_and_observations():
    y = {"near": ALTERNATING[:, 0], "far": ALTERNATING[:, 1]}
    law = kalman_smoother(TREND, ALTERNATING)
    starts = law.draw(COUNT)
    paths = {"level": starts[:, 0::2], "growth": starts[:, 1::2]}
    new = run(models.NAMED.condition(y, TREND._asdict()), {}, paths).path
    assert_gaussian(np.stack([new["level"], new["growth"]], -1), law.mean, law.covariance)
    assert (np.abs(new["growth"] - paths["growth"]) > 1e-5).mean() > 0.9


def test_equal_numbers_of_particles_times_states_and_chains():
    target = models.INDEPENDENT.condition(models.CUBE_Y, models.CUBE._asdict())
    law = kalman_smoother(models.CUBE, models.CUBE_Y)

    def chain(key, path):
        state = pgjax.init(key, target, {}, num_particles=3, path=path)
        return pgjax.sweep(key, target, state).path

    starts = law.draw(3 * COUNT).reshape(COUNT, 3, 3, 3)
    keys = jax.random.split(jax.random.key(3), (COUNT, 3))
    paths = jax.jit(lambda rows: lax.map(lambda row: jax.vmap(chain)(*row), rows))((keys, starts))
    assert_gaussian(paths.reshape(-1, 9), law.mean, law.covariance)
    assert (np.abs(paths - starts) > 1e-5).mean() > 0.2


def with_update(key, target, state, method="backward"):
    return pgjax.sweep(key, target, state, update=models.draw_drift, method=method)


def filter_at_old_theta(key, target, state):
    update_key, path_key = jax.random.split(key)
    theta = models.draw_drift(update_key, {"step_sd": 0.8}, state.path, None)
    return pgjax.sweep(path_key, target, state)._replace(theta=theta)


def reference_rebuilt_from_noise(key, target, state):
    update_key, path_key = jax.random.split(key)
    theta = models.draw_drift(update_key, {"step_sd": 0.8}, state.path, None)
    shift = (theta["drift"] - state.theta["drift"]) * 2 * (1 - 0.5 ** jnp.arange(5))
    return pgjax.sweep(path_key, target, state._replace(theta=theta, path=state.path + shift))


def assert_joint_posterior(kernel, **options):
    law = models.drift_posterior()
    starts = law.draw(COUNT)
    target = models.DRIFT.condition(models.DRIFT_Y)
    states = run(target, {"drift": starts[:, 0]}, starts[:, 1:], kernel, **options)
    draws = np.column_stack([states.theta["drift"], states.path])
    assert_gaussian(draws, law.mean, law.covariance)
    assert abs(np.corrcoef(draws[:, 0], starts[:, 0])[0, 1]) < 0.2


def test_theta_and_path_have_the_joint_posterior():
    assert_joint_posterior(with_update)


@pytest.mark.parametrize("wrong", [filter_at_old_theta, reference_rebuilt_from_noise])
def test_a_wrong_order_of_updates_fails_the_comparison(wrong):
    with pytest.raises(Mismatch):
        assert_joint_posterior(wrong)


def test_sweeps_between_fresh_data_keep_the_prior():
    """Geweke's joint-distribution test, with `condition` called on traced data."""

    def kernel(key, _, state):
        data_key, sweep_key = jax.random.split(key)
        y = state.path + 1.5 * jax.random.normal(data_key, state.path.shape)
        return with_update(sweep_key, models.DRIFT.condition(y), state, "ancestor")

    prior = models.drift_posterior(np.full(5, NAN))
    starts = prior.draw(COUNT)
    target = models.DRIFT.condition(models.DRIFT_Y)
    states = run(target, {"drift": starts[:, 0]}, starts[:, 1:], kernel)
    draws = np.column_stack([states.theta["drift"], states.path])
    assert_gaussian(draws, prior.mean, prior.covariance)
    assert np.corrcoef(draws[:, 0], starts[:, 0])[0, 1] < 0.6
