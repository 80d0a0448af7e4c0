"""Moves of θ with the path held fixed."""

import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax.laws.supports import hull
from pgjax.moves.hamiltonian import Metric, Trajectory, parameter_move
from pgjax.numerics.categorical import weights_from
from pgjax.numerics.noise import Source
from pgjax.numerics.trees import Tree
from pgjax.targets.charts import finite
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget

_WINDOW = 12


def continuous_move(
    key: Array, model: ModelTarget, theta: Theta, path: Tree, names: Collection[str], metric: Metric
) -> tuple[Theta, Trajectory]:
    """Hamiltonian Monte Carlo on the parameters in `names`."""
    return parameter_move(
        key, model, theta, names, lambda moved: model.log_terms(moved, path), metric
    )


def discrete_move(key: Array, model: ModelTarget, theta: Theta, path: Tree, name: str) -> Theta:
    """Gibbs draws of each element of an integer parameter in turn.

    A small support is enumerated. Otherwise the draw is among evenly spaced values around the
    current one, whose place in that window is uniform and whose spacing is independent of it.
    """
    shape, dtype, _, _, choices, _ = model.layout.parameters[name]
    size, enumerable = math.prod(shape), choices is not None and choices <= _WINDOW
    uniforms = Source(key).uniform((size, 3))

    def redraw(element: Array, value: Array) -> Array:
        place, spacing, pick = uniforms[element]
        here = (jnp.arange(size) == element).reshape(shape)
        current = jnp.where(here, value, 0).sum()
        if enumerable:
            law = model.head(lambda site, _: theta[site])[0].latent[name].law
            candidates = getattr(hull(law), "lower_bound", 0) + jnp.arange(choices)
        else:
            # Spacings of 1 half the time, and ever larger ones ever more rarely.
            stride = jnp.maximum(jnp.floor(jnp.minimum(0.25 * spacing**-3, 2.0**24)), 1)
            offsets = jnp.arange(_WINDOW) - jnp.floor(place * _WINDOW).astype(int)
            candidates = current + stride.astype(int) * offsets

        def log_terms(candidate: Array) -> Array:
            moved = theta | {name: jnp.where(here, candidate, value).astype(dtype)}
            return jnp.append(model.log_terms(moved, path), model.log_prior(moved))

        terms = jax.vmap(log_terms)(candidates)
        gains = (terms - terms[jnp.argmax(candidates == current)]).sum(-1)
        weights = weights_from(finite(gains, -jnp.inf))
        chosen = jnp.where(jnp.isfinite(weights.log_total), candidates[weights.draw(pick)], current)
        return jnp.where(here, chosen, value).astype(dtype)

    return theta | {name: lax.fori_loop(0, size, redraw, theta[name])}
