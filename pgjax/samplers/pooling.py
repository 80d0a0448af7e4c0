"""Partly non-centred coordinates for parameters whose prior depends on other parameters.

Under a hierarchical prior, a unit's parameter narrows with the scale above it, into a funnel that
no one step size suits. With its own data taken for a normal likelihood, it can be standardised.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax._xla import jaxprs
from pgjax.model.parameters import Pooling, constrain, positions, prior_form
from pgjax.model.target import ModelTarget
from pgjax.samplers.window import Window
from pgjax.smc.feynman_kac import Theta
from pgjax.structure.linear import by_layout

_FEWEST_DRAWS, _DRAWS_USED = 100, 512


def first_pooling(target: ModelTarget, names: Collection[str]) -> dict[str, Pooling]:
    """With data so sharp that the coordinates are the usual ones."""
    ones = {n: np.ones(target.layout.parameters[n].shape) for n in _pooled(target) if n in names}
    return {name: Pooling(1e8 * own, 0 * own, 1e-4 * own) for name, own in ones.items()}


def fit_pooling(names: Collection[str], window: Window) -> dict[str, Pooling] | None:
    """What the posterior knows of each parameter beyond its prior; None from too few draws."""
    if not names or len(window.draws) < _FEWEST_DRAWS:
        return None
    target, theta = window.target, jax.tree.map(lambda a: a[0], window.chains.theta)
    z = window.draws[np.linspace(0, len(window.draws) - 1, _DRAWS_USED).astype(int)]
    forms, fitted = jax.device_get(_forms_at(target, theta, z.astype(jnp.result_type(float)))), {}
    for name in names:
        centre, scale = (a.astype(float) for a in forms[name])
        own = z[:, positions(target, [name])].reshape(centre.shape)
        prior, variance = np.mean(scale**2, 0) + centre.var(0), own.var(0) + 1e-12
        information = np.maximum(1 / variance - 1 / prior, 0)
        pull = information * own.mean(0) + (own - centre).mean(0) / prior
        fitted[name] = Pooling(information, pull, (information + 1 / prior) ** -0.5)
    return fitted


def _forms(theta: Theta, target: ModelTarget) -> dict[str, tuple[Array, Array]]:
    sites = target.head(lambda name, _: theta[name])[0].latent
    forms = {name: prior_form(sites[name].law) for name in target.layout.continuous}
    return {name: form for name, form in forms.items() if form}


@jax.jit
def _forms_at(target: ModelTarget, theta: Theta, z: Array) -> dict[str, tuple[Array, Array]]:
    names = target.layout.continuous
    return jax.vmap(lambda z: _forms(constrain(target, theta, names, z)[0], target))(z)


@by_layout
def _pooled(target: ModelTarget) -> list[str]:
    graph = jaxprs.flat_trace(_forms, target.layout.blank_theta(), target)
    reached = jaxprs.downstream(graph.inputs[0], graph.equations)
    atoms = jax.tree.unflatten(jax.tree.structure(graph.shapes), graph.outputs)
    return [name for name, own in atoms.items() if reached.intersection(jaxprs.variables(own))]
