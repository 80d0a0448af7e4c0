"""A whole loop as one GPU kernel, in which each lane of the `vmap`s around it is a thread.

XLA launches several kernels for each step of a loop, and a launch takes longer than the step.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu
from jax.extend.core import JaxprEqn

from pgjax._xla import jaxprs
from pgjax._xla.scalars import Scalars

_THREADS = 128  # of a warpgroup, which is Mosaic's unit
_LAYOUT = mosaic_gpu.Layout.WG_STRIDED((_THREADS,), vec_size=1)
_OPTIONS = mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Lane)


def threaded(scan: JaxprEqn, body: Scalars, operands: Sequence[Any]) -> list[Any]:
    """The results of `scan`, whose `body` has been written out."""

    @custom_vmap
    def in_lanes(*arrays: Any) -> list[Any]:
        return _launched(scan, body, arrays)

    @in_lanes.def_vmap
    def merged(size: int, mapped: Sequence[bool], *arrays: Any) -> tuple[list[Any], list[bool]]:
        pairs = zip(arrays, mapped, strict=True)
        whole = [a if flag else jnp.broadcast_to(a, (size, *a.shape)) for a, flag in pairs]
        made = in_lanes(*(lax.collapse(jnp.moveaxis(a, 0, -2), -2) for a in whole))
        split = [a.reshape(*a.shape[:-1], size, a.shape[-1] // size) for a in made]
        return [jnp.moveaxis(a, -2, 0) for a in split], [True] * len(made)

    return [a[..., 0] for a in in_lanes(*(jnp.asarray(a)[..., None] for a in operands))]


def _launched(scan: JaxprEqn, body: Scalars, arrays: Sequence[Any]) -> list[Any]:
    """Every array has a last axis of lanes. In memory it is (time, entry, lane), of numbers."""
    lanes, length = arrays[0].shape[-1], scan.params["length"]
    blocks, (constants, start, _) = -(-lanes // _THREADS), jaxprs.scan_operands(scan, arrays)
    fixed, carried = len(constants) + len(start), len(start)
    inputs, outputs = scan.params["jaxpr"].in_avals, scan.params["jaxpr"].out_avals

    def stored(aval: Any, times: int) -> jax.ShapeDtypeStruct:
        shape = times, max(aval.size, 1), blocks * _THREADS
        return jax.ShapeDtypeStruct(shape, jnp.int32 if aval.dtype == bool else aval.dtype)

    def packed(array: Any, aval: Any, times: int) -> Any:
        like, array = stored(aval, times), array.reshape(times, aval.size, lanes)
        widths = [(0, whole - own) for whole, own in zip(like.shape, array.shape, strict=True)]
        return jnp.pad(array.astype(like.dtype), widths)

    given = [packed(a, inputs[k], length if k >= fixed else 1) for k, a in enumerate(arrays)]
    types = [stored(aval, length if k >= carried else 1) for k, aval in enumerate(outputs)]
    kernel = partial(_kernel, scan, body)
    made = mosaic_gpu.kernel(
        kernel, out_type=types, grid=(blocks,), grid_names=("block",), compiler_params=_OPTIONS
    )(*given)
    return [
        a[:, : aval.size, :lanes].reshape(*var.aval.shape, lanes).astype(aval.dtype)  # pyright: ignore[reportAttributeAccessIssue]
        for a, aval, var in zip(made, outputs, scan.outvars, strict=True)
    ]


def _kernel(scan: JaxprEqn, body: Scalars, *refs: Any) -> None:
    closed, length = scan.params["jaxpr"], scan.params["length"]
    own = pallas.ds(lax.axis_index("block") * _THREADS, _THREADS)
    given = list(zip(refs, closed.in_avals, strict=False))
    constants, start, rows = map(_entries, jaxprs.scan_operands(scan, given))
    results = _entries(list(zip(refs[len(given) :], closed.out_avals, strict=True)))
    flags = [is_flag for *_, is_flag in (*constants, *start, *rows)]

    def time(count: Any) -> Any:
        return length - 1 - count if scan.params["reverse"] else count

    def load(entries: list[Any], t: Any) -> list[Any]:
        return [mosaic_gpu.layout_cast(ref[t, k, own], _LAYOUT) for ref, k, _ in entries]

    def store(entries: list[Any], t: Any, values: list[Any]) -> None:
        for (ref, k, _), value in zip(entries, values, strict=True):
            ref[t, k, own] = value

    def full(value: Any) -> Any:
        if value.dtype == bool:
            return full(np.int32(value)) > 0
        return mosaic_gpu.layout_cast(jnp.full(_THREADS, value), _LAYOUT)

    def step(count: Any, state: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        # The next row is asked for first, as it takes longer to arrive than a step does.
        following = load(rows, time(jnp.minimum(count + 1, length - 1)))
        values = zip([*fixed, *state[0], *state[1]], flags, strict=True)
        made = body([value > 0 if is_flag else value for value, is_flag in values], full)
        one, zero = full(np.int32(1)), full(np.int32(0))
        made = [lax.select(a, one, zero) if a.dtype == bool else a for a in made]
        store(results[len(start) :], time(count), made[len(start) :])
        return made[: len(start)], following

    fixed, first = load(constants, 0), (load(start, 0), load(rows, time(0)))
    last = lax.fori_loop(np.int32(0), np.int32(length), step, first)[0]
    store(results[: len(start)], 0, last)


def _entries(arrays: Sequence[tuple[Any, Any]]) -> list[tuple[Any, int, bool]]:
    """For each number: the array that holds it, its place there, and whether it is a boolean."""
    return [(ref, k, aval.dtype == bool) for ref, aval in arrays for k in range(aval.size)]
