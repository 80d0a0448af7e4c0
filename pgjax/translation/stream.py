"""Computing, at each step, only those parts of a model's arrays that the step needs.

Code for a whole series would cost T² if each step ran it. So a step asks an array for a few
positions along its time axis, and the array asks its operands, down to the draws and constants.
All that is planned once, in NumPy, and leaves nodes: functions of one step's values.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax._xla import jaxprs
from pgjax.translation import batching
from pgjax.translation.recording import Record, among

Table = np.ndarray  # (T, K): the positions that each step asks for, filled up with -1
Node = Callable[["Now"], Any]
_MOST_CELLS = 1 << 24  # of a table
_MOST_RUNS = 32  # slices to join in place of a gather, which is not vectorised over particles


class CouplesTimes(ValueError):
    """An operation needs values from steps that are far apart, or yet to come."""


class Now:
    """The values of one step; without a `head`, those that hold for all steps."""

    def __init__(self, head: "Now | None", row: Any = None, given: Any = None) -> None:
        self.head, self.row, self.given = head or self, row, given
        self.values: dict[Node, Any] = {}

    def __call__(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = node(self)
        return self.values[node]


class Series(NamedTuple):
    """An array that depends on the path."""

    axis: int | None  # None if it is only known whole
    steps: np.ndarray  # the last on which each position depends; -1 for none
    read: Callable[[Table], Node]  # gives K positions along `axis`


class Stream:
    def __init__(self, record: Record, length: int, parameters: list[Any], reach: int) -> None:
        """A step may look back by `reach`. `parameters` are the variables of θ."""
        self.record, self.length, self.reach = record, length, reach
        self.series: dict[Any, Series] = {}
        self.lines: list[Line] = []
        self.coupling: list[Any] = []  # the equations that read all times at once
        self.is_closed = False  # to any further state
        self.atoms: list[Any] = []  # those that are needed whole
        self.rows: list[Node] = []
        self._of_theta = record.downstream(parameters)
        self._once: list[Node] = []
        self._planned: dict[Any, Node] = {}

    def head(self, whole: jaxprs.Environment) -> Now:
        """All that the steps share, computed outside them."""
        head = Now(None, given=whole)
        for node in self._once:
            head(node)
        return head

    def of(self, atom: Any) -> Series | None:
        return self.series[atom] if among([atom], self.series) else None

    def steps_along(self, atom: Any, axis: int | None, size: int) -> np.ndarray:
        if (series := self.of(atom)) is None:
            return np.full(size, -1)
        is_along = axis is not None and series.axis == axis and len(series.steps) == size
        return series.steps if is_along else np.full(size, series.steps.max())

    def table(self, steps: np.ndarray) -> Table:
        """Each position at its own step."""
        positions = np.argsort(steps, kind="stable")[np.sum(steps < 0) :]
        counts = np.bincount(steps[positions], minlength=self.length)
        slots = np.arange(len(positions)) - (np.cumsum(counts) - counts)[steps[positions]]
        table = self._blank(int(counts.max()))
        table[steps[positions], slots] = positions
        return table

    def at(self, step: int, positions: Any = (0,)) -> Table:
        table = self._blank(len(positions))
        table[step] = positions
        return table

    def _blank(self, width: int) -> Table:
        if width * self.length > _MOST_CELLS:
            raise CouplesTimes
        return np.full((self.length, width), -1)

    def pull(self, atom: Any, axis: int | None, table: Table) -> Node:
        """Those positions of `atom` along `axis`; without one, all of it at the steps that ask."""
        if not jaxprs.variables([atom]):
            value = jnp.asarray if axis is not None else lambda value: value
            node = lambda _: value(atom.val)  # noqa: E731
            return node if axis is None else self.picked(node, axis, np.minimum(table, 0))
        if axis is None:
            table = np.where((table >= 0).any(1, keepdims=True), 0, -1)
        elif atom.aval.shape[axis] == 1 or self._is_repeated(atom, axis):
            table = np.minimum(table, 0)
        key = atom, axis, table.shape, table.tobytes()
        if key not in self._planned:
            self._planned[key] = self._pulled(atom, axis, table)
        return self._planned[key]

    def _is_repeated(self, atom: Any, axis: int) -> bool:
        maker: Any = None if self.of(atom) else self.record.makers.get(atom)
        name = maker and maker.primitive.name
        if name in ("slice", "rev"):
            return self._is_repeated(maker.invars[0], axis)
        return name == "broadcast_in_dim" and axis not in maker.params["broadcast_dimensions"]

    def _pulled(self, atom: Any, axis: int | None, table: Table) -> Node:
        if (series := self.of(atom)) is None:
            return self.whole(atom) if axis is None else self._constant(atom, axis, table)
        if series.axis == axis:
            return series.read(table)
        if axis is not None:
            return self.picked(self.pull(atom, None, table), axis, table)
        if np.ptp(series.steps[series.steps >= 0]) > self.reach:
            raise CouplesTimes
        every = self._blank(len(series.steps)) + 1 + np.arange(len(series.steps))
        return series.read(np.where(table < 0, -1, every))

    def _constant(self, atom: Any, axis: int, table: Table) -> Node:
        """Samplers gain where rows hold data alone, and what is the same at all times looks so."""
        maker: Any = self.record.makers.get(atom)
        name = maker and maker.primitive.name
        opened = name == "broadcast_in_dim" or (
            name in jaxprs.ELEMENTWISE and atom in self._of_theta
        )
        if opened and not any(map(self.of, maker.invars)):
            return self.applied(maker, 0, batching.along(maker, axis), table)
        return self.looked_up(atom, axis, table, atom in self._of_theta)

    def looked_up(self, atom: Any, axis: int, table: Table, of_theta: bool) -> Node:
        whole, index = self.whole(atom), filled(table)
        if is_still(index):
            return self.shared(self.picked(whole, axis, table))
        if of_theta:
            return self.picked(whole, axis, table)

        def rows(head: Now) -> Array:
            picked = take(head(whole), axis, index.ravel())
            shape = picked.shape[:axis] + index.shape + picked.shape[axis + 1 :]
            return jnp.moveaxis(picked.reshape(shape), axis, 0)

        return self.row(self.each_step(rows))

    def applied(self, equation: Any, output: int, rule: Any, table: Table) -> Node:
        pairs = zip(equation.invars, rule.axes, strict=True)
        operands = [self.pull(atom, axis, table) for atom, axis in pairs]
        changed = rule.changed(table.shape[1])
        return lambda now: jaxprs.apply(equation, [*map(now, operands)], **changed)[output]

    def whole(self, atom: Any) -> Node:
        self.atoms.append(atom)
        return lambda now: jaxprs.read(now.head.given, atom)

    def shared(self, node: Node) -> Node:
        """`node`, which reads nothing of a step, computed once for all."""
        self._once.append(node)
        return lambda now: now.head(node)

    def each_step(self, rows: Node) -> Node:
        """The rows of the recursion, from an array with one for each step."""
        return rows

    def row(self, rows: Node) -> Node:
        index = len(self.rows)
        self.rows.append(rows)
        return lambda now: now.row[index]

    def listed(self, array: np.ndarray) -> Node:
        """This step's row of `array`."""
        if is_still(array):
            return lambda _: array[0]
        array = array.astype(np.int32) if array.dtype.kind == "i" else array
        if (key := (array.dtype.kind, array.shape, array.tobytes())) not in self._planned:
            self._planned[key] = self.row(self.each_step(lambda _: jnp.asarray(array)))
        return self._planned[key]

    def picked(self, node: Node, axis: int, table: Table) -> Node:
        index = self.listed(filled(table))
        return lambda now: take(now(node), axis, now(index))

    def merged(self, parts: list[tuple[np.ndarray, Node]], axis: int) -> Node:
        """Each cell of a table from the part that flags it."""

        def either(old: Any, new: Any) -> tuple[np.ndarray, Node]:
            flags = self.listed(filled(np.where(new[0], 1, np.where(old[0], 0, -1))) > 0)

            def node(now: Now) -> Array:
                value = now(new[1])
                return jnp.where(
                    now(flags).reshape(-1, *[1] * (value.ndim - axis - 1)), value, now(old[1])
                )

            return old[0] | new[0], node

        return functools.reduce(either, parts)[1]


