"""`lax.scan`, arranged so that a small body runs fast on a CPU."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from pgjax.numerics import jaxprs, trees
from pgjax.numerics.fusion import one_kernel
from pgjax.numerics.trees import Tree


def scan(
    body: Callable[[Tree, Tree], tuple[Tree, Tree]],
    start: Tree,
    rows: Tree,
    *,
    reverse: bool = False,
    fuse: bool = True,
) -> tuple[Tree, Tree]:
    """`lax.scan`, with the costly work that does not need the carry done before the loop.

    A model's `log(sigma)` is then taken once, and its `lgamma(y + 1)` for all times at once.
    Pass `fuse=False` under reverse-mode differentiation, which turns gathers into scatters.
    """
    graph = jaxprs.trace(body, start, trees.row_shapes(rows))
    carry_vars, row_vars = graph.inputs
    once, in_bulk, inside = _partition(graph)
    constants = jaxprs.run(once, graph.constants)
    used = [v for e in inside for v in jaxprs.variables(e.invars)] + jaxprs.variables(graph.outputs)
    made = {v for equation in in_bulk for v in equation.outvars}
    passed = [v for v in dict.fromkeys(used) if v in made]

    def prepare(row: list[Any]) -> list[Any]:
        values = jaxprs.run(in_bulk, constants | dict(zip(row_vars, row, strict=True)))
        return [values[v] for v in passed]

    def step(carry: Tree, row: list[Any]) -> tuple[Tree, Tree]:
        given = zip(carry_vars + row_vars + passed, jax.tree.leaves(carry) + row, strict=True)
        values = jaxprs.run(inside, constants | dict(given), {"dot_general": _short_dot})
        results = [jaxprs.read(values, atom) for atom in graph.outputs]
        return jax.tree.unflatten(jax.tree.structure(graph.shapes), results)

    def loop(start: Tree, leaves: list[Any]) -> tuple[Tree, Tree]:
        return lax.scan(step, start, leaves, reverse=reverse)

    leaves = jax.tree.leaves(rows)
    if passed:
        leaves = leaves + jax.vmap(prepare)(leaves)
    return one_kernel(loop, start, leaves) if fuse else loop(start, leaves)


def _partition(graph: jaxprs.Graph) -> tuple[list[JaxprEqn], list[JaxprEqn], list[JaxprEqn]]:
    """Split a loop body into what to run once, for all rows at once, and inside the loop."""
    equations = graph.equations
    carried, by_row = (jaxprs.downstream(inputs, equations) for inputs in graph.inputs)
    carried |= jaxprs.downstream((v for e in equations if e.effects for v in e.outvars), equations)
    free = [e for e in equations if not e.effects and carried.isdisjoint(e.outvars)]
    costly = [
        v
        for equation in free
        if any(e.primitive.name not in jaxprs.CHEAP for e in jaxprs.nested([equation]))
        for v in equation.outvars
    ]
    # Cheap follow-up work goes along, so that few arrays cross into the loop.
    no_growth = [e for e in free if jaxprs.largest(e.outvars) <= jaxprs.largest(e.invars)]
    followers = jaxprs.downstream(by_row.intersection(costly), no_growth)
    moved = jaxprs.needed_for([*costly, *followers], free)
    moved_ids = set(map(id, moved))
    return (
        [e for e in moved if by_row.isdisjoint(e.outvars)],
        [e for e in moved if not by_row.isdisjoint(e.outvars)],
        [e for e in equations if id(e) not in moved_ids],
    )


def _short_dot(equation: JaxprEqn, a: Any, b: Any) -> list[Any] | None:
    """A product over a few terms, written out: a library call would cost far more."""
    (sum_a, sum_b), (batch_a, batch_b) = equation.params["dimension_numbers"]
    terms = math.prod(a.shape[axis] for axis in sum_a)
    if not 0 < terms <= 8:
        return None

    def arranged(x: Any, summed: Sequence[int], batch: Sequence[int]) -> Any:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        x = jnp.transpose(x, (*summed, *batch, *free)).astype(result.dtype)
        return x.reshape(terms, *x.shape[len(summed) :])

    result: Any = equation.outvars[0].aval
    a, b = arranged(a, sum_a, batch_a), arranged(b, sum_b, batch_b)
    first_free = 1 + len(batch_a)
    b = jnp.expand_dims(b, range(first_free, a.ndim))
    a = jnp.expand_dims(a, range(a.ndim, b.ndim))
    return [sum((a[k] * b[k] for k in range(1, terms)), a[0] * b[0])]
