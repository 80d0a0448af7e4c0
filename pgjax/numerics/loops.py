"""`lax.scan`, arranged so that a small body runs fast on a CPU."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import __version_info__, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

from pgjax.numerics import jaxprs, trees
from pgjax.numerics.trees import Tree

_CHEAP = jaxprs.CHEAP_ELEMENTWISE | frozenset(
    """argmax argmin bitcast_convert_type broadcast_in_dim concatenate custom_jvp_call dynamic_slice
    gather iota jit pad reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reshape
    rev slice split squeeze stack tile transpose unstack xla_metadata_value""".split()
)
# What XLA can compile into a single kernel. Sorts, scatters and LAPACK calls are not among them.
_FUSIBLE = (_CHEAP | jaxprs.ELEMENTWISE).union(
    """cond cumsum dot_general random_bits random_fold_in random_seed random_split random_unwrap
    random_wrap scan while""".split()
)
_LARGEST_FUSED_ARRAY = 1 << 16


def one_kernel(function: Callable[..., Tree], *args: Tree) -> Tree:
    """Call `function` as one CPU kernel, so that its operations are not dispatched one by one."""
    if jax.default_backend() != "cpu":
        return function(*args)
    if __version_info__ >= (0, 12):
        return _as_small_call(jax.jit(function)(*args))
    # Older compilers abort the process if such a call has a parameter that they optimised away.
    # So every operand is hidden from them on the way in, and is handed back on the way out.
    graph = jaxprs.trace(function, *args)
    given = graph.constants | dict(
        zip(jax.tree.leaves(graph.inputs), jax.tree.leaves(args), strict=True)
    )
    used = [v for e in graph.equations for v in e.invars] + graph.outputs
    names = [v for v in dict.fromkeys(jaxprs.variables(used)) if v in given]

    def call(operands: list[Any]) -> tuple[list[Any], list[Any]]:
        values = jaxprs.run(graph.equations, dict(zip(names, operands, strict=True)))
        return [jaxprs.read(values, atom) for atom in graph.outputs], lax.optimization_barrier(
            operands
        )

    operands = lax.optimization_barrier([jnp.asarray(given[v]) for v in names])
    results, _ = lax.optimization_barrier(_as_small_call(jax.jit(call)(operands)))
    return jax.tree.unflatten(jax.tree.structure(graph.shapes), results)


def _as_small_call(results: Tree) -> Tree:
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")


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
        values = jaxprs.run(inside, constants | dict(given))
        results = [jaxprs.read(values, atom) for atom in graph.outputs]
        return jax.tree.unflatten(jax.tree.structure(graph.shapes), results)

    def loop(start: Tree, leaves: list[Any]) -> tuple[Tree, Tree]:
        return lax.scan(step, start, leaves, reverse=reverse)

    leaves = jax.tree.leaves(rows)
    if passed:
        leaves = leaves + jax.vmap(prepare)(leaves)
    return one_kernel(loop, start, leaves) if fuse and _fusible(inside) else loop(start, leaves)


def _partition(graph: jaxprs.Graph) -> tuple[list[JaxprEqn], list[JaxprEqn], list[JaxprEqn]]:
    """Split a loop body into what to run once, for all rows at once, and inside the loop."""
    equations = graph.equations
    carried, by_row = (jaxprs.downstream(inputs, equations) for inputs in graph.inputs)
    carried |= jaxprs.downstream((v for e in equations if e.effects for v in e.outvars), equations)
    free = [e for e in equations if not e.effects and carried.isdisjoint(e.outvars)]
    costly = [
        v
        for equation in free
        if any(e.primitive.name not in _CHEAP for e in jaxprs.nested([equation]))
        for v in equation.outvars
    ]
    # Cheap follow-up work goes along, so that few arrays cross into the loop.
    no_growth = [e for e in free if _largest(e.outvars) <= _largest(e.invars)]
    followers = jaxprs.downstream(by_row.intersection(costly), no_growth)
    moved = jaxprs.needed_for([*costly, *followers], free)
    moved_ids = set(map(id, moved))
    return (
        [e for e in moved if by_row.isdisjoint(e.outvars)],
        [e for e in moved if not by_row.isdisjoint(e.outvars)],
        [e for e in equations if id(e) not in moved_ids],
    )


def _largest(atoms: Sequence[Any]) -> int:
    return max((math.prod(atom.aval.shape) for atom in atoms), default=0)


def _fusible(equations: Sequence[JaxprEqn]) -> bool:
    return all(
        e.primitive.name in _FUSIBLE and _largest(e.outvars) <= _LARGEST_FUSED_ARRAY
        for e in jaxprs.nested(equations)
    )
