"""How the steps of an equation's results follow from those of its operands."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from pgjax._xla import jaxprs
from pgjax._xla.tracing import eval_context
from pgjax.translation import batching
from pgjax.translation.stream import Node, Now, Series, Stream, Table, filled

Known = Callable[[Any], Any]  # an atom's value; None if it depends on a draw

# These only move the elements of some operands. The others say which go where.
MOVING = {
    **dict.fromkeys("concatenate pad reshape rev slice split squeeze".split(), slice(None)),
    **dict.fromkeys("stack tile transpose unstack".split(), slice(None)),
    **dict.fromkeys(["dynamic_slice", "gather"], slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
}


def follow(stream: Stream, equation: Any, known: Known) -> list[Series | None]:
    return (
        _batched(stream, equation)
        or _moved(stream, equation, known)
        or _banded(stream, equation, known)
        or at_once(stream, equation)
    )


def at_once(stream: Stream, equation: Any) -> list[Series | None]:
    """Any equation can be run whole, at the last step that it needs, if the others are near."""
    last = np.max([stream.steps_along(atom, None, 1) for atom in equation.invars], 0)
    if any(own and np.ptp(own.steps) > stream.reach for own in map(stream.of, equation.invars)):
        stream.coupling.append(equation)
    rule = batching.Rule([None] * len(equation.invars))

    return [
        Series(None, last, functools.partial(stream.applied, equation, k, rule))
        for k in range(len(equation.outvars))
    ]


def _batched(stream: Stream, equation: Any) -> list[Series | None] | None:
    operands, shape = [*map(stream.of, equation.invars)], equation.outvars[0].aval.shape
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        if (rule := batching.along(equation, axis)) and any(
            series and own is not None and (series.axis, len(series.steps)) == (own, shape[axis])
            for series, own in zip(operands, rule.axes, strict=True)
        ):
            pairs = zip(equation.invars, rule.axes, strict=True)
            steps = np.max([stream.steps_along(atom, own, shape[axis]) for atom, own in pairs], 0)
            return [
                Series(axis, steps, functools.partial(stream.applied, equation, k, rule))
                for k in range(len(equation.outvars))
            ]
    return None


def _banded(stream: Stream, equation: Any, known: Known) -> list[Series | None] | None:
    """A product with a constant matrix of which each row reads few times, as a spline's does."""
    if equation.primitive.name != "dot_general":
        return None
    side = int(not stream.of(equation.invars[0]))
    (summed, batch), atom = equation.params["dimension_numbers"], equation.invars[side]
    series, other = stream.series[atom], equation.invars[1 - side]
    if batch[0] or tuple(summed[side]) != (series.axis,) or other.aval.ndim != 2:
        return None
    if (matrix := known(other)) is None:
        return None
    matrix = np.moveaxis(np.asarray(matrix), summed[1 - side][0], 1)
    if not 0 < (width := np.count_nonzero(matrix, 1).max()) <= stream.reach:
        return None
    columns = np.argsort(matrix == 0, 1, kind="stable")[:, :width]
    weights = np.take_along_axis(matrix, columns, 1)
    columns, result = np.where(weights == 0, -1, columns), equation.outvars[0].aval
    axis, inner = 0 if side else result.ndim - 1, summed[side][0]

    def read(table: Table) -> Node:
        asked = np.where(table[..., None] < 0, -1, columns[table]).reshape(len(table), -1)
        if asked.max() < 0:
            shape = (*result.shape[:axis], table.shape[1], *result.shape[axis + 1 :])
            return lambda _: jnp.zeros(shape, result.dtype)
        own, part = stream.listed(weights[filled(table)]), stream.pull(atom, inner, asked)

        def node(now: Now) -> Any:
            values = jnp.moveaxis(now(part), inner, -1)
            values = values.reshape(*values.shape[:-1], -1, width)
            return jnp.moveaxis((values * now(own)).sum(-1).astype(result.dtype), -1, axis)

        return node

    return [Series(axis, np.where(columns < 0, -1, series.steps[columns]).max(1), read)]


