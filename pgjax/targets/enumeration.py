"""The forward algorithm and backward sampling, for a model with few states.

Sums are taken in logarithms: a state that the past all but rules out may be what the future needs.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax.numerics import trees
from pgjax.numerics.categorical import weights_from
from pgjax.numerics.fusion import stored
from pgjax.numerics.loops import Mode, scan
from pgjax.numerics.noise import Source
from pgjax.numerics.trees import Tree
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.lattice import Links, lattice_of, with_state
from pgjax.targets.model import ModelTarget, Phase, Row, add_logs


class Enumeration:
    def __init__(self, model: ModelTarget, theta: Theta) -> None:
        lattice = lattice_of(model)
        assert lattice is not None
        self._lattice, self._layout, self._steps = lattice, model.layout, model.at(theta)
        steps, self._carries = self._steps, None
        if len(model.layout.integer_leaves) < len(jax.tree.leaves(model.layout.carry)):
            # The rest of the carry, such as a counter, is the same along every path.
            self._carries = steps.history(steps.start, steps.rows, model.blank_path())
        self._starts = np.zeros(1, int) if steps.starts is None else steps.starts.first

    def log_terms(self, mode: Mode) -> Array:
        """Each time's log p(y[t] | y[:t])."""
        return self._forward(mode)[0]

    def draw(self, key: Array) -> tuple[Tree, Array]:
        """A path from its exact conditional, and the `log_terms`."""
        terms, filtered, incoming = self._forward("narrow")
        first, later = self._lattice.first, self._lattice.later
        uniforms, is_first = Source(key).uniform((len(terms), 3)), self._steps.rows.is_first

        def step(state: Array, now: Tree) -> tuple[Array, Tree]:
            filtered, incoming, is_last, uniforms = now
            state = jnp.where(is_last, weights_from(filtered).draw(uniforms[0]), state)
            place = weights_from(trees.take(incoming, state)).draw(uniforms[1])
            link = jnp.maximum(jnp.asarray(later.into)[state, place], 0)
            parent, choice = divmod(link, np.int32(trees.length(later.draws)))
            return parent, (state, choice)

        rows = filtered, incoming, jnp.roll(is_first, -1), uniforms
        states, choices = scan(step, jnp.int32(0), rows, reverse=True)[1]

        def first_choice(weights: Array, state: Array, uniform: Array) -> Array:
            return jnp.asarray(first.into)[state, weights_from(weights[state]).draw(uniform)]

        starts = self._starts
        chosen = jax.vmap(first_choice)(self._first_weights(), states[starts], uniforms[starts, 2])
        path, own = (
            trees.take(later.draws, choices),
            trees.take(first.draws, jnp.maximum(chosen, 0)),
        )
        return jax.tree.map(lambda a, b: a.at[starts].set(b), path, own), terms

    def _forward(self, mode: Mode) -> tuple[Array, Array, Array]:
        """By time: the terms, each state's log probability, and the log weights of its links."""
        steps, links = self._steps, self._lattice.later
        begun = stored(_log_sum(self._first_weights()))
        series = jnp.cumsum(steps.rows.is_first) - 1 if self._layout.is_panel else None
        # The first rows of a gradient must not pass through a transition that may be undefined.
        rows = steps.rows, self._carries
        if mode == "differentiable" and steps.first is not steps.later:
            spare = jax.tree.map(
                lambda a: trees.repeat(a[jnp.argmin(steps.rows.is_first)], len(a)), rows
            )
            rows = trees.select(steps.rows.is_first, spare, rows)

        def step(filtered: Array, now: Tree) -> tuple[Array, Tree]:
            (row, carry), is_first, series = now

            def from_state(state: list[Array]) -> Array:
                parent = with_state(self._layout, steps.start if carry is None else carry, state)
                return self._weights(steps.later, links, parent, row)

            table = add_logs(filtered[:, None], jax.vmap(from_state)(self._lattice.states))
            incoming = stored(_by_end(table, links.into))
            joint = jnp.where(is_first, begun[0 if series is None else series], _log_sum(incoming))
            term = stored(_log_sum(joint := stored(joint)))
            filtered = joint - jnp.where(term > -jnp.inf, term, 0.0)
            return filtered, (term, filtered, incoming)

        start = jnp.zeros(len(links.into))
        return scan(step, start, (rows, steps.rows.is_first, series), mode=mode)[1]

    def _first_weights(self) -> Array:
        """For each series, the log weights of the links into each state."""
        steps, links = self._steps, self._lattice.first

        def at(row: Row) -> Array:
            return _by_end(self._weights(steps.first, links, steps.start, row)[None], links.into)

        return jax.vmap(at)(trees.take(steps.rows, self._starts))

    def _weights(self, phase: Phase, links: Links, carry: Tree, row: Row) -> Array:
        def weigh(draw: Tree) -> Array:
            new = self._steps.replay(phase, carry, row, draw).carry
            return add_logs(
                self._steps.log_step(phase, carry, row, draw), self._steps.log_seen(new, row)
            )

        return jax.vmap(weigh)(links.draws)


def _by_end(table: Array, into: np.ndarray) -> Array:
    """From (parent, draw) to (state, link into it)."""
    if np.array_equal(into, np.arange(table.size).reshape(table.shape).T):
        return table.T
    return jnp.where(into >= 0, trees.take(table.ravel(), np.maximum(into, 0)), -jnp.inf)


def _log_sum(values: Array) -> Array:
    """Over the last axis; its gradient is finite even if all the values are minus infinity."""
    top = jax.lax.stop_gradient(values.max(-1))
    empty = top == -jnp.inf
    total = jnp.exp(values - jnp.where(empty, 0.0, top)[..., None]).sum(-1)
    return top + jnp.log(jnp.where(empty, 1.0, total))
