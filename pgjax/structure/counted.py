"""A state that is one count, cut off at some size: which draws lead from which count to which."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax import trees
from pgjax._xla import jaxprs
from pgjax._xla.tracing import eval_context
from pgjax.model.layout import Layout, Stage
from pgjax.model.sites import total_log_density
from pgjax.model.target import ModelSteps, ModelTarget, Phase, Row
from pgjax.structure.finite import successor
from pgjax.structure.linear import by_layout
from pgjax.trees import AnyArray, Tree

_MOST_LINKS = 256  # between two counts


class Factor(NamedTuple):
    """A term of a step's log density. Its arguments are the old count, and then each site."""

    grid: np.ndarray  # (arguments, points), over the arguments that it reads
    # Its point on each link, or one past the last. An axis is 1 long where nothing changes.
    points: np.ndarray  # (old count, new count, link)


class Moves(NamedTuple):
    """Of one phase. A link sets all sites but the last, which then follows from the two counts."""

    factors: list[Factor]
    last: np.ndarray  # (old count, new count, link), or -1


class Counted(NamedTuple):
    leaf: int  # of the carry
    first: Moves
    later: Moves


class Rows(NamedTuple):
    """The rows that differ in what a function reads."""

    distinct: AnyArray
    which: AnyArray  # of those, for each row


class Grid(NamedTuple):
    """The rows of the data, with axes (time, unit). Where all units agree, that axis is 1 long."""

    first: Rows
    later: Rows
    seen: Rows
    present: AnyArray
    order: AnyArray  # (T,), each row's place in the flattened grid


def with_count(steps: ModelSteps, leaf: int, count: Any) -> Tree:
    leaves, structure = jax.tree.flatten(steps.start)
    leaves[leaf] = jnp.asarray(count, leaves[leaf].dtype)
    return structure.unflatten(leaves)


def draw_of(layout: Layout, stage: Stage, values: Any) -> Tree:
    """From the values of the sites of `stage`, which may have leading axes."""
    shapes, structure = jax.tree.flatten(layout.draw)
    given = dict(zip(stage.slots.values(), values, strict=True))
    return structure.unflatten(
        [jnp.asarray(given.get(k, 0 * values[0]), s.dtype) for k, s in enumerate(shapes)]
    )


def log_factors(steps: ModelSteps, phase: Phase, leaf: int, row: Row, *point: Array) -> list[Array]:
    carry, draw = with_count(steps, leaf, point[0]), draw_of(steps.layout, phase.stage, point[1:])
    sites = steps.replay(phase, carry, row, draw).sites
    each = [[site] for site in sites.latent.values()] + [sites.observed] * bool(sites.observed)
    return [total_log_density(own) for own in each]


def _traced(target: ModelTarget, function: Any, *args: Tree) -> jaxprs.Graph:
    """Of `function(steps, row, *args)`, whose first inputs are the row and those."""
    theta = target.layout.blank_theta()
    row = trees.row_shapes(jax.eval_shape(lambda t, theta: t.at(theta).rows, target, theta))
    return jaxprs.flat_trace(
        lambda *a: function(a[-2].at(a[-1]), *a[:-2]), row, *args, target, theta
    )


def _reads(graph: jaxprs.Graph, inputs: list[Any], outputs: list[Any] | None = None) -> list[bool]:
    own = graph if outputs is None else graph._replace(outputs=outputs)
    return [own.depends_on([var]) for var in inputs]


@by_layout
def count_leaf(target: ModelTarget) -> int | None:
    """The one leaf of the carry that anything reads, if it and all draws are single counts."""
    layout = target.layout
    single = all(s.shape == () and s.dtype.kind == "i" for s in jax.tree.leaves(layout.draw))
    if layout.is_simulator or not (single and layout.first.slots and layout.later.slots):
        return None

    def everything(steps: ModelSteps, row: Row, carry: Tree, draw: Tree) -> Tree:
        seen = steps.log_seen(carry, row)
        return seen, steps.log_step(steps.later, carry, row, draw), steps.advance(carry, row, draw)

    graph = _traced(target, everything, layout.carry, layout.draw)
    read = [int(k) for k in np.flatnonzero(_reads(graph, graph.inputs[1]))]
    is_count = len(read) == 1 and read[0] in layout.integer_leaves
    return read[0] if is_count and jax.tree.leaves(layout.carry)[read[0]].shape == () else None


@by_layout
def counted(target: ModelTarget, size: int) -> Counted | None:
    """For counts and draws below `size`; None if the model is not of this kind, or too large."""
    if (leaf := count_leaf(target)) is None:
        return None
    with eval_context():
        first, later = (_moves(target, leaf, size, is_first) for is_first in (True, False))
    return first and later and Counted(leaf, first, later)