def _moved(stream: Stream, equation: Any, known: Known) -> list[Series | None] | None:
    """Run on the numbers of the elements, the equation shows where each goes."""
    name, atoms = equation.primitive.name, list(equation.invars)
    if name not in MOVING:
        return None
    moved = atoms[MOVING[name]]
    places = range(len(atoms))[MOVING[name]]
    operands = [0 if i in places else known(atom) for i, atom in enumerate(atoms)]
    if any(operand is None for operand in operands):
        return None
    ends = np.cumsum([0, *(atom.aval.size for atom in moved)])
    for k, place in enumerate(places):
        operands[place] = np.arange(*ends[k : k + 2], dtype=np.int32).reshape(moved[k].aval.shape)
    with eval_context():
        changed = {"fill_value": -1} if name == "gather" else {}
        results = [np.asarray(a) for a in jaxprs.apply(equation, operands, **changed)]
    if any((numbers < 0).any() for numbers in results):
        return None
    steps = np.concatenate([_of_elements(stream, atom) for atom in moved])
    return [_arranged(stream, moved, ends, numbers, steps[numbers]) for numbers in results]


def _of_elements(stream: Stream, atom: Any) -> np.ndarray:
    series, shape = stream.of(atom), atom.aval.shape
    if series is None or series.axis is None:
        return stream.steps_along(atom, None, math.prod(shape))
    own = series.steps.reshape(-1, *[1] * (len(shape) - series.axis - 1))
    return np.broadcast_to(own, shape).ravel()


def _arranged(
    stream: Stream, operands: list[Any], ends: np.ndarray, numbers: np.ndarray, steps: np.ndarray
) -> Series | None:
    """The time axis is the one along which the elements wait least."""
    if not (steps >= 0).any():
        return None

    def by_position(array: np.ndarray, axis: int | None) -> np.ndarray:
        return array[None] if axis is None else np.moveaxis(array, axis, 0)

    def waiting(axis: int | None) -> int:
        own = by_position(steps, axis)
        return (own.max(tuple(range(1, own.ndim)), keepdims=True) - own)[own >= 0].sum()

    axis = min([None, *range(steps.ndim)], key=waiting)
    numbers, steps = by_position(numbers, axis), by_position(steps, axis)

    def read(table: Table) -> Node:
        asked = np.where(table[..., None] < 0, -1, numbers.reshape(len(numbers), -1)[table])
        asked, parts = asked.reshape(len(table), -1), []
        for atom, start, end in zip(operands, ends, ends[1:], strict=False):
            if (own := (start <= asked) & (asked < end)).any():
                parts.append((own, _elements(stream, atom, np.where(own, asked - start, -1))))
        flat = stream.merged(parts, 0)
        shape = (table.shape[1],) * (axis is not None) + numbers.shape[1:]
        if axis is None:
            return lambda now: now(flat).reshape(shape)
        return lambda now, axis=axis: jnp.moveaxis(now(flat).reshape(shape), 0, axis)

    return Series(axis, steps.reshape(len(steps), -1).max(1), read)


def _elements(stream: Stream, atom: Any, asked: Table) -> Node:
    """Those elements of the flattened `atom`."""
    series, shape = stream.of(atom), atom.aval.shape
    axis = series.axis if series else int(np.argmax(shape)) if shape else None
    if axis is None:
        node = stream.pull(atom, None, asked)
    else:
        after = math.prod(shape[axis + 1 :])
        positions = np.where(asked < 0, -1, asked // after % shape[axis]).T
        distinct = {column.tobytes(): column for column in positions if column.max() >= 0}
        places = {key: place for place, key in enumerate(distinct)}
        columns = np.array([places.get(column.tobytes(), 0) for column in positions])
        node = stream.pull(atom, axis, np.stack(list(distinct.values()), 1))
        before = asked // (after * shape[axis])
        asked = np.where(asked < 0, -1, (before * len(places) + columns) * after + asked % after)
    return stream.picked(lambda now: jnp.ravel(now(node)), 0, asked)
