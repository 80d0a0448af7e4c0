"""Compiling a whole loop into one CPU kernel, so that its operations are not dispatched singly."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import __version_info__, lax
from jax.custom_batching import custom_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

from pgjax.numerics import jaxprs
from pgjax.numerics.trees import Tree

# What XLA can put in such a kernel. Sorts, scatters and LAPACK calls are not among them.
_FUSIBLE = (jaxprs.CHEAP | jaxprs.ELEMENTWISE).union(
    """complex cond cumsum custom_vmap_call dot_general imag random_bits
    random_fold_in random_seed random_split random_unwrap random_wrap real scan
    while xla_metadata_value""".split()
)
_OLD_COMPILER = __version_info__ < (0, 12)
_OLD_LIBRARY_SIZE = 4096  # from which the old compiler hands a reduction to a library


def one_kernel(function: Callable[..., Tree], *args: Tree) -> Tree:
    """`function(*args)`, as one kernel if it is on a CPU and can be. Not for reverse-mode use."""
    if jax.default_backend() != "cpu":
        return function(*args)
    graph = jaxprs.trace(function, *args)
    given = graph.bound(*args)
    names = [v for v in jaxprs.used_by(graph.equations, graph.outputs) if v in given]

    def call(operands: list[Any]) -> list[Any]:
        values = jaxprs.run(graph.equations, dict(zip(names, operands, strict=True)))
        return [jaxprs.read(values, atom) for atom in graph.outputs]

    operands = [jnp.asarray(given[v]) for v in names]
    if not _fusible(graph.equations):
        results = call(operands)
    elif _OLD_COMPILER:
        results = _guarded(call)(operands)
    else:
        results = _marked(jax.jit(call)(operands))
    return jax.tree.unflatten(jax.tree.structure(graph.shapes), results)


def stored(tree: Tree) -> Tree:
    """Have `tree` computed by loops of its own, not again and unvectorised inside each consumer."""
    if jax.default_backend() != "cpu":
        return tree
    return jax.tree.map(lax.optimization_barrier, tree)


def _marked(results: Tree) -> Tree:
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")


def _fusible(equations: Sequence[JaxprEqn]) -> bool:
    def fits(equation: JaxprEqn) -> bool:
        name = equation.primitive.name
        if _OLD_COMPILER and (name.startswith("reduce_") or name in ("dot_general", "cumsum")):
            return name != "dot_general" and jaxprs.largest(equation.invars) < _OLD_LIBRARY_SIZE
        return name in _FUSIBLE and not equation.effects

    return all(map(fits, jaxprs.nested(equations)))


def _guarded(call: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
    """Work around two faults of the compiler before JAX 0.12.

    It aborts the process if a kernel has a parameter that it optimised away, so each operand is
    hidden on the way in and handed back on the way out. And it cannot compile a kernel that holds
    a library call, which depends on sizes, so `vmap` makes the decision again.
    """

    @custom_vmap
    def guarded(operands: list[Any]) -> list[Any]:
        keeping = jax.jit(lambda operands: (call(operands), lax.optimization_barrier(operands)))
        return lax.optimization_barrier(_marked(keeping(lax.optimization_barrier(operands))))[0]

    @guarded.def_vmap
    def _(size: int, batched: list[list[bool]], operands: list[Any]) -> tuple[Tree, Tree]:
        axes = [0 if flag else None for flag in batched[0]]
        results = one_kernel(jax.vmap(call, (axes,), axis_size=size), operands)
        return results, [True] * len(results)

    return guarded
