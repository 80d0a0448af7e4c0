"""A guide that treats each coordinate alone, and so costs no more than their number.

It is for the coordinates that a Kalman filter leaves, or for all of them if there is no filter.
Each follows its own transition, linearised at an anchor, and a quadratic stands for all else that
depends on it. That maps noise one-to-one onto paths, and any such map is exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax import trees
from pgjax._xla.loops import scan
from pgjax.distributions.coordinates import gaussian_form
from pgjax.distributions.degenerate import as_given
from pgjax.model.target import ModelSteps, Phase, Row
from pgjax.numerics.logs import finite
from pgjax.structure.linear import Flags, LinearPart, flagged
from pgjax.structure.linear_system import picked, placed
from pgjax.trees import AnyArray, Tree
from pgjax.twisting.bijectors import resolved


class Quadratics(NamedTuple):
    """Each field has axes (T, coordinate). The slope and curvature are means over the spread."""

    anchor: AnyArray
    spread: AnyArray
    slope: AnyArray
    curvature: AnyArray


def expanded(log_density: Callable[[Array], Array], anchor: Array, spread: Array) -> Quadratics:
    above, below = jax.vmap(jax.grad(log_density))(jnp.stack([anchor + spread, anchor - spread]))
    curvature = jnp.maximum(finite((below - above) / (2 * spread)), 0)
    return Quadratics(anchor, spread, finite((above + below) / 2), curvature)


class Coordinates:
    """Those of a path that are not in the linear `part`, as an array with axes (T, coordinate)."""

    def __init__(self, steps: ModelSteps, part: LinearPart | None) -> None:
        self.steps, layout = steps, steps.layout
        blank = [np.zeros(leaf.shape, bool) for leaf in jax.tree.leaves(layout.draw)]
        self._first, self._later = (
            [~own & (slot in stage.slots.values()) for slot, own in enumerate(flags)]
            for stage, flags in zip(
                (layout.first, layout.later),
                (part.first, part.later) if part else (blank, blank),
                strict=True,
            )
        )
        self.size = flagged(self._later) if flagged(self._first) == flagged(self._later) else 0

    def of(self, path: Tree) -> Array:
        def one(row: Row, draw: Tree) -> Array:
            return self._either(row, lambda flags: picked(draw, flags))

        return jax.vmap(one)(self.steps.rows, path)

    def path(self, coordinates: Array) -> Tree:
        """With zeros for the linear part."""

        def one(row: Row, own: Array) -> Tree:
            return self._either(row, lambda f: placed(trees.zeros(self.steps.layout.draw), f, own))

        return jax.vmap(one)(self.steps.rows, coordinates)

    def transitions(self, anchor: Array) -> tuple[Array, Array, Array]:
        """Their centres and scales along the anchor, and each centre's slope in its own past."""
        steps, path = self.steps, self.path(anchor)

        def one(parent: Tree, row: Row, draw: Tree) -> tuple[Array, Array]:
            def compute(phase: Phase) -> tuple[Array, Array]:
                sites = steps.replay(phase, parent, row, draw).sites.latent
                flags = self._later if phase is steps.later else self._first
                centres, scales = jax.tree.leaves(draw), jax.tree.leaves(draw)
                for name, slot in phase.stage.slots.items():
                    if flags[slot].any() and (form := gaussian_form(as_given(sites[name].law))):
                        zeros = jnp.zeros(flags[slot].shape)
                        centres[slot], scales[slot] = zeros + form.centre, zeros + form.spread()
                return picked(centres, flags), picked(scales, flags)

            return steps.either(row, compute)

        def given(past: Array) -> tuple[Array, Array]:
            return jax.vmap(one)(steps.history(self.path(past)), steps.rows, path)

        centres, slopes, scales = jax.jvp(given, (anchor,), (jnp.ones_like(anchor),), has_aux=True)
        return centres, scales, jnp.where(steps.rows.is_first[:, None], 0.0, slopes)

    def _either(self, row: Row, compute: Callable[[Flags], Tree]) -> Tree:
        if all(map(np.array_equal, self._first, self._later)):
            return compute(self._later)
        return trees.select(row.is_first, compute(self._first), compute(self._later))


class ElementwiseGuide:
    """With δ the coordinates less the anchor, δ[t] = offset + gain·δ[t - 1] + factor·ε[t]."""

    def __init__(self, coordinates: Coordinates, quadratics: Quadratics) -> None:
        self._anchor = anchor = quadratics.anchor
        centres, scales, slopes = coordinates.transitions(anchor)

        def absorb(future: tuple[Array, Array], now: Tree) -> tuple[Tree, Tree]:
            gap, variance, slope = now[2:]
            pull, precision = now[0] + future[0], now[1] + future[1]
            free = 1 / (1 + variance * precision)
            future = slope * free * (pull - precision * gap), slope**2 * free * precision
            return future, (pull, free)

        gaps, nothing = centres - anchor, jnp.zeros(anchor.shape[1])
        rows = *quadratics[2:], gaps, scales**2, slopes
        pulls, free = scan(absorb, (nothing, nothing), rows, reverse=True, mode="differentiable")[1]
        self._offsets, self._gains = free * (gaps + scales**2 * pulls), free * slopes
        self._factors = scales * jnp.sqrt(free)

    def colour(self, noise: Array) -> tuple[Array, Array]:
        """The coordinates, and each time's log Jacobian."""
        values = self._anchor + _recursion(self._gains, self._offsets + self._factors * noise)
        fits = jax.vmap(resolved)(self._factors, values, jnp.zeros(len(values)))
        return values, jnp.where(fits, _log_determinants(self._factors), -jnp.inf)

    def whiten(self, coordinates: Array) -> Array:
        gaps = coordinates - self._anchor
        return (gaps - self._offsets - self._gains * trees.delay(0 * gaps[0], gaps)) / self._factors

    def mean(self) -> Array:
        return self._anchor + _recursion(self._gains, self._offsets)

    def spread(self) -> Array:
        return lax.sqrt(_recursion(self._gains**2, self._factors**2))


def _log_determinants(factors: Array) -> Array:
    return jnp.log(factors).sum(1)


def _recursion(gains: Array, shocks: Array) -> Array:
    def step(value: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return (value := now[0] * value + now[1]), value

    return scan(step, jnp.zeros(shocks.shape[1]), (gains, shocks), mode="differentiable")[1]
