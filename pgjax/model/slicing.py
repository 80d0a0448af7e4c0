"""Running code that was written for a whole series on one step of it.

A model that observes a scan's outputs afterwards does so for all times at once. Running that code
at every step would cost T², so its equations are run on arrays whose time axis has length 1.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax._xla import jaxprs
from pgjax._xla.jaxprs import Environment

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class CouplesTimes(ValueError):
    """An operation needs more than one step's outputs at once."""


class Timed(NamedTuple):
    """Which step each position along an array's `axis` depends on; -1 for none."""

    axis: int
    steps: np.ndarray


class Sliced(NamedTuple):
    """One step's share of an array."""

    value: Array  # of length 1 along the time axis
    timed: Timed | None  # None once that axis has been summed: the shares then add up to the whole


def shares(
    equations: Sequence[Any],
    whole: Environment,
    sliced: dict[Any, Sliced],
    step: Array,
    length: int,
) -> dict[Any, Sliced]:
    """Extend `sliced` through `equations`, at `step` of `length`.

    `whole` holds every array in full, computed from placeholder outputs. It is right wherever it
    does not depend on them.
    """
    sliced = dict(sliced)
    for equation in equations:
        parts = [sliced.get(a) if jaxprs.variables([a]) else None for a in equation.invars]
        if any(part is not None for part in parts):
            operands = [jaxprs.read(whole, atom) for atom in equation.invars]
            results = _Rule(equation, operands, parts, step, length).results()
            sliced.update({v: r for v, r in zip(equation.outvars, results, strict=True) if r})
    return sliced


def total(part: Sliced, whole: Array, step: Array, length: int) -> Array:
    """This step's share of the sum of an array. What depends on no step goes to the first."""
    return jnp.sum(part.value if part.timed is None else _summed(part, whole, step, length))


def _summed(part: Sliced, whole: Array, step: Array, length: int) -> Array:
    assert part.timed is not None
    axis, steps = part.timed
    share = part.value
    if (steps >= 0).sum() < length:
        share = jnp.where(jnp.asarray(np.isin(np.arange(length), steps))[step], share, 0)
    if (steps < 0).any():
        rest = jnp.take(whole, np.flatnonzero(steps < 0), axis).sum(axis, keepdims=True)
        share = share + jnp.where(step == 0, rest, 0)
    return share


