"""The forward pass over a few states, for lanes of θ.

Probabilities are much faster to sum than their logarithms. But a state that the past all but rules
out may be what the future needs, so a pass in which one may have underflowed is made again in logs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax import trees
from pgjax._xla import jaxprs
from pgjax._xla.fusion import anew, stored
from pgjax._xla.loops import Mode, scan
from pgjax._xla.reductions import reduced, smaller
from pgjax.likelihoods.protocol import lanes_of
from pgjax.model.sites import total_log_density
from pgjax.model.target import ModelSteps, ModelTarget, Phase, Row
from pgjax.numerics.logs import add_logs, finite, log_sum
from pgjax.smc.feynman_kac import Theta
from pgjax.structure.finite import known_lattice, with_state
from pgjax.trees import AnyArray, Tree

_SAFE = 1e-12  # beside a predicted probability of this size, what underflows is negligible


def summed(model: ModelTarget, thetas: Theta) -> Array:
    """Two terms that add up to log p(y | θ), with shape (2, lanes)."""

    def over_time(step: Any, start: Tree, rows: Tree) -> tuple[Array, tuple[Array, ...]]:
        def add(state: Tree, now: Tree) -> tuple[Tree, None]:
            """Kahan's sum, which carries along what rounding has lost."""
            (carry, (top, total, *_)), before, lost = step(state[0], now), *state[1:]
            term = stored(top + jnp.log(total) + lost)
            return (carry, after := before + term, term - (after - before)), None

        ((_, last), *parts), _ = scan(add, (start, 0 * start[1], 0 * start[1]), rows, mode="wide")
        return last, (jnp.stack(parts),)

    return _passes(model, thetas, over_time)[1][0]


def filtered(model: ModelTarget, thetas: Theta) -> tuple[Array, ...]:
    """By time and lane: log p(y[t] | y[:t]), each state's probability, and its links' weights."""
    mode = "narrow" if lanes_of(thetas) == 1 else "wide"
    return _passes(model, thetas, functools.partial(_stacked, mode, 3))[1]


def differentiable_terms(model: ModelTarget, theta: Theta) -> Array:
    """Any gradient keeps a Hamiltonian move exact, so that of the fast pass always serves."""
    over_time = functools.partial(_stacked, "differentiable", 1)
    (fast,), (exact,) = _passes(model, trees.repeat(theta, 1), over_time, guarded=True)
    return exact + finite(fast - lax.stop_gradient(fast))


def _stacked(mode: Mode, count: int, step: Any, start: Tree, rows: Tree) -> tuple[Array, Tree]:
    (_, last), (tops, totals, *rest) = scan(step, start, rows, mode=mode)
    return last, (tops + jnp.log(totals).reshape(len(tops), -1), *rest)[:count]


