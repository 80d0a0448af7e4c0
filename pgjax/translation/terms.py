"""Each step's part of a site that was written for all steps at once."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from pgjax._xla import jaxprs
from pgjax.model.sites import Site
from pgjax.translation.recording import Entry
from pgjax.translation.stream import Node, Now, Stream, Table

_PLAIN = "neg reduce_sum reshape squeeze broadcast_in_dim convert_element_type".split()


def time_axis(stream: Stream, entry: Entry) -> int | None:
    """That of a site whose arrays depend on the path, among its independent parts."""
    found = (stream.of(atom) for atom in entry.batch.values())
    axes = [s.axis for s in found if s and s.axis is not None and s.axis < entry.rank]
    return max(axes, key=lambda axis: entry.value.aval.shape[axis], default=None)


def drawn(stream: Stream, entry: Entry, axis: int, table: Table) -> Node:
    """A latent site, of which each step draws one position."""
    if entry.family is None and not entry.is_alike:
        raise ValueError(
            f"The law of {entry.name!r} differs between times in a way that pgjax cannot take "
            "apart. Draw it inside NumPyro's scan."
        )
    own = {n: stream.pull(a, axis, table) for n, a in entry.batch.items() if n != "value"}
    leaves = [] if entry.family else [stream.pull(atom, None, table) for atom in entry.leaves]
    shape = entry.value.aval.shape[:axis] + entry.value.aval.shape[axis + 1 :]

    def node(now: Now) -> Any:
        batch = {name: now(part).squeeze(axis) for name, part in own.items()}
        batch |= {} if entry.family else {"leaves": [*map(now, leaves)]}
        return numpyro.sample(entry.name, entry.law(batch, shape))

    return node


def observed(stream: Stream, entry: Entry, early: Any) -> list[Node]:
    """Nodes that give a `Site`. `early` wraps that of the parts which depend on no step."""
    if entry.family is None:
        share = _total(stream, entry.terms)
        return [lambda now: _factor(entry.name, now(share))]
    axis = time_axis(stream, entry)
    size = 1 if axis is None else entry.value.aval.shape[axis]
    steps = np.max([stream.steps_along(atom, axis, size) for atom in entry.batch.values()], 0)
    sites = [_parts(stream, entry, axis, stream.table(steps), True)] if steps.max() >= 0 else []
    if steps.min() < 0:
        site = _parts(stream, entry, axis, stream.at(0, np.flatnonzero(steps < 0)), False)
        total = _at(stream, 0, early(lambda now: now(site).log_densities().sum()))
        sites.append(lambda now: _factor(f"{entry.name} at first", now(total)))
    return sites


def _factor(name: str, value: Array) -> Site:
    return Site(name, dist.Unit(value), jnp.zeros(0))


def _parts(stream: Stream, entry: Entry, axis: int | None, table: Table, masked: bool) -> Node:
    own = {name: stream.pull(atom, axis, table) for name, atom in entry.batch.items()}
    flags = stream.listed(table >= 0) if masked and (table < 0).any() else None

    def node(now: Now) -> Site:
        batch = {name: jnp.asarray(now(part)) for name, part in own.items()}
        if flags is not None:
            rest = [1] * (batch["value"].ndim - (-1 if axis is None else axis) - 1)
            asked = now(flags).reshape(*[-1] * (axis is not None), *rest)
            batch["present"] = jnp.broadcast_to(
                asked & batch.get("present", True), batch["value"].shape
            )
        if axis is not None and table.shape[1] == 1:
            batch = {name: part.squeeze(axis) for name, part in batch.items()}
        law = entry.law(batch, batch["value"].shape)
        return Site(entry.name, law, batch["value"], batch.get("present"), batch.get("power"))

    return node


def _at(stream: Stream, step: int, node: Node) -> Node:
    """Zero at the other steps."""
    flag = stream.listed(np.arange(stream.length) == step)
    return lambda now: jnp.where(now(flag), now(node), 0)


def _total(stream: Stream, atom: Any) -> Node:
    share = _share(stream, atom)
    return lambda now: now(share).sum()


def _share(stream: Stream, atom: Any) -> Node:
    """Over all steps, these add up to `atom`, summed along its time axis if it has one."""
    series = stream.of(atom)
    if series is None:
        return _at(stream, 0, stream.pull(atom, None, stream.at(0)))
    if (axis := series.axis) is None:
        try:
            return _linear(stream, stream.record.makers.get(atom))
        except LookupError:
            step = series.steps[0]
            return _at(stream, step, stream.pull(atom, None, stream.at(step)))
    tables = [stream.table(series.steps), stream.at(0, np.flatnonzero(series.steps < 0))]
    parts = [(stream.listed(t >= 0), stream.pull(atom, axis, t)) for t in tables if t.size]
    shape = -1, *[1] * (atom.aval.ndim - axis - 1)
    return lambda now: sum(
        jnp.where(now(flags).reshape(shape), now(part), 0).sum(axis, keepdims=True)
        for flags, part in parts
    )


def _linear(stream: Stream, equation: Any) -> Node:
    """A sum over time can be scaled, added to and summed further, share by share."""
    if equation is None or not jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating):
        raise LookupError
    name, found = equation.primitive.name, [*map(stream.of, equation.invars)]
    timed = [series.axis for series in found if series and series.axis is not None]
    if timed and not (name == "reduce_sum" and timed[0] in equation.params["axes"]):
        raise LookupError
    scales = (name == "mul" and not all(found)) or (name == "div" and not found[1])
    if not (scales or name in ("add", "sub", *_PLAIN)):
        raise LookupError
    everywhere = np.zeros((stream.length, 1), int)
    operands = [
        stream.pull(atom, None, everywhere) if scales and not own else _share(stream, atom)
        for atom, own in zip(equation.invars, found, strict=True)
    ]
    kinds = [atom.aval.dtype for atom in equation.invars]
    return lambda now: jaxprs.apply(
        equation, [jnp.asarray(now(a), kind) for a, kind in zip(operands, kinds, strict=True)]
    )[0]