class Line:
    """A value that each step makes, and as many earlier ones as some step reads.

    It is `width` positions, stacked unless that is one. The state holds the latest apart.
    """

    def __init__(self, stream: Stream, make: Callable[[], Node], like: Any, width: int = 1) -> None:
        self._stream, self._make, self._width, self.lags = stream, make, width, 0
        self.shape, self.dtype = (width,) * (width > 1) + like.shape, like.dtype
        self._rest = like.shape
        self.start: Node = lambda _: jnp.ones(self.shape, self.dtype)  # safe in a logarithm
        # Another line that holds this one's first lags, and their places in it.
        self.held: tuple[Line, np.ndarray] | None = None
        stream.lines.append(self)

    @functools.cached_property
    def value(self) -> Node:
        return self._make()

    def keep(self, lags: int) -> None:
        if lags > (self.lags if self._stream.is_closed else self._stream.reach):
            raise CouplesTimes
        self.lags = max(self.lags, lags)

    def series(self, axis: int | None, steps: np.ndarray, slots: Any = 0) -> Series:
        """The array whose positions are made at these `steps`, in these `slots`."""

        def read(table: Table) -> Node:
            lags = np.arange(len(table))[:, None] - steps[table]
            if lags[table >= 0].min() < 0:
                raise CouplesTimes
            own = np.broadcast_to(slots, steps.shape)[table]
            node = self._read(np.where(table >= 0, lags * self._width + own, -1))
            return lambda now: now(node)[0] if axis is None else jnp.moveaxis(now(node), 0, axis)

        return Series(axis, steps, read)

    def _read(self, places: Table) -> Node:
        lags = places[places >= 0] // self._width
        held = len(self.held[1]) if self.held else 0
        self.keep(lags.max() - held)
        pieces: dict[int, Node] = {0: self.value, 1: self._from_other}  # by their first lag
        pieces |= {held + 1 + k: lambda now, k=k: now.given[self][k] for k in (0, 1)}
        first = max(lag for lag in pieces if lag <= lags.min())
        used = [node for lag, node in pieces.items() if first <= lag <= lags.max()]

        def history(now: Now) -> Array:
            return jnp.concatenate([jnp.reshape(now(node), (-1, *self._rest)) for node in used])

        return self._stream.picked(history, 0, np.maximum(places - first * self._width, -1))

    def _from_other(self, now: Now) -> Array:
        assert self.held is not None
        other, places = self.held
        return take(jnp.ravel(now.given[other][0]), 0, places.ravel()).reshape(-1, *self.shape)

    def state(self, now: Now) -> tuple[Array, ...]:
        """For the next step; at the head, for the first."""
        if now is now.head:
            earlier = [jnp.ones((self.lags - 1, *self.shape), self.dtype)] if self.lags > 1 else []
            return now(self.start), *earlier
        latest, *earlier = now.given[self]
        new = now(self._from_other)[-1] if self.held else now(self.value)
        return new, *(jnp.concatenate([latest[None], a[:-1]]) for a in earlier)


def filled(table: Table) -> Table:
    """Where a step asks for nothing, it gets what the first that does so asks for."""
    first = table[(table >= 0).argmax(0), np.arange(table.shape[1])]
    return np.where(table >= 0, table, np.maximum(first, 0))


def is_still(array: np.ndarray) -> bool:
    return bool((array == array[:1]).all())


def take(array: Any, axis: int, index: Any) -> Array:
    """By the plainest operation that does it."""
    array = jnp.asarray(array)
    if isinstance(index, np.ndarray):
        if (np.diff(index) == 1).all():
            return lax.slice_in_dim(array, int(index[0]), int(index[-1]) + 1, axis=axis)
        if (index == index[0]).all():
            return jnp.repeat(take(array, axis, index[:1]), len(index), axis)
        if len(runs := np.split(index, np.flatnonzero(np.diff(index) != 1) + 1)) <= _MOST_RUNS:
            return jnp.concatenate([take(array, axis, run) for run in runs], axis)
    elif len(index) == 1:
        return lax.dynamic_slice_in_dim(array, index[0], 1, axis, allow_negative_indices=False)
    place = (slice(None),) * axis + (index,)
    return array.at[place].get(mode="promise_in_bounds", wrap_negative_indices=False)
