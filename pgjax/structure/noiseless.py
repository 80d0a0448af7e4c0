"""Gaussian transitions with no noise in some directions, such as a companion form's.

Such a draw has no density. Here only its noisy coordinates are drawn and the others are computed,
which leaves a model with a longer memory that every kernel can take.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers

from pgjax._xla.fingerprints import double_precision
from pgjax.distributions.coordinates import arbitrary
from pgjax.distributions.degenerate import Pattern, pattern_of
from pgjax.model.inspection import layout_of
from pgjax.model.program import Derived, Recursion, Step
from pgjax.model.target import ModelTarget, Phase, Row
from pgjax.trees import Tree

Patterns = tuple[tuple[str, Pattern], ...]  # by site


class HiddenNoise(ValueError):
    """32 bits take a covariance for singular that is not."""


def reducer(build: Callable[[], ModelTarget]) -> Callable[[ModelTarget], ModelTarget]:
    """Finds the noiseless coordinates of a model, to take them out of it in either precision."""
    found = _noiseless(build())
    if any(p.free != p.random for own in found for _, p in own):
        with double_precision():
            if _noiseless(build()) != found:
                raise HiddenNoise(
                    "A covariance of the state has noise that 32-bit floats round away. Call "
                    "jax.config.update('jax_enable_x64', True) first."
                )
    return partial(_reduced, *found) if any(found) else as_it_is


def _noiseless(model: ModelTarget) -> list[Patterns]:
    """At time 0, and later."""
    if not (model.layout.first.gaussian_vectors or model.layout.later.gaussian_vectors):
        return []
    return [
        tuple(
            (n, Pattern(*(tuple(f.tolist()) for f in p))) for n, p in own.items() if not all(p.free)
        )
        for own in jax.device_get(_patterns(model))
    ]


def as_it_is(target: ModelTarget) -> ModelTarget:
    return target


def _reduced(first: Patterns, later: Patterns, target: ModelTarget) -> ModelTarget:
    return replace(target, program=_Reduced(target.program, first, later))


@jax.jit
def _patterns(model: ModelTarget) -> tuple[dict[str, Pattern], dict[str, Pattern]]:
    """Over all times, at an arbitrary θ and state. Each step checks that they still hold."""

    steps = model.at({name: site.value for name, site in model.head(arbitrary)[0].latent.items()})

    def by_site(phase: Phase, counted: Array) -> dict[str, Pattern]:
        def at(row: Row) -> dict[str, Pattern]:
            sites = steps.visit(phase, steps.start, row, arbitrary).sites.latent
            return {name: pattern_of(sites[name].law) for name in phase.stage.gaussian_vectors}

        counted |= ~counted.any()
        return jax.tree.map(lambda f: (f & counted[:, None]).any(0), jax.vmap(at)(steps.rows))

    is_first = steps.rows.is_first
    if steps.first is steps.later:
        return {}, by_site(steps.later, jnp.ones_like(is_first))
    return by_site(steps.first, is_first), by_site(steps.later, ~is_first)


@dataclass(frozen=True)
class _Reduced(Derived):
    first: Patterns
    later: Patterns

    def __call__(self, data: Tree) -> Recursion:
        def marked(step: Step, patterns: Patterns) -> Any:
            return handlers.infer_config(
                step, lambda site: {"pattern": dict(patterns).get(site["name"])}
            )

        recursion = self.base(data)
        if recursion.proposal or recursion.first_proposal:
            raise ValueError(
                "A state with noiseless coordinates cannot take a proposal. Remove it."
            )
        first = recursion.first and marked(recursion.first, self.first)
        return recursion._replace(step=marked(recursion.step, self.later), first=first)

    def hides_point_masses(self, data: Tree) -> bool:
        return layout_of(self.base, data).markov or self.base.hides_point_masses(data)