class _Rule:
    """One equation, some of whose operands depend on the steps."""

    def __init__(
        self, equation: Any, wholes: list[Any], parts: list[Sliced | None], step: Array, length: int
    ) -> None:
        self.equation, self.name, self.params = equation, equation.primitive.name, equation.params
        self.wholes, self.parts, self.step, self.length = wholes, parts, step, length
        self.index, self.part = next((i, p) for i, p in enumerate(parts) if p is not None)

    def results(self) -> list[Sliced | None]:
        if self.name in _CALLS:
            return self._call(self.params[_CALLS[self.name]])
        if any(part is not None and part.timed is None for part in self.parts):
            return [self._linear()]
        assert self.part.timed is not None
        kind = "elementwise" if self.name in jaxprs.ELEMENTWISE else self.name
        kind = "reduce" if kind.startswith(("reduce_", "argm")) and "axes" in self.params else kind
        kind = "along" if kind.startswith("cum") or kind in ("split", "unstack") else kind
        result = getattr(self, f"_{kind}", self._refuse)(*self.part.timed)
        return result if isinstance(result, list) else [result]

    def _refuse(self, *_: Any) -> Any:
        raise CouplesTimes(self.name)

    def _run(self, operands: list[Any], axis: int, steps: np.ndarray, **changed: Any) -> Any:
        results = jaxprs.apply(self.equation, operands, **changed)
        return [Sliced(value, Timed(axis, steps)) for value in results]

    def _aligned(self, axes: Sequence[int | None], steps: np.ndarray) -> list[Any]:
        """Every operand at this step, given the time axis of each, or None if it has none."""
        positions = np.zeros(self.length, int)
        positions[steps[steps >= 0]] = np.flatnonzero(steps >= 0)
        in_order = np.array_equal(positions, np.arange(self.length))
        position = self.step if in_order else jnp.asarray(positions)[self.step]
        operands = []
        for whole, part, axis in zip(self.wholes, self.parts, axes, strict=True):
            if part is not None:
                if (
                    part.timed is None
                    or part.timed.axis != axis
                    or (part.timed.steps != steps).any()
                ):
                    self._refuse()
                operands.append(part.value)
            elif axis is None or np.ndim(whole) == 0 or whole.shape[axis] == 1:
                operands.append(whole)
            else:
                operands.append(lax.dynamic_slice_in_dim(whole, position, 1, axis))
        return operands

    def _first_only(self, axis: int, steps: np.ndarray) -> list[Any]:
        return self._aligned([axis] + [None] * (len(self.parts) - 1), steps)

    def _call(self, closed: Any) -> list[Sliced | None]:
        inner = closed.jaxpr
        given = zip([*inner.constvars, *inner.invars], [*closed.consts, *self.wholes], strict=True)
        sliced = {v: part for v, part in zip(inner.invars, self.parts, strict=True) if part}
        equations = jaxprs.needed_for(inner.outvars, inner.eqns)
        sliced = shares(
            equations, jaxprs.run(equations, dict(given)), sliced, self.step, self.length
        )
        return [sliced.get(atom) if jaxprs.variables([atom]) else None for atom in inner.outvars]

    def _linear(self) -> Sliced:
        """A sum over time can only be scaled, added to and summed further."""
        if any(part is not None and part.timed is not None for part in self.parts):
            self._refuse()
        additive = self.name in ("add", "sub")
        varying = [i for i, part in enumerate(self.parts) if part is not None]
        scaling = (self.name == "mul" and len(varying) == 1) or (
            self.name == "div" and varying == [0]
        )
        plain = self.name in ("neg", "reduce_sum", "reshape", "squeeze", "broadcast_in_dim")
        floating = jnp.issubdtype(self.params.get("new_dtype", int), jnp.floating)
        if not (additive or scaling or plain or floating):
            self._refuse()
        operands = [
            part.value if part else jnp.where(self.step == 0, whole, 0) if additive else whole
            for part, whole in zip(self.parts, self.wholes, strict=True)
        ]
        return Sliced(jaxprs.apply(self.equation, operands)[0], None)

    def _elementwise(self, axis: int, steps: np.ndarray) -> Any:
        if self.equation.outvars[0].aval.shape[axis] != len(steps):
            self._refuse()
        return self._run(self._aligned([axis] * len(self.parts), steps), axis, steps)

    def _reduce(self, axis: int, steps: np.ndarray) -> Any:
        axes = self.params["axes"]
        if axis not in axes:
            return self._run([self.part.value], axis - sum(a < axis for a in axes), steps)
        if self.name != "reduce_sum":
            self._refuse()
        share = _summed(self.part, self.wholes[0], self.step, self.length)
        return Sliced(jaxprs.apply(self.equation, [share])[0], None)

    def _along(self, axis: int, steps: np.ndarray) -> Any:
        other = self.params["axis"]
        if other == axis:
            self._refuse()
        return self._run([self.part.value], axis - (self.name == "unstack" and other < axis), steps)

    def _broadcast_in_dim(self, axis: int, steps: np.ndarray) -> Any:
        new, shape = self.params["broadcast_dimensions"][axis], self.params["shape"]
        if shape[new] != len(steps):
            self._refuse()
        return self._run([self.part.value], new, steps, shape=_with(shape, new, 1))

    def _transpose(self, axis: int, steps: np.ndarray) -> Any:
        return self._run([self.part.value], self.params["permutation"].index(axis), steps)

    def _reshape(self, axis: int, steps: np.ndarray) -> Any:
        before, shape = math.prod(self.wholes[0].shape[:axis]), self.equation.outvars[0].aval.shape
        for new, size in enumerate(shape):
            if (
                size == len(steps)
                and math.prod(shape[:new]) == before
                and (self.name == "squeeze" or not self.params["dimensions"])
            ):
                return Sliced(self.part.value.reshape(_with(shape, new, 1)), Timed(new, steps))
        if len(steps) == 1:  # one step's output on its own, as in x[-1]
            share = _summed(self.part, self.wholes[0], self.step, self.length)
            return Sliced(share.reshape(shape), None)
        return self._refuse()

    _squeeze = _reshape

    def _slice(self, axis: int, steps: np.ndarray) -> Any:
        start, limit = self.params["start_indices"], self.params["limit_indices"]
        strides = self.params["strides"] or (1,) * len(start)
        kept = steps[start[axis] : limit[axis] : strides[axis]]
        changed = {"start_indices": _with(start, axis, 0), "limit_indices": _with(limit, axis, 1)}
        return self._run([self.part.value], axis, kept, **changed) if (kept >= 0).any() else None

    def _dynamic_slice(self, axis: int, steps: np.ndarray) -> Any:
        sizes = self.params["slice_sizes"]
        if sizes[axis] != len(steps):
            self._refuse()
        return self._run(
            self._first_only(axis, steps), axis, steps, slice_sizes=_with(sizes, axis, 1)
        )

    def _concatenate(self, axis: int, steps: np.ndarray) -> Any:
        if self.params["dimension"] != axis:
            return self._elementwise(axis, steps)
        if sum(part is not None for part in self.parts) > 1:
            self._refuse()
        pieces = [np.full(whole.shape[axis], -1) for whole in self.wholes]
        pieces[self.index] = steps
        return Sliced(self.part.value, Timed(axis, np.concatenate(pieces)))

    def _stack(self, axis: int, steps: np.ndarray) -> Any:
        new = axis + (self.params["axis"] <= axis)
        return self._run(self._aligned([axis] * len(self.parts), steps), new, steps)

    def _dot_general(self, axis: int, steps: np.ndarray) -> Any:
        (summed, batch), side = self.params["dimension_numbers"], self.index
        if axis in summed[side]:
            self._refuse()
        if axis in batch[side]:
            new = batch[side].index(axis)
            return self._run(self._aligned([batch[0][new], batch[1][new]], steps), new, steps)
        free = [
            (s, a)
            for s in range(2)
            for a in range(self.wholes[s].ndim)
            if a not in (*summed[s], *batch[s])
        ]
        operands = self._aligned([axis if s == side else None for s in range(2)], steps)
        return self._run(operands, len(batch[0]) + free.index((side, axis)), steps)

    def _gather(self, axis: int, steps: np.ndarray) -> Any:
        numbers, sizes = self.params["dimension_numbers"], self.params["slice_sizes"]
        if self.index == 0:  # a look-up in each step's output, as in x[:, columns]
            if sizes[axis] != len(steps) or axis in (
                *numbers.start_index_map,
                *numbers.collapsed_slice_dims,
            ):
                self._refuse()
            dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            new = numbers.offset_dims[axis - sum(a < axis for a in dropped)]
            changed = {"slice_sizes": _with(sizes, axis, 1)}
            return self._run(self._first_only(axis, steps), new, steps, **changed)
        # A look-up by each step's output, as in means[regime].
        paired = dict(
            zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        )
        batch = [
            a for a in range(self.equation.outvars[0].aval.ndim) if a not in numbers.offset_dims
        ]
        if axis >= len(batch):
            self._refuse()
        return self._run(self._aligned([paired.get(axis), axis], steps), batch[axis], steps)


def _with(values: Sequence[int], index: int, value: int) -> tuple[int, ...]:
    return (*values[:index], value, *values[index + 1 :])
