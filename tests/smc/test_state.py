"""What the kernels put in a `PGState`, when they succeed and when they cannot."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import pgjax
from pgjax import Status
from tests import models

KEY = jax.random.key(4)
LINEAGE = np.array([2, 0, 3, 3, 1])
TIMES = np.arange(5)
PATH = np.array([0.5, 1.0, -0.25, 2.0, 1.5], np.float32)
HERD_PATH = np.array([9, 8, 8, 6, 5])

GUIDED_DRIFT = dataclasses.replace(
    models.DRIFT,
    proposal=lambda p, x, y, u: dist.Normal(0.3 * x + 0.5 * y, 1.1),
    initial_proposal=lambda p, y, u: dist.Normal(y, 2.0),
)


def start(target, theta, path):
    return pgjax.init(KEY, target, theta, num_particles=4, path=path, lineage=LINEAGE)


def retained(state):
    return state.theta, state.path, state.lineage


@pytest.fixture(scope="module")
def target():
    return GUIDED_DRIFT.condition(models.DRIFT_Y)


@pytest.fixture(scope="module")
def state(target):
    return start(target, {"drift": 0.4}, PATH)


@pytest.fixture(scope="module", params=[False, True], ids=["pinned", "ancestor sampling"])
def system(request, target, state):
    return pgjax.cpf_step(KEY, target, state, ancestor_sampling=request.param)


def test_init_keeps_a_given_path_and_lineage(state):
    np.testing.assert_array_equal(state.path, PATH)
    np.testing.assert_array_equal(state.lineage, LINEAGE)
    assert list(state.theta) == ["drift"]


def test_shapes(state, system):
    chex.assert_trees_all_equal_shapes_and_dtypes(state, system)
    chex.assert_shape([system.path, system.lineage], (5,))
    chex.assert_shape([system.particles, system.ancestors, system.log_weights], (5, 4))
    chex.assert_shape([system.log_normalizer, system.status, system.failed_at], ())
    assert (system.status, system.failed_at) == (Status.OK, -1)
    np.testing.assert_array_equal(system.ancestors[0], np.arange(4))


def test_filter_holds_the_reference_in_its_slots(state, system):
    chex.assert_trees_all_equal(retained(system), retained(state))
    np.testing.assert_array_equal(system.particles[TIMES, LINEAGE], PATH)
    assert len(np.unique(system.particles)) == 20


def test_pinned_reference_descends_from_itself(target, state):
    system = pgjax.cpf_step(KEY, target, state, ancestor_sampling=False)
    np.testing.assert_array_equal(system.ancestors[TIMES[1:], LINEAGE[1:]], LINEAGE[:-1])


def log_increments(system, drift):
    x, y = np.asarray(system.particles, float), models.DRIFT_Y[:, None]
    parents = np.take_along_axis(x[:-1], np.asarray(system.ancestors[1:]), axis=1)
    density = stats.norm.logpdf
    first = density(x[0]) - density(x[0], y[0], 2.0)
    later = density(x[1:], drift + 0.5 * parents, 0.8)
    later -= density(x[1:], 0.3 * parents + 0.5 * y[1:], 1.1)
    return np.vstack([first, later]) + density(y, x, 1.5)


def test_weights_and_normalizer_use_each_actual_parent(system):
    increments = log_increments(system, 0.4)
    np.testing.assert_allclose(system.log_weights, special.log_softmax(increments, 1), atol=1e-4)
    expected = special.logsumexp(increments, axis=1, b=1 / 4).sum()
    assert float(system.log_normalizer) == pytest.approx(expected, abs=1e-4)


def test_log_density_is_the_joint_density_without_the_proposal(target):
    density = stats.norm.logpdf
    expected = density(0.4) + density(PATH[0]) + density(PATH[1:], 0.4 + 0.5 * PATH[:-1], 0.8).sum()
    expected += density(models.DRIFT_Y, PATH, 1.5).sum()
    assert float(target.log_density({"drift": 0.4}, PATH)) == pytest.approx(expected, abs=1e-4)


def test_path_steps_select_from_the_system_and_leave_it_alone(target, system):
    traced = pgjax.trace_step(KEY, system)
    np.testing.assert_array_equal(
        system.ancestors[TIMES[1:], traced.lineage[1:]], traced.lineage[:-1]
    )
    for new in (traced, pgjax.backward_step(KEY, target, system)):
        np.testing.assert_array_equal(new.path, system.particles[TIMES, new.lineage])
        chex.assert_trees_all_equal(new._replace(path=system.path, lineage=system.lineage), system)


def add_one(key, theta, path, y):
    return {"drift": theta["drift"] + 1}


def test_filter_runs_at_the_new_theta_around_the_same_reference(target, state):
    new = pgjax.sweep(KEY, target, state, update=add_one)
    assert float(new.theta["drift"]) == pytest.approx(1.4)
    np.testing.assert_array_equal(new.particles[TIMES, LINEAGE], PATH)
    expected = special.log_softmax(log_increments(new, 1.4), 1)
    np.testing.assert_allclose(new.log_weights, expected, atol=1e-4)


def test_sweep_depends_only_on_key_theta_path_and_lineage(target, state):
    spoiled = state._replace(
        particles=state.particles * jnp.nan,
        ancestors=state.ancestors * 0,
        log_weights=state.log_weights * jnp.nan,
        log_normalizer=state.log_normalizer * jnp.nan,
        status=jnp.int32(Status.UNAVAILABLE),
        failed_at=jnp.int32(2),
    )
    new = pgjax.sweep(KEY, target, state, update=add_one)
    chex.assert_trees_all_equal(new, pgjax.sweep(KEY, target, spoiled, update=add_one))
    other = pgjax.sweep(jax.random.key(5), target, state, update=add_one)
    assert len(np.intersect1d(new.particles, other.particles)) == len(PATH)


def halve(key, theta, path, y):
    return {"survival": theta["survival"] / 2}


def herd(y=models.HERD_Y, path=HERD_PATH):
    target = models.HERD.condition(y)
    return target, start(target, {"survival": 0.8}, path)


ABOVE_THE_HERD = np.array([6, 5, 4, 11, 2])


@pytest.mark.parametrize("method", ["trace", "backward"])
@pytest.mark.parametrize(
    ("changes", "time"),
    [({"y": ABOVE_THE_HERD}, 3), ({"path": np.array([9, 7, 8, 6, 5])}, 2)],
    ids=["impossible observation", "impossible reference"],
)
def test_unavailable_sweep_keeps_the_old_state(method, changes, time):
    target, state = herd(**changes)
    new = pgjax.sweep(KEY, target, state, update=halve, method=method)
    assert (new.status, new.failed_at) == (Status.UNAVAILABLE, time)
    chex.assert_trees_all_equal(retained(new), retained(state))


def test_failed_filter_has_even_weights_and_passes_through_the_path_steps():
    target, state = herd(ABOVE_THE_HERD)
    failed = pgjax.cpf_step(KEY, target, state)
    assert (failed.status, failed.failed_at) == (Status.UNAVAILABLE, 3)
    np.testing.assert_allclose(np.exp(failed.log_weights[3]), 1 / 4, rtol=1e-6)
    chex.assert_trees_all_equal(pgjax.trace_step(KEY, failed), failed)
    chex.assert_trees_all_equal(pgjax.backward_step(KEY, target, failed), failed)
    recovered = pgjax.cpf_step(KEY, herd()[0], failed)
    assert (recovered.status, recovered.failed_at) == (Status.OK, -1)


def test_a_nan_parameter_is_unavailable(target):
    new = pgjax.sweep(KEY, target, start(target, {"drift": np.nan}, PATH), update=add_one)
    assert new.status == Status.UNAVAILABLE
    np.testing.assert_array_equal(new.path, PATH)


def test_init_finds_a_possible_path_or_names_the_time():
    theta, target = {"survival": 0.8}, herd()[0]
    found = pgjax.init(KEY, target, theta, num_particles=2)
    assert found.status == Status.OK
    assert (np.diff(found.path) <= 0).all()
    assert (found.path >= models.HERD_Y).all()
    lost = pgjax.init(KEY, herd(ABOVE_THE_HERD)[0], theta, num_particles=2)
    assert (lost.status, lost.failed_at) == (Status.UNAVAILABLE, 3)


@pytest.mark.parametrize(
    ("observation", "y"),
    [
        (lambda p, x, u: dist.Poisson(x), 0),
        (lambda p, x, u: dist.Bernoulli(0.7 * (x > 0)), 1),
    ],
    ids=["negative rate", "seen while dead"],
)
def test_impossible_particles_get_exactly_zero_weight(observation, y):
    model = dataclasses.replace(models.DRIFT, observation=observation)
    target = model.condition(np.full(5, y))
    state = pgjax.init(KEY, target, {"drift": -0.5}, num_particles=64, path=np.ones(5))
    new = pgjax.sweep(KEY, target, state)
    assert new.status == Status.OK
    assert (new.particles < 0).any(1).all()
    np.testing.assert_array_equal(new.log_weights == -np.inf, new.particles < 0)
    assert (new.path > 0).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_particles": 1}, "num_particles"),
        ({"num_particles": 2.5}, "num_particles"),
        ({"path": PATH[:4]}, "path"),
        ({"path": PATH[:, None]}, "path"),
        ({"lineage": LINEAGE[:4]}, "lineage"),
        ({"lineage": LINEAGE + 1}, "lineage"),
        ({"theta": {}}, "drift"),
        ({"theta": {"drift": np.zeros(2)}}, "drift"),
        ({"theta": {"drift": 0.0, "drfit": 0.0}}, "drfit"),
    ],
)
def test_init_names_a_wrong_argument(target, changes, message):
    arguments = {"theta": {"drift": 0.0}, "num_particles": 4, "path": PATH} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        pgjax.init(KEY, target, **arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "forward"}, "forward.*backward"),
        ({"resampling": "residual"}, "residual.*multinomial"),
        ({"update": lambda key, theta, path, y: {"slope": 0.0}}, "slope"),
        ({"update": lambda key, theta, path, y: {"drift": path}}, "drift"),
        ({"update": lambda key, theta, path, y: path[0]}, "update"),
    ],
)
def test_sweep_names_a_wrong_option(target, state, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pgjax.sweep(KEY, target, state, **options)


def test_a_nan_in_the_backward_law_alone_makes_ancestor_sampling_unavailable():
    class Spoiled(dist.Normal):
        def log_prob(self, value):
            return jnp.where(self.loc > 0, jnp.nan, super().log_prob(value))

    model = pgjax.StateSpaceModel(
        {}, lambda p, u: dist.Normal(), lambda p, x, u: Spoiled(x), lambda p, x, u: dist.Normal(x)
    )
    key, target = jax.random.key(0), model.condition(np.zeros(3))
    state = pgjax.init(key, target, {}, num_particles=32, path=-np.ones(3))
    assert pgjax.cpf_step(key, target, state).status == pgjax.Status.OK
    failed = pgjax.cpf_step(key, target, state, ancestor_sampling=True)
    assert (failed.status, failed.failed_at) == (pgjax.Status.UNAVAILABLE, 1)
