import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.infer.util import log_density

import pgjax
from pgjax.model.target import ModelTarget
from pgjax.translation.target import numpyro_target
from tests import models
from tests.exact import Mismatch, assert_gaussian, kalman_smoother
from tests.translation.scan_models import ACCEPTED, LAGS, REFUSED, afterwards, rolled

Y = np.array([0.3, 1.4, 0.2, 2.1, 1.6, -0.5])


@functools.cache
def both_densities(model):
    target = numpyro_target(model, (Y,), {}, as_written=True)
    layout = target.layout

    @jax.jit
    def at_a_prior_draw(key):
        sites = handlers.trace(handlers.seed(model, key)).get_trace(Y)
        values = {name: sites[name]["value"] for name in (*layout.parameters, *layout.later.slots)}
        theta = {name: values[name] for name in layout.parameters}
        ours = target.log_density(theta, layout.path_from_sites(values))
        return ours, log_density(model, (Y,), {}, values)[0]

    return at_a_prior_draw


@pytest.mark.parametrize("model", ACCEPTED, ids=lambda model: model.__name__)
@settings(max_examples=15)
@given(seed=st.integers(0, 2**31 - 1))
def test_the_log_density_is_numpyros(model, seed):
    ours, theirs = both_densities(model)(jax.random.key(seed))
    assert np.isfinite(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-4)


@pytest.mark.parametrize("model", ACCEPTED, ids=lambda model: model.__name__)
def test_the_memory_is_found(model):
    assert numpyro_target(model, (Y,), {}).memory == ACCEPTED[model]


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_exact_is_refused_by_name(case):
    model, message = REFUSED[case]
    with pytest.raises(ValueError, match=message):
        pgjax.sample(jax.random.key(0), model, Y, progress=False)


def rolled_posterior(y):
    companion = np.vstack([LAGS, np.eye(3)[:2]])
    system = models.linear(len(y), 0.0, companion, np.diag([0.25, 0, 0]), [[1, 0, 0]], 1.0)
    whole = kalman_smoother(system, y)
    return whole._replace(mean=whole.mean[::3], covariance=whole.covariance[::3, ::3])


def check_sweeps_keep_the_posterior(model):
    target, exact = numpyro_target(model, (Y,), {}), rolled_posterior(Y)

    def two_sweeps(pair):
        state = pgjax.init(pair[0], target, {}, num_particles=4, path={"x": pair[1]})
        keys = jax.random.split(pair[0])
        return jax.lax.scan(lambda s, k: (pgjax.sweep(k, target, s), None), state, keys)[0].path[
            "x"
        ]

    before = exact.draw(20_000)
    after = jax.lax.map(two_sweeps, (jax.random.split(jax.random.key(0), len(before)), before))
    assert (np.abs(after - before) > 1e-4).mean() > 0.5
    assert_gaussian(after, exact.mean, exact.covariance)


@pytest.mark.usefixtures("own_code")
def test_backward_weights_look_over_the_whole_memory(monkeypatch):
    check_sweeps_keep_the_posterior(rolled)
    monkeypatch.setattr(ModelTarget, "memory", 1)
    with pytest.raises(Mismatch):
        check_sweeps_keep_the_posterior(functools.partial(rolled))


def test_observations_after_the_scan_cost_a_constant_per_step():
    def operations(length):
        target = numpyro_target(afterwards, (np.zeros(length),), {})
        terms = jax.jit(target.log_terms).lower(target.layout.blank_theta(), target.blank_path())
        return terms.compile().cost_analysis()["flops"]

    assert operations(20_000) < 11 * operations(2000)
