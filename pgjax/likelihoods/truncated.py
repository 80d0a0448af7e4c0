"""The forward algorithm for a count that is cut off, with all units of a panel side by side.

It gives p(y, and no count or draw reaches the size | θ), and paths from that part of the posterior.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax import trees
from pgjax._xla.fusion import computed_once, stored
from pgjax.likelihoods.protocol import Likelihood, Weighed, lanes_of
from pgjax.model.target import ModelSteps, ModelTarget, Phase
from pgjax.numerics.logs import finite
from pgjax.numerics.noise import Source
from pgjax.smc.feynman_kac import Theta
from pgjax.structure.counted import (
    Counted,
    Grid,
    Moves,
    Rows,
    counted,
    draw_of,
    log_factors,
    with_count,
)
from pgjax.trees import Tree

_AT_ONCE = 1 << 20  # numbers in an array, which the cache then holds


class _Tables(NamedTuple):
    """Of one phase. Each field has a first axis of distinct rows."""

    factors: list[Array]  # (old count, new count, link), with axes of length 1 as in `Factor`
    matrix: Array  # (old count, new count)
    log_scale: Array


@dataclass(frozen=True, eq=False)
class Truncated(Likelihood):
    target: ModelTarget
    grid: Grid
    size: int
    static = ("size",)
    is_exact = True

    @property
    def _counted(self) -> Counted:
        found: Any = counted(self.target, self.size)
        return found

    def weigh(self, key: Array, thetas: Theta, reference: Tree = None) -> Weighed:
        terms = self._by_lane(
            lambda theta, _: self._filtered(self.target.at(theta))[0], key, thetas
        )
        return Weighed(finite(terms, -jnp.inf), jnp.full(len(terms), -1), None)

    def paths(self, key: Array, thetas: Theta, found: None) -> tuple[Tree, Array, Array]:
        return (
            self._by_lane(self._path, key, thetas),
            jnp.ones(self.target.length, bool),
            jnp.int32(-1),
        )

    def largest(self, theta: Theta, path: Tree) -> Array:
        """Of the counts and draws along `path`. A negative one is beyond any size."""
        steps = self.target.at(theta)
        carries = jax.vmap(steps.advance)(steps.history(path), steps.rows, path)
        values = jnp.stack([jax.tree.leaves(carries)[self._counted.leaf], *jax.tree.leaves(path)])
        return jnp.where(values < 0, self.size, values).max()

    def _by_lane(self, function: Any, key: Array, thetas: Theta) -> Tree:
        count, size = lanes_of(thetas), self.size
        links = max(size**2, *(factor.points.size for factor in self._counted.later.factors))
        numbers = max(len(self.grid.later.distinct) * links, self.grid.present.shape[1] * size * 4)
        width = math.gcd(count, 2 ** int(np.log2(max(_AT_ONCE // numbers, 1))))
        given = thetas, jax.random.split(key, count)
        return lax.map(lambda both: function(*both), given, batch_size=width)

    def _tables(self, steps: ModelSteps, phase: Phase, moves: Moves, rows: Rows) -> _Tables:
        def one(row: Tree) -> _Tables:
            each, factors, log_scale = (
                functools.partial(log_factors, steps, phase, self._counted.leaf, row),
                [],
                0,
            )
            for number, (grid, points) in enumerate(moves.factors):
                table, top = _scaled(jax.vmap(lambda *point, k=number: each(*point)[k])(*grid))
                factors.append(stored(trees.take(stored(jnp.append(table, 0.0)), points)))
                log_scale += top
            names = [
                "".join(a for a, n in zip("xnk", f.shape, strict=True) if n > 1) for f in factors
            ]
            kept = "".join(a for a in "xn" if a in "".join(names))
            matrix = jnp.einsum(
                f"{','.join(names)}->{kept}", *map(jnp.squeeze, factors), precision="highest"
            )
            matrix = matrix.reshape(np.broadcast_shapes(*(f.shape[:2] for f in factors)))
            return _Tables(
                factors, jnp.broadcast_to(matrix, moves.last.shape[:2]), jnp.asarray(log_scale)
            )

        return jax.vmap(one)(trees.take(steps.rows, rows.distinct))

    def _filtered(self, steps: ModelSteps) -> tuple[Array, Array, _Tables, _Tables]:
        """The terms of the log likelihood by time, and the filter with axes (time, unit, count)."""
        grid, (leaf, *moves) = self.grid, self._counted
        first = self._tables(steps, steps.first, moves[0], grid.first)
        later = self._tables(steps, steps.later, moves[1], grid.later)

        def scores(row: Tree) -> tuple[Array, Array]:
            each = jax.vmap(lambda count: steps.log_seen(with_count(steps, leaf, count), row))
            return _scaled(each(jnp.arange(self.size)))

        seen = stored(jax.vmap(scores)(trees.take(steps.rows, grid.seen.distinct)))

        def updated(
            ahead: Array, log_scale: Array, which: Array, present: Array
        ) -> tuple[Array, Array]:
            likelihood, top = trees.take(seen, jnp.broadcast_to(which, present.shape))
            total = stored((joint := stored(ahead * likelihood)).sum(1))
            term = jnp.where(present, stored(jnp.log(total) + top + log_scale), 0).sum()
            return joint * stored(1 / total)[:, None], term

        def step(old: Array, now: Tree) -> tuple[Array, Tree]:
            matrix, log_scale = trees.take(later[1:], now[0])
            if len(matrix) == 1:
                ahead = jnp.matmul(old, matrix[0], precision="highest")
            else:
                ahead = (old[..., None] * matrix).sum(1)
            new, term = updated(ahead, log_scale, *now[1:])
            return new, (term, new)

        matrix, log_scale = trees.take(first[1:], grid.first.which[0])
        start, term = updated(matrix[:, 0], log_scale, grid.seen.which[0], grid.present[0])
        rows = grid.later.which[: len(grid.present) - 1], grid.seen.which[1:], grid.present[1:]
        terms, filtered = lax.scan(step, start, rows)[1]
        return jnp.append(term, terms), jnp.concatenate([start[None], filtered]), first, later

    def _path(self, theta: Theta, key: Array) -> Tree:
        steps, grid, (_, *moves) = self.target.at(theta), self.grid, self._counted
        _, filtered, first, later = self._filtered(steps)
        uniforms, units = Source(key).uniform((2, *grid.present.shape)), grid.present.shape[1]
        into = stored(later.matrix.swapaxes(1, 2))

        def step(following: Array, now: Tree) -> tuple[Array, Array]:
            filtered, which, goes_on, uniform = now
            links = into.at[which, following].get(mode="promise_in_bounds")
            count = _drawn(filtered * jnp.where(goes_on[:, None], links, 1), uniform)
            return count, count

        def values(tables: _Tables, moves: Moves, which: Array, *given: Array) -> list[Array]:
            old, new, uniform = given
            weights = jnp.ones(moves.last.shape[2])
            for factor in tables.factors:
                place = which, old * (factor.shape[1] > 1), new * (factor.shape[2] > 1)
                weights *= factor.at[place].get(mode="promise_in_bounds")
            link = _drawn(weights, uniform)
            sites = round(math.log(moves.last.shape[2], self.size))
            return [
                *jnp.unravel_index(link, (self.size,) * sites),
                jnp.asarray(moves.last)[old, new, link],
            ]

        which = jnp.pad(grid.later.which[: len(filtered) - 1], ((0, 1), (0, 0)))
        rows = filtered, which, jnp.pad(grid.present[1:], ((0, 1), (0, 0))), uniforms[0]
        counts = lax.scan(step, jnp.zeros(units, jnp.int32), rows, reverse=True)[1]
        head = values(
            first, moves[0], grid.first.which, 0 * counts[:1], counts[:1], uniforms[1, :1]
        )
        tail = values(later, moves[1], which[:-1], counts[:-1], counts[1:], uniforms[1, 1:])
        layout = steps.layout
        draws = draw_of(layout, layout.first, head), draw_of(layout, layout.later, tail)
        return trees.take(
            jax.tree.map(lambda *both: jnp.concatenate(both).ravel(), *draws), grid.order
        )


def _scaled(logs: Array) -> tuple[Array, Array]:
    """Their exponentials over the largest, and its logarithm."""
    top = finite((logs := stored(logs)).max())
    return jnp.exp(logs - top), top


def _drawn(weights: Array, uniform: Array) -> Array:
    """An index along the last axis. A matrix product makes all the running totals at once."""
    size = weights.shape[-1]
    totals = computed_once(
        jnp.matmul(weights, np.tri(size, dtype=weights.dtype).T, precision="highest")
    )
    return (totals < uniform[..., None] * totals[..., -1:]).sum(-1, dtype=jnp.int32)
