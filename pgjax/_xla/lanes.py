"""`vmap` that keeps its axis last in every array, where the CPU compiler vectorises it.

JAX's own rules move that axis to the front, and the compiler then keeps it there in memory.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from pgjax._xla import jaxprs

_MOST_WRITTEN_OUT = 16  # rows, up to which selects beat a gather, and sums a reduction
_COMBINE = {"reduce_sum": lax.add, "reduce_max": lax.max, "reduce_min": lax.min}


def in_lanes(closed: Any, operands: Sequence[Any], mapped: Sequence[bool]) -> list[Any]:
    """Run a jaxpr. The `mapped` operands, and all results, have a last axis of lanes."""
    lanes = _count(operands, mapped)
    return [_widened(a, flag, lanes) for a, flag in _run(closed, operands, mapped)]


def _count(operands: Sequence[Any], mapped: Sequence[bool]) -> int:
    return next(a.shape[-1] for a, flag in zip(operands, mapped, strict=True) if flag)


def _widened(array: Any, is_mapped: bool, lanes: int) -> Any:
    shape = jnp.shape(array)
    return array if is_mapped else lax.broadcast_in_dim(array, (*shape, lanes), range(len(shape)))


def _run(closed: Any, operands: Sequence[Any], mapped: Sequence[bool]) -> list[tuple[Any, bool]]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True))
    wide = {var for var, flag in zip(jaxpr.invars, mapped, strict=True) if flag}

    def read(atom: Any) -> tuple[Any, bool]:
        return jaxprs.read(values, atom), not isinstance(atom, Literal) and atom in wide

    for equation in jaxpr.eqns:
        given = [read(atom) for atom in equation.invars]
        arrays, flags, name = [a for a, _ in given], [f for _, f in given], equation.primitive.name
        if name in ("jit", "one_kernel"):
            results = _run(equation.params["jaxpr"], arrays, flags)
        elif name == "optimization_barrier":
            results = zip(jaxprs.apply(equation, arrays), flags, strict=True)
        elif any(flags):
            results = [(a, True) for a in _apply(equation, arrays, flags)]
        else:
            results = [(a, False) for a in jaxprs.apply(equation, arrays)]
        for var, (value, flag) in zip(equation.outvars, results, strict=True):
            values[var] = value
            wide.update([var] * flag)
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: JaxprEqn, operands: list[Any], mapped: list[bool]) -> list[Any]:
    name, params, first = equation.primitive.name, equation.params, operands[0]
    lanes, result = _count(operands, mapped), equation.outvars[0].aval
    shape = *getattr(result, "shape", ()), lanes

    def widened() -> list[Any]:
        return [_widened(a, flag, lanes) for a, flag in zip(operands, mapped, strict=True)]

    if name == "scan":
        return _scan(equation, operands, mapped)
    if name == "cond" and not mapped[0]:
        branches = [partial(in_lanes, branch, mapped=mapped[1:]) for branch in params["branches"]]
        return lax.switch(first, branches, operands[1:])
    if name in jaxprs.ELEMENTWISE:
        return jaxprs.apply(equation, [jnp.broadcast_to(a, shape) for a in widened()])
    if name in ("concatenate", "stack", "unstack", "split", "squeeze", "rev"):
        return jaxprs.apply(equation, widened())
    if name == "broadcast_in_dim":
        return [
            lax.broadcast_in_dim(first, shape, (*params["broadcast_dimensions"], len(shape) - 1))
        ]
    if name == "reshape" and params["dimensions"] is None:
        return [first.reshape(shape)]
    if name == "dynamic_slice" and any(mapped[1:]) and _picks_a_row(equation, mapped):
        table, index = widened()[:2]
        return [_selected(table, index[None]).reshape(shape)]
    if name == "gather" and mapped[1] and _picks_rows(equation):
        return [_selected(*widened()).reshape(shape)]
    if name in _COMBINE and 0 < first.size <= _MOST_WRITTEN_OUT * lanes * jaxprs.largest(
        equation.outvars
    ):
        axes = params["axes"]
        rows = lax.collapse(jnp.moveaxis(first, axes, range(len(axes))), 0, len(axes))
        return [lax.optimization_barrier(reduce(_COMBINE[name], jnp.unstack(rows)))]
    axes = [-1 if flag else None for flag in mapped]
    return jax.vmap(partial(jaxprs.apply, equation), (axes,), -1)(operands)


def _scan(scan: JaxprEqn, operands: Sequence[Any], mapped: Sequence[bool]) -> list[Any]:
    body, lanes = scan.params["jaxpr"], _count(operands, mapped)
    constants, start, rows = jaxprs.scan_operands(scan, operands)
    constant_flags, start_flags, row_flags = jaxprs.scan_operands(scan, mapped)
    start = [_widened(a, flag, lanes) for a, flag in zip(start, start_flags, strict=True)]
    flags = [*constant_flags, *[True] * len(start), *row_flags]

    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        results = in_lanes(body, [*constants, *carry, *row], flags)
        return results[: len(start)], results[len(start) :]

    options = (scan.params[n] for n in ("length", "reverse"))
    carry, stacked = lax.scan(step, start, rows, *options)
    return carry + stacked


def _picks_a_row(slicing: JaxprEqn, mapped: list[bool]) -> bool:
    table: Any = slicing.invars[0].aval
    is_row = slicing.params["slice_sizes"] == (1, *table.shape[1:])
    return is_row and mapped[1] and table.shape[0] <= _MOST_WRITTEN_OUT


def _picks_rows(gather: JaxprEqn) -> bool:
    """Whether it is `table[indices]` for a short table."""
    shapes: Any = [atom.aval for atom in (*gather.invars, *gather.outvars)]
    (table, indices, result), numbers = shapes, gather.params["dimension_numbers"]
    return (
        numbers.start_index_map == (0,)
        and not numbers.operand_batching_dims
        and numbers.offset_dims[:1] in ((), (indices.ndim - 1,))
        and gather.params["slice_sizes"] == (1, *table.shape[1:])
        and gather.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
        and result.shape[: indices.ndim - 1] == indices.shape[:-1]
        and table.shape[0] <= _MOST_WRITTEN_OUT
    )


def _selected(table: Any, indices: Any) -> Any:
    table, index = lax.optimization_barrier((table, indices[..., 0, :]))
    index = jnp.expand_dims(index, range(1 - table.ndim, -1))
    result = jnp.broadcast_to(table[0], jnp.broadcast_shapes(table.shape[1:], index.shape))
    for row in range(1, len(table)):
        result = jnp.where(index >= row, table[row], result)
    return lax.optimization_barrier(result)
