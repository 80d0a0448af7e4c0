"""Compiling a whole loop into one kernel, so that its operations are not dispatched singly.

This changes only the speed, so on a JAX that cannot do it the loops run as they were written.
"""

import logging
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from pgjax._xla import jaxprs
from pgjax._xla.machine import on_cpu
from pgjax.trees import Tree

_FOLDS = 16


def one_kernel(function: Callable[..., Tree], *args: Tree, lanes_last: bool = False) -> Tree:
    """`function(*args)`, as one kernel if it can be. It has no derivative.

    If `function` is a scan, the kernel is that loop alone. With `lanes_last`, the axis of the
    nearest `vmap` comes last in all its arrays on a CPU. On a GPU only loops are fused.
    """
    if (bind := _binder()) is None:
        return function(*args)
    graph = jaxprs.trace(function, *args)
    given = graph.bound(*args)
    if any(equation.effects for equation in graph.equations):
        return graph.result(jaxprs.run(graph.equations, given))
    names = [v for v in jaxprs.used_by(graph.equations, graph.outputs) if v in given]

    def call(*operands: Any) -> list[Any]:
        values = jaxprs.run(graph.equations, dict(zip(names, operands, strict=True)))
        return [jaxprs.read(values, atom) for atom in graph.outputs]

    results = bind(call, [jnp.asarray(given[v]) for v in names], lanes_last)
    return jax.tree.unflatten(jax.tree.structure(graph.shapes), results)


def with_fused_loops(function: Callable[..., Tree], *args: Tree) -> Tree:
    """`function(*args)`, with each of its scans as `one_kernel`: also those of a gradient."""

    def fused(equation: JaxprEqn, values: jaxprs.Environment) -> list[Any] | None:
        operands = [jaxprs.read(values, atom) for atom in equation.invars]
        if equation.primitive.name == "reduce_sum" and 0 in (axes := equation.params["axes"]):
            return [_folded(*operands).sum(axes)] if on_cpu() and operands[0].size > 256 else None
        if not jaxprs.is_scan(equation):
            return None
        return one_kernel(partial(jaxprs.apply, equation), operands)

    graph = jaxprs.flat_trace(function, *args)
    return graph.result(jaxprs.run(graph.equations, graph.bound(*args), fused))


def _folded(array: Any) -> Any:
    """Fewer rows with the same sum. A long sum, and all that is fused into it, is scalar code."""
    array, size = stored(array), len(array) // _FOLDS
    if size < 2:
        return array
    folded = reduce(lax.add, [array[k * size : (k + 1) * size] for k in range(_FOLDS)])
    return stored(jnp.concatenate([stored(folded), array[_FOLDS * size :]]))


def stored(tree: Tree) -> Tree:
    """Have `tree` computed by loops of its own, not again and unvectorised inside each consumer."""
    return computed_once(tree) if on_cpu() else tree


def anew(tree: Tree) -> Tree:
    """Real arrays in buffers of their own, for a branch of `lax.cond` to return.

    If a branch returns what a scan has stacked, XLA may copy all of that at each step of the scan.
    """
    return jax.tree.map(lambda a: a * lax.optimization_barrier(jnp.ones((), a.dtype)), tree)


def computed_once(tree: Tree) -> Tree:
    """Computed again inside each consumer, a sum could be added in another order."""
    return jax.tree.map(lax.optimization_barrier, tree)


@cache
def _binder() -> Callable[..., list[Any]] | None:
    """What applies the primitive, if this JAX still has all that it is built from."""
    try:
        from pgjax._xla.fusion_primitive import bind, rehearse

        rehearse()
    except Exception as error:  # an unstable interface can change in any way
        message = "pgjax cannot fuse loops on JAX %s, so it runs more slowly on a CPU: %r"
        logging.getLogger(__name__).warning(message, jax.__version__, error)
        return None
    return bind
