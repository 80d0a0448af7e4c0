"""Rewriting a recorded model so that fewer kinds of equation read its latent values."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax import trees
from pgjax._xla import jaxprs
from pgjax.translation.batching import ELEMENTWISE
from pgjax.translation.recording import among, read

_UPDATES = {"scatter-add": (jnp.add, 0), "scatter-mul": (jnp.multiply, 1)}


def normal_form(graph: jaxprs.Graph, holes: list[Any]) -> jaxprs.Rewrite:
    latent = jaxprs.downstream(holes, graph.equations)

    def rewrite(equation: Any, values: jaxprs.Environment) -> list[Any] | None:
        name, operands = equation.primitive.name, read(values, list(equation.invars))
        if not among(equation.invars, latent):
            return None
        if name == "custom_jvp_call":
            return _opened(equation, operands)
        if name in _UPDATES:
            return _updated(equation, *operands)
        if name == "conv_general_dilated":
            return _windows(*operands, **equation.params)
        if jaxprs.is_scan(equation) and not equation.params["reverse"]:
            return _split_loop(equation, operands, [among([a], latent) for a in equation.invars])
        return None

    return rewrite


def _opened(equation: Any, operands: list[Any]) -> list[Any] | None:
    """A plain formula, such as a softplus, has a derivative without its own rule."""

    def inner(equation: Any, values: jaxprs.Environment) -> list[Any] | None:
        is_call = equation.primitive.name == "custom_jvp_call"
        return _opened(equation, read(values, list(equation.invars))) if is_call else None

    closed, plain = equation.params["call_jaxpr"], ELEMENTWISE | jaxprs.CHEAP
    if any(e.primitive.name not in plain for e in jaxprs.nested(closed.jaxpr.eqns)):
        return None
    return jaxprs.call(closed, operands, inner)


def _updated(equation: Any, array: Array, places: Array, updates: Array) -> list[Any]:
    """`array.at[places].add(updates)`, as a sum with zeros among which the updates stand."""
    (combine, neutral), params = _UPDATES[equation.primitive.name], equation.params
    blank = jnp.full_like(array, neutral)
    if not params["unique_indices"]:
        return [combine(array, jaxprs.apply(equation, [blank, places, updates])[0])]
    numbers, mode = params["dimension_numbers"], params["mode"]
    return [combine(array, lax.scatter(blank, places, updates, numbers, mode=mode))]


def _windows(signal: Array, kernel: Array, **params: Any) -> list[Any] | None:
    """A convolution along one axis, as a product with the signal's moving windows."""
    groups = params["feature_group_count"], params["batch_group_count"]
    dilations = *params["lhs_dilation"], *params["rhs_dilation"]
    if signal.ndim != 3 or set(groups + dilations) != {1}:
        return None
    own, other, result = params["dimension_numbers"]
    signal, kernel = jnp.transpose(signal, own), jnp.transpose(kernel, other)
    padded = lax.pad(signal, signal.dtype.type(0), [(0, 0, 0)] * 2 + [(*params["padding"][0], 0)])
    width = kernel.shape[2]
    starts = np.arange(0, padded.shape[2] - width + 1, params["window_strides"][0])
    windows = padded[:, None, :, starts[:, None] + np.arange(width)]
    return [jnp.transpose((windows * kernel[:, :, None]).sum((2, 4)), np.argsort(result).tolist())]


def _split_loop(scan: Any, operands: list[Any], is_latent: list[bool]) -> list[Any] | None:
    """Counters run in a loop of their own, and what is looked up by them becomes a row."""
    consts, start, rows = jaxprs.scan_operands(scan, operands)
    length, count = scan.params["length"], len(start)
    body = jaxprs.flat_trace(
        lambda *each: jaxprs.call(scan.params["jaxpr"], jax.tree.leaves(each), lambda *_: None),
        consts,
        start,
        trees.row_shapes(rows),
    )
    fixed, carry, row = body.inputs
    sources = {var for var, flag in zip(fixed + carry + row, is_latent, strict=True) if flag}
    while True:
        latent = jaxprs.downstream(sources, body.equations)
        grown = {var for var, new in zip(carry, body.outputs, strict=False) if among([new], latent)}
        if grown <= sources:
            break
        sources |= grown
    moving = jaxprs.downstream(carry + row, body.equations)
    counters = [i for i in range(count) if carry[i] not in latent]
    lookups = [
        e
        for e in body.equations
        if e.primitive.name in ("dynamic_slice", "gather")
        and among(e.invars[:1], latent - moving)
        and among(e.invars[1:], moving)
        and not among(e.invars[1:], latent)
    ]
    if not (counters or lookups):
        return None
    still = [e for e in body.equations if not among(e.invars, moving)]
    given = jaxprs.run(still, body.constants | dict(zip(fixed, consts, strict=True)))
    rest = [e for e in body.equations if among(e.invars, moving) and e not in lookups]

    def loop(kept: list[int], inputs: list[Any], rows: list[Any], outputs: Any) -> Any:
        new = [body.outputs[i] for i in kept]
        equations = jaxprs.needed_for(jax.tree.leaves((new, outputs)), rest)

        def step(old: list[Any], now: list[Any]) -> Any:
            pairs = zip([*(carry[i] for i in kept), *inputs], old + now, strict=True)
            return read(jaxprs.run(equations, given | dict(pairs)), (new, outputs))

        return lax.scan(step, [start[i] for i in kept], rows, length)

    free, own = [k for k, var in enumerate(row) if var not in latent], [carry[i] for i in counters]
    indices = [list(e.invars[1:]) for e in lookups]
    ends, (counts, indices) = loop(
        counters, [row[k] for k in free], [rows[k] for k in free], (own, indices)
    )
    found = [
        jax.vmap(lambda *index, e=e: jaxprs.apply(e, [read(given, e.invars[0]), *index])[0])(*index)
        for e, index in zip(lookups, indices, strict=True)
    ]
    others = [i for i in range(count) if i not in counters]
    inputs = [*row, *own, *(e.outvars[0] for e in lookups)]
    last, outputs = loop(others, inputs, [*rows, *counts, *found], body.outputs[count:])
    by_place = dict(zip(counters + others, ends + last, strict=True))
    return [*(by_place[i] for i in range(count)), *outputs]
