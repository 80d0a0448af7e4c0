"""A traced function on small arrays, written out as operations on single numbers.

Each array becomes a NumPy array of the steps that make its entries, so that moving entries around
costs nothing. What is left is what one thread of a GPU can do in its registers.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from pgjax._xla import jaxprs

_MOST_STEPS = 6000  # they would take longer to compile than a run saves, and spill the registers


class UnsuitableError(Exception):
    """The function is too large, or has an operation that cannot be written out."""


def _select(which: Any, if_false: Any, if_true: Any) -> Any:
    if if_true.dtype == bool:
        return (which & if_true) | (~which & if_false)
    return lax.select(which, if_true, if_false)


def _convert(x: Any, dtype: np.dtype) -> Any:
    if dtype == np.bool_:
        return x != 0
    if x.dtype == bool:
        return lax.select(x, jnp.ones(x.shape, dtype), jnp.zeros(x.shape, dtype))
    if x.dtype.kind == "f" and dtype.kind != "f":
        x = lax.select(x == x, x, jnp.zeros_like(x))
    return x.astype(dtype)


def _log1p(x: Any) -> Any:
    """Near zero it is 2 artanh(x / (2 + x)), whose series is short."""
    s = x / (2 + x)
    orders = range(19 if x.dtype == jnp.float64 else 9, 0, -2)
    series = reduce(lambda total, k: total * (s * s) + 2 / k, orders, jnp.zeros_like(x))
    return lax.select(abs(x) < 0.25, s * series, lax.log(1 + x))


def _expm1(x: Any) -> Any:
    half = lax.tanh(x / 2)
    return lax.select(abs(x) < 1, 2 * half / (1 - half), lax.exp(x) - 1)


def _floor(x: Any) -> Any:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return lax.select(nearest > x, nearest - 1, nearest)


def _shift(shift: Callable[..., Any], x: Any, count: Any) -> Any:
    """The compiler may do anything with a shift past the last bit, so that is made as two."""
    last = jnp.full_like(count, 8 * x.dtype.itemsize - 1)
    within = (count & last) == count
    return lax.select(within, shift(x, count & last), shift(shift(x, last), jnp.ones_like(x)))


def _remainder(a: Any, b: Any) -> Any:
    """Of integers, with XLA's answers where the compiler may do anything."""
    is_special = (b == 0) | ((b < 0) & (b + 1 == 0))
    return lax.select(b == 0, a, lax.rem(a, lax.select(is_special, jnp.ones_like(b), b)))


def _power(x: Any, y: int) -> Any:
    product = reduce(lax.mul, [x] * abs(y), jnp.ones_like(x))
    return 1 / product if y < 0 else product


# In terms of what Mosaic GPU has. `benchmarks.gpu_operations` compares each with XLA's own.
OPERATIONS: dict[str, Callable[..., Any]] = {
    name: getattr(lax, name)
    for name in "abs add cos div eq exp ge gt le log lt mul neg rsqrt sin sqrt sub tanh".split()
} | {
    "add_any": lax.add,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "ne": lambda a, b: ~(a == b),
    "max": lambda a, b: _select((a > b) | ~(a == a), b, a),
    "min": lambda a, b: _select((a < b) | ~(a == a), b, a),
    "square": lambda x: x * x,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "logistic": lambda x: 1 / (1 + lax.exp(-x)),
    "sign": lambda x: _select(x > 0, _select(x < 0, x, -jnp.ones_like(x)), jnp.ones_like(x)),
    "shift_left": partial(_shift, lax.shift_left),
    "shift_right_logical": partial(_shift, lax.shift_right_logical),
    "shift_right_arithmetic": partial(_shift, lax.shift_right_arithmetic),
    "log1p": _log1p,
    "expm1": _expm1,
    "floor": _floor,
}
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_MOVES: dict[str, Callable[..., Any]] = {
    "concatenate": lambda *arrays, dimension, **_: np.concatenate(arrays, dimension),
    "stack": lambda *arrays, axis, **_: np.stack(arrays, axis),
    "unstack": lambda a, axis, **_: list(np.moveaxis(a, axis, 0)),
    "split": lambda a, sizes, axis, **_: np.split(a, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda a, dimensions, **_: a.squeeze(dimensions),
    "rev": lambda a, dimensions, **_: np.flip(a, dimensions),
    "tile": lambda a, reps, **_: np.tile(a, reps),
    "transpose": lambda a, permutation, **_: a.transpose(permutation),
    "reshape": lambda a, new_sizes, dimensions, **_: (
        a if dimensions is None else a.transpose(dimensions)
    ).reshape(new_sizes),
    "slice": lambda a, start_indices, limit_indices, strides, **_: a[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * a.ndim))
    ],
    "broadcast_in_dim": lambda a, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(a, tuple(set(range(len(shape))) - set(broadcast_dimensions))), shape
    ),
} | dict.fromkeys(("copy", "stop_gradient", "optimization_barrier"), lambda *a, **_: list(a))


