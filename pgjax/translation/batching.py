"""Equations that treat each position along an axis apart, and so can be run on a few of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pgjax._xla import jaxprs

ELEMENTWISE = jaxprs.ELEMENTWISE | frozenset(
    """acosh asinh atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt eq_to fma fmuladd igamma
    igammac le_to log2 lt_to nextafter one_minus_square polygamma polynomial reduce_precision
    regularized_incomplete_beta zeta""".split()
)


class Rule(NamedTuple):
    axes: list[int | None]  # of each operand; None if it is needed whole
    changed: Callable[[int], dict[str, Any]] = lambda _: {}  # parameters, for so many positions


def along(equation: Any, axis: int) -> Rule | None:
    """For this axis of the results."""
    name, params = equation.primitive.name, equation.params
    shapes, shape = [atom.aval.shape for atom in equation.invars], equation.outvars[0].aval.shape
    if name in ELEMENTWISE and all(len(own) in (0, len(shape)) for own in shapes):
        return Rule([axis if own else None for own in shapes])
    if name == "broadcast_in_dim":
        kept = list(params["broadcast_dimensions"])
        own = kept.index(axis) if axis in kept else None
        return Rule([own], lambda size: {"shape": _with(shape, axis, size)})
    if name.startswith(("reduce_", "argm")) and "axes" in params:
        return Rule([[a for a in range(len(shapes[0])) if a not in params["axes"]][axis]])
    if name.startswith("cum") or name == "sort":
        apart = axis != params.get("axis", params.get("dimension"))
        return Rule([axis] * len(shapes)) if apart else None
    if name in ("cholesky", "triangular_solve"):
        return Rule([axis] * len(shapes)) if axis < len(shape) - 2 else None
    if name == "dynamic_slice" and shape[axis] == shapes[0][axis]:
        axes: Any = [axis] + [None] * (len(shapes) - 1)
        return Rule(axes, lambda size: {"slice_sizes": _with(shape, axis, size)})
    if name == "dot_general":
        return _product(params["dimension_numbers"], shapes, axis)
    return _gather(params, shapes[0], len(shape), axis) if name == "gather" else None


def _product(numbers: Any, shapes: list[Any], axis: int) -> Rule:
    summed, batch = numbers
    free = [[a for a in range(len(shapes[s])) if a not in (*summed[s], *batch[s])] for s in (0, 1)]
    pairs = [*zip(*batch, strict=True), *((a, None) for a in free[0])]
    return Rule(list([*pairs, *((None, a) for a in free[1])][axis]))


def _gather(params: Any, table: tuple[int, ...], rank: int, axis: int) -> Rule | None:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    if axis not in numbers.offset_dims:  # a look-up by each step's value, as in means[regime]
        own = [a for a in range(rank) if a not in numbers.offset_dims].index(axis)
        pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        return Rule([dict(pairs).get(own), own])
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    own = [a for a in range(len(table)) if a not in dropped][numbers.offset_dims.index(axis)]
    if sizes[own] != table[own] or own in numbers.start_index_map:
        return None
    return Rule([own, None], lambda size: {"slice_sizes": _with(sizes, own, size)})


def _with(values: Sequence[int], index: int, value: int) -> tuple[int, ...]:
    return (*values[:index], value, *values[index + 1 :])