def _passes(
    model: ModelTarget, thetas: Theta, over_time: Callable[..., Tree], guarded: bool = False
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """What `over_time` makes of the pass in probabilities, and the same without any underflow.

    Lanes are the last axis, along which the loops vectorise.
    """
    layout, (states, _, links) = model.layout, known_lattice(model)
    begun = stored(log_sum(first_weights(model, thetas), 2))
    is_first = model.at(trees.take(thetas, 0)).rows.is_first

    def rows_at(theta: Theta) -> tuple[Row, Tree]:
        steps, carries = model.at(theta), None
        if len(layout.integer_leaves) < len(jax.tree.leaves(layout.carry)):
            # The rest of the carry, such as a counter, is the same along every path.
            carries = steps.history(model.blank_path())
        rows = steps.rows, carries
        if not guarded:
            return rows
        # A transition may be undefined at a first row, and would then put NaN in the gradient.
        return trees.select(
            is_first, trees.repeat(trees.take(rows, is_first.argmin()), len(is_first)), rows
        )

    graph = jaxprs.trace(rows_at, trees.take(thetas, 0))
    shared = not graph.depends_on(graph.inputs[0])
    rows = rows_at(trees.take(thetas, 0)) if shared else jax.vmap(rows_at, out_axes=1)(thetas)

    def tables(now: Tree) -> tuple[Array, Array]:
        """With axes (parent, draw, lane). Mapping lanes first puts them last, with no transpose."""

        def lane(state: list[AnyArray], draw: Tree, theta: Theta, now: Tree) -> tuple[Array, Array]:
            steps = model.at(theta)
            parent = with_state(layout, steps.start if now[1] is None else now[1], state)
            return _weights(steps, steps.later, draw, parent, now[0])

        lanes = jax.vmap(lane, (None, None, 0, None if shared else 0), axis_size=begun.shape[-1])
        draws = jax.vmap(lanes, (None, 0, None, None))
        return jax.vmap(draws, (0, None, None, None))(states, links.draws, thetas, now)

    # Both steps give a time's term as `top + log(total)`.
    def in_logs(carry: tuple[Array, Array], now: Tree) -> tuple[Tree, Tree]:
        (moved, seen), is_first, series = tables(now[0]), now[1], 0 if now[2] is None else now[2]
        incoming = stored(_by_end(add_logs(carry[0][:, None] + moved, seen), links.into, -jnp.inf))
        joint = jnp.where(is_first, begun[series], into := log_sum(incoming, 1))
        term = stored(log_sum(joint := stored(joint), 0))
        filtered = joint - jnp.where(term > -jnp.inf, term, 0.0)
        found = term, 1.0, jnp.exp(filtered), jnp.exp(incoming - into[:, None])
        return (filtered, carry[1]), found

    first_tops = lax.stop_gradient(log_sum(begun, 1))
    first = stored(jnp.exp(begun - first_tops[:, None]))
    # In a Markov chain, what is seen depends on the state alone.
    by_state = layout.markov and not layout.observation_reads_parent

    def scaled(carry: tuple[Array, Array], now: Tree) -> tuple[Tree, Tree]:
        (moved, seen), is_first, series = tables(now[0]), now[1], 0 if now[2] is None else now[2]
        seen = stored(seen[:1] if by_state else seen)
        top = reduced("max", reduced("max", seen, 0), 0)
        top = stored(lax.stop_gradient(top))
        likelihoods = jnp.broadcast_to(stored(jnp.exp(seen - top)), moved.shape)
        likelihoods = _by_end(likelihoods, links.into, 0.0)
        incoming = _by_end(carry[0][:, None] * jnp.exp(moved), links.into, 0.0)
        predicted = stored(reduced("sum", incoming, 1))
        if by_state:
            joint = predicted * likelihoods[:, 0]
        else:
            joint = reduced("sum", incoming := incoming * likelihoods, 1)
        joint = stored(jnp.where(is_first, first[series], joint))
        total = stored(reduced("sum", joint, 0))
        least = lax.stop_gradient(smaller(total, reduced("min", predicted, 0)))
        least = jnp.where(is_first, carry[1], smaller(least, carry[1]))
        filtered = joint * stored(1 / total)
        top = jnp.where(is_first, first_tops[series], top)
        return (filtered, least), (top, total, filtered, incoming)

    series = jnp.cumsum(is_first) - 1 if layout.is_panel else None
    rows, ones = (rows, is_first, series), jnp.ones(begun.shape[1:])
    least, found = over_time(scaled, (ones, ones[0]), rows)
    rough = lax.stop_gradient(found)
    exact = lax.cond(
        (least > _SAFE).all() & jnp.isfinite(rough[0].sum()),
        lambda: anew(rough),
        lambda: anew(lax.stop_gradient(over_time(in_logs, (ones, ones[0]), rows)[1])),
    )
    return found, exact


def first_rows(steps: ModelSteps) -> AnyArray:
    return np.zeros(1, int) if steps.starts is None else steps.starts.first


def first_weights(model: ModelTarget, thetas: Theta) -> Array:
    """The log weights of the links from the start, with axes (series, state, link, lane)."""
    links = known_lattice(model).first

    def lane(theta: Theta) -> Array:
        steps = model.at(theta)

        def series(row: Row) -> Array:
            weigh = functools.partial(_weights, steps, steps.first, carry=steps.start, row=row)
            return _by_end(add_logs(*jax.vmap(weigh)(links.draws))[None], links.into)

        return jax.vmap(series)(trees.take(steps.rows, first_rows(steps)))

    return jax.vmap(lane, out_axes=-1, axis_size=lanes_of(thetas))(thetas)


def _weights(
    steps: ModelSteps, phase: Phase, draw: Tree, carry: Tree, row: Row
) -> tuple[Array, Array]:
    """The draw's own log density, which often is the same at all times, and the rest."""
    sites, new, _ = steps.replay(phase, carry, row, draw)
    seen = total_log_density(sites.observed) + steps.log_seen(new, row)
    return total_log_density(sites.latent.values()), seen


def _by_end(table: Array, into: np.ndarray, filling: float = -np.inf) -> Array:
    """From the leading axes (parent, draw) to (state, link into it)."""
    if np.array_equal(into, np.arange(math.prod(table.shape[:2])).reshape(table.shape[:2]).T):
        return table.swapaxes(0, 1)
    return trees.select(
        into >= 0, trees.take(lax.collapse(table, 0, 2), np.maximum(into, 0)), filling
    )
