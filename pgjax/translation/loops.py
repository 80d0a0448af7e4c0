"""Scans and cumulative sums along time, whose carry becomes part of the state."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax._xla import jaxprs
from pgjax.translation.registers import Registers, shift_registers
from pgjax.translation.stream import CouplesTimes, Line, Node, Now, Series, Stream, Table

Body = Callable[[Now, list[Array], list[Array]], tuple[list[Array], list[Array]]]
_MOST_PASSES = 32  # of a loop in one step
_CUMULATIVE = {"cumsum": (jnp.add, 0), "cumprod": (jnp.multiply, 1)}


def passes_of(stream: Stream, equation: Any) -> int:
    """Zero unless it is a loop whose rows depend on the path."""
    if equation.primitive.name in _CUMULATIVE:
        return equation.invars[0].aval.shape[equation.params["axis"]]
    rows = jaxprs.scan_operands(equation, equation.invars)[2] if jaxprs.is_scan(equation) else []
    return equation.params["length"] if any(map(stream.of, rows)) else 0


def loop_of(stream: Stream, equation: Any) -> "Loop | None":
    """None unless it runs forwards along time, with few passes for each step."""
    name, params = equation.primitive.name, equation.params
    results = [var.aval for var in equation.outvars]
    if params.get("reverse"):
        return None
    if name in _CUMULATIVE:
        (combine, neutral), axis = _CUMULATIVE[name], params["axis"]
        start, rows, carried, results = [neutral], equation.invars, {0: 0}, results * 2
        registers = {}
        results[0] = _without(results[0], axis)

        def body(now: Now, carry: list[Array], row: list[Array]) -> Any:
            return ([combine(carry[0], row[0])],) * 2

    elif jaxprs.is_scan(equation):
        (consts, start, rows), axis = jaxprs.scan_operands(equation, equation.invars), 0
        if any(map(stream.of, consts)):
            return None
        atoms, count = params["jaxpr"].jaxpr.outvars, len(start)
        pairs = ((k, i) for k in range(len(atoms) - count) for i in range(count))
        carried = {k: i for k, i in pairs if atoms[count + k] is atoms[i]}
        registers = shift_registers(equation)
        fixed = [stream.pull(atom, None, stream.at(0)) for atom in consts]

        def body(now: Now, carry: list[Array], row: list[Array]) -> Any:
            made = jaxprs.call(params["jaxpr"], [*map(now, fixed), *carry, *row], lambda *_: None)
            return [*map(jnp.asarray, made[:count])], [*map(jnp.asarray, made[count:])]

    else:
        return None
    if not any((series := stream.of(atom)) and series.axis == axis for atom in rows):
        return None
    size = rows[0].aval.shape[axis]
    steps = np.max([stream.steps_along(a, axis, size) for a in rows], 0)
    steps = np.maximum.accumulate(np.maximum(steps, max(_step_of(stream, a) for a in [0, *start])))
    if np.bincount(steps[steps >= 0]).max() > min(_MOST_PASSES, max(size // 2, 1)):
        return None
    return Loop(stream, body, start, rows, axis, steps, results, carried, registers)


def _step_of(stream: Stream, start: Any) -> int:
    return -1 if isinstance(start, int) else int(stream.steps_along(start, None, 1)[0])


def _without(like: Any, axis: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape[:axis] + like.shape[axis + 1 :], like.dtype)


class Loop:
    """Pass j runs at `steps[j]`, or before all steps if that is -1.

    At a step with no pass, before its first or after its last, it runs on idle values. That keeps
    each step alike, and nothing reads what it then makes.
    """

    def __init__(
        self,
        stream: Stream,
        body: Body,
        start: list[Any],
        rows: list[Any],
        axis: int,
        steps: np.ndarray,
        results: list[Any],
        carried: dict[int, int],
        registers: Registers,
        *,
        draws: bool = False,
    ) -> None:
        """`start` holds atoms or whole numbers, and `results` the last carry and the outputs."""
        self._stream, self._body, self._rows, self._axis = stream, body, rows, axis
        self._start, self._steps, self.table = start, steps, stream.table(steps)
        self._early, self._first = int(np.sum(steps < 0)), int(steps[steps >= 0][0])
        self._begins = [None if isinstance(atom, int) else stream.of(atom) for atom in start]
        width, count = self.table.shape[1], len(start)
        self.carry = [self._line(0, i, like, 1) for i, like in enumerate(results[:count])]
        slots = np.zeros(len(steps), int)
        slots[self.table[self.table >= 0]] = np.nonzero(self.table >= 0)[1]
        self.last = [line.series(None, steps[-1:]) for line in self.carry]
        self.outputs = []
        for k, like in enumerate(results[count:]):
            is_carry = width == 1 and k in carried
            line = (
                self.carry[carried[k]]
                if is_carry
                else self._line(1, k, _without(like, axis), width)
            )
            if not is_carry and k in registers and (np.diff(steps[self._early :]) == 1).all():
                line.held = self.carry[registers[k][0]], registers[k][1]
            self.outputs.append(self._with_early(line.series(axis, steps, slots), k))
        # A start that is drawn one step ahead is that step's state, and is read from there.
        self._ahead = [
            bool(own and own.axis is None and own.steps[0] == self._first - 1 and not draws)
            for own in self._begins
        ]
        for atom, line, is_ahead in zip(start, self.carry, self._ahead, strict=True):
            if is_ahead:
                stream.series[atom] = line.series(None, np.array([self._first - 1]))

    def _line(self, part: int, index: int, like: Any, width: int) -> Line:
        def make() -> Node:
            step = self.step
            return lambda now: now(step)[part][index]

        return Line(self._stream, make, like, width)

    def _with_early(self, series: Series, output: int) -> Series:
        def read(table: Table) -> Node:
            early, parts = (table >= 0) & (table < self._early), []
            if (late := table >= self._early).any():
                parts.append((late, series.read(np.where(late, table, -1))))
            if early.any():
                before, axis = self._before, self._axis

                def made(now: Now) -> Array:
                    return jnp.moveaxis(now(before)[1][output], 0, axis)

                parts.append((early, self._stream.picked(made, axis, np.where(early, table, -1))))
            return self._stream.merged(parts, self._axis)

        return series._replace(read=read)

    def _given_start(self, index: int) -> Node:
        atom, line = self._start[index], self.carry[index]
        if isinstance(atom, int):
            return lambda _: jnp.full(line.shape, atom, line.dtype)
        if self._ahead[index]:
            return self._begins[index].read(self._stream.at(self._first - 1))  # pyright: ignore[reportOptionalMemberAccess]
        return self._stream.pull(atom, None, self._stream.at(self._first))

    @functools.cached_property
    def _before(self) -> Node:
        """The passes that depend on no step."""
        stream, start = self._stream, [*map(self._given_start, range(len(self._start)))]
        table = stream.at(0, np.arange(self._early))
        rows = [stream.pull(atom, self._axis, table) for atom in self._rows]

        def node(head: Now) -> Any:
            inputs = [jnp.moveaxis(head(row), self._axis, 0) for row in rows]
            first = [jnp.asarray(head(a), b.dtype) for a, b in zip(start, self.carry, strict=True)]
            self._body(head, first, [a[0] for a in inputs])  # what it reads is found outside a loop
            return lax.scan(functools.partial(self._body, head), first, inputs)

        return stream.shared(node)

    @functools.cached_property
    def step(self) -> Node:
        """The carry after this step's passes, and their outputs."""
        stream, table, first = self._stream, self.table, self._first
        times = np.arange(stream.length)
        if stream.is_closed:
            raise CouplesTimes
        start = [*map(self._given_start, range(len(self._start)))]
        if self._early:
            before = self._before
            start = [lambda now, i=i: now(before)[0][i] for i in range(len(start))]
        resets: dict[int, Node] = {}
        for i, line in enumerate(self.carry):
            line.keep(1)
            if not self._begins[i]:
                line.start = start[i]
            if (first or self._begins[i]) and not self._ahead[i]:
                resets[i] = stream.listed(times <= first)
        is_ahead = stream.listed(times == first - 1) if any(self._ahead) else None
        rows = [stream.pull(atom, self._axis, table) for atom in self._rows]
        runs = (table >= 0) | ((times < first) | (times > self._steps[-1]))[:, None]
        skips = [None if own.all() else stream.listed(~own) for own in runs.T]

        def node(now: Now) -> Any:
            carry, outputs = [now.given[line][0] for line in self.carry], []
            for i, flag in resets.items():
                carry[i] = jnp.where(now(flag), now(start[i]), carry[i])
            for k, skip in enumerate(skips):
                row = [lax.index_in_dim(now(a), k, self._axis, keepdims=False) for a in rows]
                new, made = self._body(now, carry, row)
                carry = (
                    jax.tree.map(functools.partial(jnp.where, now(skip)), carry, new)
                    if skip
                    else new
                )
                outputs.append(made)
            if is_ahead is not None:
                pairs = zip(self._ahead, start, carry, strict=True)
                carry = [jnp.where(now(is_ahead), now(a), b) if own else b for own, a, b in pairs]
            stacked = [jnp.stack(each) for each in zip(*outputs, strict=True)]
            return carry, outputs[0] if len(outputs) == 1 else stacked

        return node
