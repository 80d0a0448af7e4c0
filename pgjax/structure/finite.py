"""Every value that a finite carry can take, and which draw leads from which to which."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from pgjax import trees
from pgjax._xla import jaxprs
from pgjax._xla.tracing import eval_context
from pgjax.model.layout import Layout, Stage
from pgjax.model.target import ModelTarget
from pgjax.trees import Tree

_MOST_STATES, _MOST_LINKS = 128, 1024


class Links(NamedTuple):
    """For one phase. A link is a pair of a parent's state and a draw, numbered in that order."""

    draws: Tree  # (K, ...), every draw
    into: np.ndarray  # (S, P), the links that end in each state, filled up with -1


class Lattice(NamedTuple):
    states: list[np.ndarray]  # (S, ...), for each leaf in `Layout.integer_leaves`
    first: Links  # from the one start
    later: Links


def lattice_of(model: ModelTarget) -> Lattice | None:
    """None unless the draws are few, and the carry's random part follows from them alone."""
    layout, blank = model.layout, model.layout.blank_theta()
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (model, blank))
    leaves, structure = jax.tree.flatten(shapes)
    return _lattice(layout, structure, tuple(leaves))


@functools.lru_cache(maxsize=64)
def _lattice(layout: Layout, structure: Any, shapes: tuple[Any, ...]) -> Lattice | None:
    draws = [_every_draw(layout, stage) for stage in (layout.first, layout.later)]
    if layout.random_leaves or not layout.integer_leaves or any(d is None for d in draws):
        return None
    with eval_context():
        given = jax.tree.unflatten(structure, shapes)
        first, later = (successor(layout, given, is_first) for is_first in (True, False))
        if first is None or later is None:
            return None
        carry = jax.tree.leaves(layout.carry)
        states: dict[bytes, list[np.ndarray]] = {}
        numbers: dict[bytes, int] = {}

        def numbered(leaves: list[np.ndarray]) -> list[int]:
            rows = [list(row) for row in zip(*map(np.asarray, leaves), strict=True)]
            keys = [b"".join(part.tobytes() for part in row) for row in rows]
            states.update(zip(keys, rows, strict=True))
            return [numbers.setdefault(key, len(numbers)) for key in keys]

        blank = [np.zeros(carry[i].shape, carry[i].dtype) for i in layout.integer_leaves]
        starts, ends = numbered(first(blank, draws[0])), []
        while len(ends) < len(states) <= min(_MOST_STATES, _MOST_LINKS / trees.length(draws[1])):
            ends.append(numbered(later(list(states.values())[len(ends)], draws[1])))
    if len(ends) < len(states):
        return None
    stacked = [np.stack(leaf) for leaf in zip(*states.values(), strict=True)]
    links = (
        Links(d, _into(np.ravel(e), len(states)))
        for d, e in zip(draws, (starts, ends), strict=True)
    )
    return Lattice(stacked, *links)


def _every_draw(layout: Layout, stage: Stage) -> Tree:
    shapes, structure = jax.tree.flatten(layout.draw)
    if stage.choices is None:
        return None
    ranges = [[0]] * len(shapes)
    sizes = [0] * len(shapes)
    for name, slot in stage.slots.items():
        # A support may hold billions, and one value past the limit shows that it holds too many.
        ranges[slot] = list(stage.choices[name][: _MOST_STATES + 1])
        sizes[slot] = min(shapes[slot].size, _MOST_STATES)
    if math.prod(len(r) ** n for r, n in zip(ranges, sizes, strict=True)) > _MOST_STATES:
        return None
    each = [itertools.product(r, repeat=s.size) for r, s in zip(ranges, shapes, strict=True)]
    columns = zip(*itertools.product(*each), strict=True)
    leaves = [
        np.array(c, s.dtype).reshape(-1, *s.shape) for c, s in zip(columns, shapes, strict=True)
    ]
    return jax.tree.unflatten(structure, leaves)


def with_state(layout: Layout, carry: Tree, state: list[Any]) -> Tree:
    leaves, structure = jax.tree.flatten(carry)
    for index, leaf in zip(layout.integer_leaves, state, strict=True):
        leaves[index] = leaf
    return jax.tree.unflatten(structure, leaves)


def successor(layout: Layout, given: Tree, is_first: bool) -> Callable[..., Any] | None:
    """From a state and all draws to the next states; None if those depend on anything else."""

    def advance(state: list[Any], draw: Tree, given: Tree, carry: Tree, row: Tree) -> list[Any]:
        steps = given[0].at(given[1])
        parent = steps.start if is_first else with_state(layout, carry, state)
        phase = steps.first if is_first else steps.later
        leaves = jax.tree.leaves(steps.replay(phase, parent, row, draw).carry)
        return [leaves[i] for i in layout.integer_leaves]

    row = trees.row_shapes(jax.eval_shape(lambda given: given[0].at(given[1]).rows, given))
    state = [jax.tree.leaves(layout.carry)[i] for i in layout.integer_leaves]
    graph = jaxprs.trace(advance, state, layout.draw, given, layout.carry, row)
    if graph.depends_on(jax.tree.leaves(graph.inputs[2:])):
        return None
    graph = graph._replace(inputs=graph.inputs[:2])
    run = jax.vmap(
        lambda *args: graph.result(jaxprs.run(graph.equations, graph.bound(*args))), (None, 0)
    )
    return jax.jit(run)


def _into(ends: np.ndarray, count: int) -> np.ndarray:
    table = np.full((count, np.bincount(ends).max()), -1, np.int32)
    for state in range(count):
        links = np.flatnonzero(ends == state)
        table[state, : len(links)] = links
    return table


def known_lattice(model: ModelTarget) -> Lattice:
    if (lattice := lattice_of(model)) is None:
        raise ValueError(
            f"Enumeration needs a discrete state with at most {_MOST_STATES} values. Use a sweep."
        )
    return lattice
