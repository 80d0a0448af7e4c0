import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer.util import compute_log_probs

from pgjax import trees
from pgjax.model.simulator import Running
from pgjax.model.sites import total_log_density
from pgjax.translation import centred
from pgjax.translation.target import numpyro_target
from tests.translation import forms
from tests.translation.forms import FORMS

Y = np.random.default_rng(1).normal(size=20)
each_form = pytest.mark.parametrize("model", FORMS, ids=lambda model: model.__name__)


def prior_draw(key, target):
    head = Running(key)
    head.run(target.program, target.data)
    theta = {name: site.value for name, site in head.latent.items()}
    steps = target.at(theta)

    def step(carry, now):
        def at(phase):
            return steps.pack(phase, steps.visit(phase, carry, now[0], Running(now[1]).draw).sites)

        draw = steps.either(now[0], at)
        return steps.advance(carry, now[0], draw), draw

    keys = jax.random.split(key, target.length)
    return theta, jax.lax.scan(step, steps.start, (steps.rows, keys))[1]


def compare_densities(model):
    """Ours is NumPyro's, but for the Jacobian and for idle draws before a shorter site begins."""
    target = numpyro_target(model, (Y,), {})
    layout, is_panel = target.layout, target.layout.is_panel

    def sites_of(theta, path):
        return functools.reduce(dict.__or__, target.outputs(theta, path))

    @jax.jit
    def at(key):
        theta, path = prior_draw(key, target)
        ours, sites = target.log_joint(theta, path), sites_of(theta, path)
        trace = handlers.trace(handlers.substitute(model, sites)).get_trace(Y)
        terms = compute_log_probs(model, (Y,), {}, sites)[0]
        latent = {n: s["value"] for n, s in trace.items() if s["type"] == "deterministic"}
        again = handlers.trace(
            handlers.substitute(model, {n: sites[n] for n in sites.keys() - latent.keys()})
        )
        shown = [(sites[n], s["value"]) for n, s in again.get_trace(Y).items() if n in latent]
        if is_panel:
            return ours, sum(terms.values()), shown
        steps, draws = target.at(theta), layout.draws_by_site(path)
        idle = {
            n: layout.length - layout.length * sites[n].size // a.size for n, a in draws.items()
        }
        carries = steps.history(path)
        for name in [name for name in idle if idle[name]]:
            visit = steps.replay(steps.later, *trees.take((carries, steps.rows, path), 0))
            assert idle[name] == 1
            ours -= total_log_density([visit.sites.latent[name]])
        real = [name for name, a in draws.items() if a.dtype.kind == "f"]

        def change(vector):
            cursor = trees.Cursor(vector)
            new = {n: draws[n].at[idle[n] :].set(cursor(draws[n][idle[n] :].shape)) for n in real}
            made = sites_of(theta, layout.path_from_sites(draws | new))
            return trees.join([made[name] for name in real])

        jacobian = jax.jacfwd(change)(trees.join([draws[n][idle[n] :] for n in real]))
        return ours, sum(terms.values()) + jnp.linalg.slogdet(jacobian)[1], shown

    for seed in range(5):
        ours, theirs, shown = at(jax.random.key(seed))
        assert np.isfinite(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-3)
        for pair in shown:
            np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4)


@each_form
def test_the_log_density_is_numpyros(model):
    compare_densities(model)


@pytest.mark.usefixtures("own_code")
def test_a_state_with_its_innovations_scale_has_another_density(monkeypatch):
    moved = centred._moved
    monkeypatch.setattr(centred, "_moved", lambda e, b, shift, slope: moved(e, b, shift, slope**0))
    with pytest.raises(AssertionError, match="Not equal"):
        compare_densities(functools.partial(forms.cumulative))


@each_form
def test_the_state_is_the_simplest(model):
    target = numpyro_target(model, (Y,), {})
    assert (type(target.program).__name__, target.memory, target.layout.markov) == FORMS[model]


@pytest.mark.parametrize(("model", "size"), [(forms.renewal, 1 + 3), (forms.regions, 2 * 6)])
def test_no_lag_is_carried_twice(model, size):
    carry = numpyro_target(model, (Y,), {}).layout.carry
    assert sum(leaf.size for leaf in jax.tree.leaves(carry)) == size