def _factors_graph(target: ModelTarget, leaf: int, is_first: bool) -> jaxprs.Graph:
    def factors(steps: ModelSteps, row: Row, point: list[Array]) -> list[Array]:
        return log_factors(steps, steps.first if is_first else steps.later, leaf, row, *point)

    stage = target.layout.first if is_first else target.layout.later
    return _traced(target, factors, [np.int32(0)] * (1 + len(stage.slots)))


def _moves(target: ModelTarget, leaf: int, size: int, is_first: bool) -> Moves | None:
    layout = target.layout
    stage, parents = (layout.first, 1) if is_first else (layout.later, size)
    shape = parents, *[size] * len(stage.slots)
    advance = successor(layout, (target, layout.blank_theta()), is_first)
    if advance is None or size ** (len(stage.slots) - 1) > _MOST_LINKS:
        return None
    values = np.indices(shape[1:], np.int32).reshape(len(stage.slots), -1)
    draws, carry = draw_of(layout, stage, values), jax.tree.leaves(layout.carry)
    last = np.full((parents, size, values.shape[1] // size), -1, np.int32)
    for old in range(parents):
        state = [np.full(carry[i].shape, old, carry[i].dtype) for i in layout.integer_leaves]
        new = np.asarray(advance(state, draws)[layout.integer_leaves.index(leaf)]).reshape(-1, size)
        link, value = np.nonzero((new >= 0) & (new < size))
        last[old, new[link, value], link] = value
        if (last[old] >= 0).sum() < len(value):
            return None
    old, _, link = np.indices(last.shape, sparse=True)
    arguments = old, *(values[:-1, link * size]), last
    graph, factors = _factors_graph(target, leaf, is_first), []
    for number, output in enumerate(graph.outputs):
        reads = _reads(graph, graph.inputs[1], [output])
        reads[-1] |= number == len(stage.slots) - 1  # one factor must rule out a missing link
        sizes = [n if flag else 1 for n, flag in zip(shape, reads, strict=True)]
        points = np.ravel_multi_index(np.broadcast_arrays(*arguments), sizes, "clip")
        points = np.where(reads[-1] & (last < 0), np.prod(sizes), points)
        factors.append(
            Factor(np.indices(sizes, np.int32).reshape(len(sizes), -1), _squeezed(points))
        )
    return Moves(factors, last)


def _squeezed(array: np.ndarray) -> np.ndarray:
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array.astype(np.int32)


def grid_of(target: ModelTarget) -> Grid:
    """Units and times that share a transition, or an observation, then compute it once."""
    leaf: Any = count_leaf(target)
    theta = target.layout.blank_theta()
    graph = jaxprs.flat_trace(lambda theta, target: target.at(theta).rows, theta, target)
    rows = jax.tree.leaves(jax.device_get(_rows(target, theta)))
    if graph.depends_on(graph.inputs[0]):
        rows[1:] = [np.arange(target.length)] * len(rows[1:])
    starts = np.flatnonzero(rows[0])
    lengths = np.diff(starts, append=target.length)
    present = (times := np.arange(lengths.max())[:, None]) < lengths
    # Past its end, a unit takes the row of the longest.
    places = np.where(present, starts + times, starts[lengths.argmax()] + times)

    def distinct(graph: jaxprs.Graph, places: np.ndarray) -> Rows:
        read = [a for a, flag in zip(rows, _reads(graph, graph.inputs[0]), strict=True) if flag]
        columns = [
            np.ascontiguousarray(a[places.ravel()]).reshape(places.size, -1).view(np.uint8)
            for a in read
        ]
        table = np.hstack([np.zeros((places.size, 1), np.uint8), *columns])
        _, index, which = np.unique(table, True, True, axis=0)
        which = which.reshape(places.shape).astype(np.int32)
        which = which[:, :1] if (which == which[:, :1]).all() else which
        return Rows(places.ravel()[index].astype(np.int32), which)

    factors = functools.partial(_factors_graph, target, leaf)
    seen = _traced(target, lambda steps, row: steps.log_seen(steps.start, row))
    order = np.arange(present.size, dtype=np.int32).reshape(present.shape).T[present.T]
    later = distinct(factors(False), places[min(1, len(places) - 1) :])
    return Grid(distinct(factors(True), places[:1]), later, distinct(seen, places), present, order)


@jax.jit
def _rows(target: ModelTarget, theta: Tree) -> Row:
    return target.at(theta).rows
