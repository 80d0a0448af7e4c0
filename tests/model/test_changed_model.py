"""Every call uses what the model reads at that call."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC
from scipy import stats

import pgjax
from pgjax.run.problem import pose

KEY, Y = jax.random.key(0), np.zeros(3)
QUICK = {"num_warmup": 0, "num_samples": 500, "num_particles": 16, "progress": False}
SHIFT = 0.0


class Shifted(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value - SHIFT)


def independent(mean, prior=None):
    """Given y = 0, each state is normal with mean `mean(p) / 2` and variance 1/2."""
    return pgjax.StateSpaceModel(
        prior or {},
        lambda p, u: dist.Normal(mean(p)),
        lambda p, x, u: dist.Normal(mean(p)),
        lambda p, x, u: dist.Normal(x),
    )


def by_global(monkeypatch):
    return independent(lambda p: SHIFT), lambda: monkeypatch.setitem(globals(), "SHIFT", 2.0)


def by_array(dtype, shape=(300,)):
    def make(monkeypatch):
        array = np.zeros(shape, dtype)
        return independent(lambda p: jnp.mean(array)), lambda: array.fill(2)

    return make


def by_prior(monkeypatch):
    model = independent(lambda p: p["q"], {"q": 0.0})
    return model, lambda: model.prior.update(q=2.0)


def by_branch(monkeypatch):
    flags = []
    return independent(lambda p: (jnp.add if flags else jnp.subtract)(1, 1)), lambda: flags.append(
        1
    )


CHANGES = {
    "global": by_global,
    "float64": by_array(np.float64),
    "float32": by_array(np.float32),
    "integers": by_array(np.int64),
    "scalar array": by_array(np.float64, ()),
    "prior": by_prior,
    "branch": by_branch,
}


@pytest.mark.parametrize("kind", CHANGES)
def test_the_log_density_follows_a_change(kind, monkeypatch):
    model, change = CHANGES[kind](monkeypatch)
    for mean in 0, 2:
        expected = 3 * (stats.norm.logpdf(1, mean) + stats.norm.logpdf(0, 1))
        found = model.condition(Y).log_density({}, np.ones(3))
        np.testing.assert_allclose(found, expected, rtol=1e-5)
        assert model.condition(Y).program == model.condition(Y + 1).program
        change()


def test_a_distribution_of_ones_own_is_read_too(monkeypatch):
    model = dataclasses.replace(independent(lambda p: 0), observation=lambda p, x, u: Shifted(x))
    before = model.condition(Y).log_density({}, Y)
    monkeypatch.setitem(globals(), "SHIFT", 2.0)
    np.testing.assert_allclose(model.condition(Y).log_density({}, Y), before - 6, rtol=1e-5)


def test_a_change_of_parameter_or_of_family_is_seen():
    chosen = {"name": "a", "family": dist.Normal}
    model = independent(lambda p: p[chosen["name"]], {"a": dist.Normal(), "b": dist.Normal()})
    model = dataclasses.replace(model, observation=lambda p, x, u: chosen["family"](x, 1.0))
    programs = {model.condition(Y).program}
    for change in {"name": "b"}, {"family": dist.LogNormal}, {"family": dist.Laplace}:
        chosen.update(change)
        programs.add(model.condition(Y).program)
    assert len(programs) == 4


def test_every_answer_follows_a_changed_array(monkeypatch):
    """Each mean has a standard error under 0.02."""
    model, change = by_array(np.float64)(monkeypatch)
    for mean in 0, 2:
        fit = pgjax.sample(KEY, model, Y, **QUICK)
        found = [
            2 * fit.states["x"].mean(),
            2 * pgjax.particle_filter(KEY, model, Y, {}).states["x"].mean(),
            pgjax.simulate(KEY, model, 3).states["x"].mean(),
            pgjax.forecast(KEY, model, fit, 3).states["x"].mean(),
        ]
        np.testing.assert_allclose(found, mean, atol=0.1)
        change()


def test_one_mcmc_object_follows_a_changed_numpyro_model_and_update(monkeypatch):
    level = [0.0]

    def model(y):
        numpyro.sample("level", dist.Normal())

        def step(_, y):
            numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal(SHIFT))), obs=y)
            return None, None

        scan(step, None, y)

    kernel = pgjax.ParticleGibbs(model, num_particles=16, update=lambda *_: {"level": level[0]})
    mcmc = MCMC(kernel, num_warmup=0, num_samples=2000)
    for shift, level[0] in (0.0, 0.0), (2.0, 0.0), (2.0, 1.0):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        mcmc.run(KEY, Y)
        np.testing.assert_allclose(mcmc.get_samples()["x"].mean(), shift / 2, atol=0.05)
        assert (mcmc.get_samples()["level"] == level[0]).all()


def test_an_old_target_never_compiles_the_new_model(monkeypatch):
    model, change = by_global(monkeypatch)
    target = model.condition(Y)
    state = pgjax.init(KEY, target, {}, num_particles=4, path=Y)
    change()
    with pytest.raises(ValueError, match=r"has changed.*Make the target again"):
        pgjax.sweep(KEY, target, state)


def test_64_bits_leave_a_closed_over_array_usable_in_32():
    array = np.arange(4.0)
    model = independent(lambda p: jnp.mean(array))
    before = jax.jit(lambda x: x * array)
    before(1.0)
    pgjax.simulate(KEY, model, 3)
    assert jax.jit(lambda x: x + array)(1.0).dtype == np.float32


@pytest.mark.parametrize("people", [8_000_000_000, np.int64(2**32 + 1000), np.array([2**33])])
def test_whole_numbers_past_32_bits_are_found(people):
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Binomial(jnp.sum(people), 1e-9),
        lambda p, x, u: dist.Binomial(jnp.sum(people) - x, 1e-9),
        lambda p, x, u: dist.Poisson(x + 1),
    )
    assert pose(model, [3, 4]).needs_double
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        model.condition([3, 4])
