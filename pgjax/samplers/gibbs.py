"""Draws of parameters from their conditionals given the path."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax.distributions.supports import hull
from pgjax.model.simulator import WEIGHT
from pgjax.model.target import ModelTarget
from pgjax.numerics.categorical import weights_from
from pgjax.numerics.logs import finite
from pgjax.numerics.noise import Source
from pgjax.samplers.protocol import Chain, Info, Sampler, Tuning
from pgjax.smc.feynman_kac import Theta, Update
from pgjax.smc.state import first_failure
from pgjax.trees import Tree

_WINDOW = 12


@dataclass(frozen=True)
class UserUpdate(Sampler):
    """`update(key, theta, path, y)` returns exact draws of some parameters given the rest."""

    update: Update

    def step(
        self, key: Array, target: ModelTarget, tuning: Tuning, chain: Chain
    ) -> tuple[Chain, Info]:
        theta = chain.theta | target.updated(key, self.update, *chain)
        failed_at = first_failure(target.at(theta).impossible(chain.path))
        return Chain(theta, chain.path), Info(failed_at=failed_at)

    def moves(self, target: ModelTarget) -> tuple[str, ...]:
        def run(target: ModelTarget, theta: Theta) -> Theta:
            return target.updated(jax.random.key(0), self.update, theta, target.blank_path())

        if target.layout.is_simulator and WEIGHT in target.layout.later.slots:
            raise ValueError(
                "A simulator that observes inside its step cannot follow an `update`. Remove that."
            )
        return tuple(jax.eval_shape(run, target, target.layout.blank_theta()))

    def describe(self, target: ModelTarget) -> dict[str, Any]:
        return {"words": "your update", "moves": "update"}


@dataclass(frozen=True)
class DiscreteGibbs(Sampler):
    """Each element in turn of the integer parameters in `names`; by default, of all."""

    names: tuple[str, ...] | None = None

    def step(
        self, key: Array, target: ModelTarget, tuning: Tuning, chain: Chain
    ) -> tuple[Chain, Info]:
        theta, path = chain
        for number, name in enumerate(self.moves(target)):
            theta = _redrawn(jax.random.fold_in(key, number), target, theta, path, name)
        return Chain(theta, path), Info()

    def moves(self, target: ModelTarget) -> tuple[str, ...]:
        known = tuple(name for name, p in target.layout.parameters.items() if p.discrete)
        for name in (names := known if self.names is None else self.names):
            if name not in known:
                raise ValueError(f"names has {name!r}, but the discrete parameters are {known}.")
            if target.layout.parameters[name].coupled:
                raise ValueError(
                    f"The elements of the discrete parameter {name!r} constrain one another, so "
                    "pgjax cannot move them one at a time. Draw it in `update`."
                )
            if target.layout.is_simulator:
                raise ValueError(
                    f"A simulator has no density to move the discrete parameter {name!r} with. "
                    "Fix its value, or draw it in `initial` and keep it in the state."
                )
        return names

    def describe(self, target: ModelTarget) -> dict[str, Any]:
        return {"words": "Gibbs draws of the integer parameters", "moves": "discrete"}


def _redrawn(key: Array, model: ModelTarget, theta: Theta, path: Tree, name: str) -> Theta:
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