class Step(NamedTuple):
    function: Any  # None for an input or a constant
    operands: tuple[int, ...]  # earlier steps
    options: tuple[Any, ...] = ()  # of a constant, its bytes and its type


class Scalars:
    """The steps of a closed jaxpr. Inputs and results are the entries of its arrays, in order."""

    def __init__(self, closed: Any, expand: Callable[[JaxprEqn], Any] = lambda _: None) -> None:
        """`expand` gives the closed jaxpr for which an unknown equation stands, or None."""
        self._numbers: dict[Step, int] = {}
        self._expand = expand
        inputs = [self._fresh(aval.shape) for aval in closed.in_avals]
        self._inputs = [int(i) for array in inputs for i in array.flat]
        self._results = [int(i) for array in self._run(closed, inputs) for i in array.flat]
        needed = set(self._results)
        for step, number in reversed(self._numbers.items()):
            needed.update(step.operands if number in needed else ())
        self._steps = {number: step for step, number in self._numbers.items() if number in needed}

    def __len__(self) -> int:
        return len(self._steps)

    def __call__(self, inputs: Sequence[Any], full: Callable[[np.generic], Any]) -> list[Any]:
        """On `inputs` of one shape. `full` makes a constant of that shape."""
        values = dict(zip(self._inputs, inputs, strict=True))
        for number, (function, operands, options) in self._steps.items():
            if function:
                values[number] = function(*(values[i] for i in operands), *options)
            elif number not in values:
                values[number] = full(np.frombuffer(*options)[0])
        return [values[number] for number in self._results]

    def _number(self, step: Step) -> int:
        if len(self._numbers) > _MOST_STEPS:
            raise UnsuitableError("too many operations")
        return self._numbers.setdefault(step, len(self._numbers))

    def _fresh(self, shape: tuple[int, ...]) -> np.ndarray:
        made = [self._number(Step(None, (), (len(self._numbers),))) for _ in np.ndindex(shape)]
        return np.array(made, int).reshape(shape)

    def _constant(self, value: Any, dtype: Any) -> np.ndarray:
        array = np.asarray(value, dtype)
        made = [self._number(Step(None, (), (v.tobytes(), array.dtype))) for v in array.flat]
        return np.array(made, int).reshape(array.shape)

    def _each(self, function: Any, *arrays: Any, options: tuple[Any, ...] = ()) -> np.ndarray:
        entries = np.broadcast(*arrays)
        made = [self._number(Step(function, tuple(map(int, own)), options)) for own in entries]
        return np.array(made, int).reshape(entries.shape)

    def _run(self, closed: Any, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        jaxpr: Any = closed.jaxpr
        pairs = zip(closed.consts, jaxpr.constvars, strict=True)
        constants = [self._constant(value, var.aval.dtype) for value, var in pairs]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

        def read(atom: Any) -> np.ndarray:
            dtype = atom.aval.dtype
            return self._constant(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            if not all(_is_plain(atom.aval) for atom in (*equation.invars, *equation.outvars)):
                raise UnsuitableError(f"the types of {equation.primitive.name}")
            made = self._apply(equation, *map(read, equation.invars))
            made = made if isinstance(made, list) else [made]
            values.update(zip(equation.outvars, map(np.asarray, made), strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: Any, *arrays: np.ndarray) -> Any:
        name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
        types = [atom.aval.dtype for atom in equation.invars]
        if name in _MOVES:
            return _MOVES[name](*arrays, **params)
        if name in OPERATIONS and (name != "div" or jnp.issubdtype(types[0], jnp.floating)):
            return self._each(OPERATIONS[name], *arrays)
        if name == "rem" and jnp.issubdtype(types[0], jnp.integer):
            return self._each(_remainder, *arrays)
        if name in _CALLS:
            return self._run(params[_CALLS[name]], arrays)
        if (kind := name.removeprefix("reduce_")) in _REDUCTIONS and arrays[0].size:
            rows = np.moveaxis(arrays[0], params["axes"], range(len(params["axes"])))
            return self._reduced(_REDUCTIONS[kind], rows.reshape(-1, *result.shape))
        match name:
            case "convert_element_type":
                same = types[0] == result.dtype
                return arrays[0] if same else self._each(_convert, *arrays, options=(result.dtype,))
            case "integer_pow":
                return self._each(_power, *arrays, options=(params["y"],))
            case "clamp":
                raised = self._each(OPERATIONS["max"], *arrays[:2])
                return self._each(OPERATIONS["min"], raised, arrays[2])
            case "iota":
                return self._constant(np.indices(result.shape)[params["dimension"]], result.dtype)
            case "select_n":
                return self._chosen(arrays[0], types[0], arrays[1:])
            case "cond":
                made = zip(*(self._run(b, arrays[1:]) for b in params["branches"]), strict=True)
                return [self._chosen(arrays[0], types[0], options) for options in made]
            case "dynamic_slice":
                starts = dict(enumerate(zip(arrays[1:], types[1:], strict=True)))
                return self._window(arrays[0], starts, params["slice_sizes"])
            case "gather" if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
                return self._gathered(arrays[0], arrays[1], types[1], **params)
            case "pad" if all(min(c) >= 0 and not c[2] for c in params["padding_config"]):
                widths = [config[:2] for config in params["padding_config"]]
                return np.pad(arrays[0], widths, constant_values=arrays[1])
            case "dot_general" if types[0] == types[1] == result.dtype and arrays[0].size:
                product = self._product(arrays[0], arrays[1], params["dimension_numbers"])
                return product.reshape(result.shape)
            case "scan":
                return self._unrolled(equation, arrays)
        if (closed := self._expand(equation)) is None:
            raise UnsuitableError(name)
        return self._run(closed, arrays)

    def _reduced(self, name: str, rows: np.ndarray) -> np.ndarray:
        """In pairs, so that few steps wait for one another."""
        if len(rows) == 1:
            return rows[0]
        halves = (self._reduced(name, half) for half in np.array_split(rows, 2))
        return self._each(OPERATIONS[name], *halves)

    def _chosen(self, index: Any, dtype: Any, options: Sequence[np.ndarray]) -> np.ndarray:
        """An index out of range takes the nearest option."""
        result = options[0]
        for k, option in enumerate(options[1:], 1):
            beyond = (
                index if dtype == np.bool_ else self._each(lax.ge, index, self._constant(k, dtype))
            )
            result = self._each(_select, beyond, result, option)
        return result

    def _window(self, table: np.ndarray, starts: dict[int, Any], sizes: Sequence[int]) -> Any:
        for axis, (start, dtype) in starts.items():
            firsts = range(table.shape[axis] - sizes[axis] + 1)
            options = [table.take(range(k, k + sizes[axis]), axis) for k in firsts]
            table = self._chosen(start, dtype, options)
        return table[tuple(map(slice, sizes))]

    def _gathered(self, table: Any, indices: Any, dtype: Any, **params: Any) -> np.ndarray:
        numbers, sizes, rows = params["dimension_numbers"], params["slice_sizes"], []
        batches = [
            *zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        ]
        for place in np.ndindex(indices.shape[:-1]):
            own = reduce(lambda a, b, place=place: a.take([place[b[1]]], b[0]), batches, table)
            starts = zip(numbers.start_index_map, indices[place], strict=True)
            rows.append(self._window(own, {axis: (i, dtype) for axis, i in starts}, sizes))
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = [size for axis, size in enumerate(sizes) if axis not in dropped]
        made = np.array(rows, int).reshape((*indices.shape[:-1], *kept))
        return np.moveaxis(made, range(indices.ndim - 1, made.ndim), numbers.offset_dims)

    def _product(self, a: np.ndarray, b: np.ndarray, numbers: Any) -> np.ndarray:
        def arranged(x: np.ndarray, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
            counts = (math.prod(x.shape[axis] for axis in axes) for axes in (summed, batch))
            first = (*summed, *batch)
            return np.moveaxis(x, first, range(len(first))).reshape(*counts, -1)

        a, b = map(arranged, (a, b), *numbers)
        return self._reduced("add", self._each(lax.mul, a[..., None], b[..., None, :]))

    def _unrolled(self, scan: JaxprEqn, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        constants, carry, rows = jaxprs.scan_operands(scan, arrays)
        order, made = -1 if scan.params["reverse"] else 1, []
        for t in range(scan.params["length"])[::order]:
            new = self._run(
                scan.params["jaxpr"], [*constants, *carry, *(np.asarray(a[t]) for a in rows)]
            )
            carry = new[: len(carry)]
            made.append(new[len(carry) :])
        return [*carry, *map(np.stack, zip(*made[::order], strict=True))]


def _is_plain(aval: Any) -> bool:
    return str(aval.dtype) in ("bool", "int32", "uint32", "float32", "int64", "float64")
