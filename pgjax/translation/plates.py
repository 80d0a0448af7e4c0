"""A plate of independent individuals inside a scan, as a panel: each is a series of its own.

A site that they share, such as a year's effect, joins θ.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array, lax

from pgjax import trees
from pgjax._xla import jaxprs
from pgjax.model.program import Derived, Recursion, Starts
from pgjax.model.sites import StepSites
from pgjax.smc.feynman_kac import Theta
from pgjax.translation import slicing, terms
from pgjax.translation.one_step import OneStep, one_step
from pgjax.translation.recording import among, observe, read
from pgjax.translation.stream import CouplesTimes, Line, Node, Now, Stream, Table, filled
from pgjax.translation.unrolled import shapes_of
from pgjax.trees import Tree


class _Units(Stream):
    """A stream over units. What is `moving` differs between times, which are its first axis."""

    def __init__(self, record: OneStep, size: int, moving: set[Any], theta: list[Any]) -> None:
        super().__init__(record, size, theta, 0)
        self.moving, self._times = moving, record.layout.length

    def each_step(self, rows: Node) -> Node:
        return lambda head: jnp.repeat(head(rows), self._times, 0)

    def whole(self, atom: Any) -> Node:
        node = super().whole(atom)
        if atom not in self.moving:
            return node
        if atom in self._of_theta:
            return lambda now: trees.take(node(now), now.row[-1])
        return self.row(lambda head: lax.collapse(trees.repeat(node(head), self.length), 0, 2))

    def looked_up(self, atom: Any, axis: int, table: Table, of_theta: bool) -> Node:
        if atom not in self.moving:
            return super().looked_up(atom, axis, table, of_theta)
        whole, index = Stream.whole(self, atom), filled(table)

        def at(now: Now, times: Any, places: Any) -> Array:
            return jnp.moveaxis(whole(now), axis + 1, 1)[times, places]

        if of_theta:
            places = self.listed(index)
            return lambda now: jnp.moveaxis(at(now, now.row[-1], now(places)), 0, axis)
        times, every = np.tile(np.arange(self._times), self.length), index.repeat(self._times, 0)
        return self.row(lambda head: jnp.moveaxis(at(head, times[:, None], every), 1, axis + 1))


class _Plan:
    """Raises a `ValueError` unless the units are independent, given θ and the shared sites."""

    def __init__(self, record: OneStep) -> None:
        self.size = size = max((n for e in record.latent for _, n in e.plates), default=0)
        self.axes = {e.name: a for e in record.latent for a, n in e.plates if n == size}
        self.own = [entry for entry in record.latent if entry.name in self.axes]
        self.shared = [entry for entry in record.latent if entry.name not in self.axes]
        old, new, start = map(jax.tree.leaves, (record.carry, record.new, record.start))
        if size < 2 or any(among(e.inputs, record.downstream(record.holes)) for e in self.shared):
            raise CouplesTimes
        moving = record.downstream(record.holes)
        theta = [*record.inputs[1], *(entry.value for entry in self.shared)]
        carried: dict[int, Any] = {}  # the unit axis of each leaf of the carry that is random
        while True:
            self.stream = stream = _Units(record, size, moving, theta)
            self.sites = {e.name: self._site(e) for e in self.own}
            self.carry = {i: self._given(old[i], axis, i) for i, axis in carried.items()}
            for equation in record.equations:
                if among(equation.invars, stream.series):
                    found = slicing.follow(stream, equation, functools.partial(_known, record))
                    pairs = zip(equation.outvars, found, strict=True)
                    stream.series |= {var: series for var, series in pairs if series}
            grown = {i: series.axis for i, a in enumerate(new) if (series := stream.of(a))}
            if any(a is None or new[i].aval.shape[a] != size for i, a in grown.items()):
                raise CouplesTimes
            if grown.items() <= carried.items():
                break
            if any(carried.get(i, axis) != axis for i, axis in grown.items()):
                raise CouplesTimes
            carried |= grown
        units, names = np.arange(size)[:, None], {e.value: e.name for e in self.own}
        self.counters = [i for i in range(len(old)) if i not in carried]
        self.keys = {i: names[new[i]] if among([new[i]], names) else f"carry {i}" for i in carried}
        self.draws = {name: line.value for name, line in self.sites.items()}
        self.start, self.new = (
            {i: (stream.pull(atoms[i], axis, units), axis) for i, axis in carried.items()}
            for atoms in (start, new)
        )
        seen = [e for e in record.observed if among(jax.tree.leaves(e), stream.series)]
        self.factors = [entry for entry in record.observed if entry not in seen]
        stream.atoms += [entry.terms for entry in self.factors]
        # An observation of the new state alone comes after the step, where samplers look for it.
        others = [old[i] for i in carried] + [
            e.value for e in self.own if e.name not in self.keys.values()
        ]
        inside = record.downstream(others)
        self.inner, self.outer = [], []
        for entry in seen:
            nodes = terms.observed(stream, entry, lambda node: node)
            (self.inner if among(jax.tree.leaves(entry), inside) else self.outer).extend(nodes)

    def _line(self, var: Any, axis: int, make: Any) -> Line:
        shape = var.aval.shape[:axis] + var.aval.shape[axis + 1 :]
        line = Line(self.stream, make, jax.ShapeDtypeStruct(shape, var.aval.dtype))
        self.stream.series[var] = line.series(axis, np.arange(self.size))
        return line

    def _site(self, entry: Any) -> Line:
        axis, units = self.axes[entry.name], np.arange(self.size)[:, None]
        return self._line(entry.value, axis, lambda: terms.drawn(self.stream, entry, axis, units))

    def _given(self, var: Any, axis: int, index: int) -> Line:
        return self._line(var, axis, lambda: lambda now: now.given[index])


def _known(record: OneStep, atom: Any) -> Any:
    return record.known(atom, None)[0]


@functools.lru_cache(maxsize=32)
def plan_of(record: OneStep) -> _Plan:
    return _Plan(record)


@dataclass(frozen=True)
class Panel(Derived):
    size: int
    times: int
    axes: tuple[tuple[str, int], ...]  # of units, by site

    def __call__(self, data: list[Array]) -> Recursion:
        record = one_step(self.base, shapes_of(data), jnp.result_type(float))
        plan, given = plan_of(record), record.head(self.base, data)[1]
        head = plan.stream.head(self._whole(record, plan, given))
        for entry in plan.factors:
            total = jaxprs.read(head.given, entry.terms).sum()
            numpyro.factor(
                entry.name, total * (1 if among([entry.terms], plan.stream.moving) else self.times)
            )

        def step(carry: Tree, row: Tree) -> tuple[Tree, Tree]:
            now = Now(head, row, {})
            for i, (node, axis) in plan.start.items():
                now.given[i] = now(node).squeeze(axis) if carry is None else carry[plan.keys[i]]
            drawn = {name: now(node) for name, node in plan.draws.items()}
            for node in plan.inner:
                observe(now(node))
            new = {plan.keys[i]: now(node).squeeze(axis) for i, (node, axis) in plan.new.items()}
            return new | {name: drawn[name] for name in new if name in drawn}, drawn

        def seen(carry: Tree, row: Tree) -> None:
            now = Now(head, row)
            now.values |= {node: carry[name] for name, node in plan.draws.items() if name in carry}
            for node in plan.outer:
                observe(now(node))

        times = np.tile(np.arange(self.times, dtype=np.int32), self.size)
        rows = [*map(head, plan.stream.rows), jnp.asarray(times)]
        first, starts = lambda _, row: step(None, row), Starts.at(times == 0)
        return Recursion(rows, step, first=first, observe=seen, starts=starts)

    def _whole(self, record: OneStep, plan: _Plan, given: jaxprs.Environment) -> jaxprs.Environment:
        """What the units read. Leaves of the carry that follow from data alone run first."""
        moving = plan.stream.moving
        atoms = list(dict.fromkeys(plan.stream.atoms))
        old, new, start = (
            [jax.tree.leaves(tree)[i] for i in plan.counters]
            for tree in (record.carry, record.new, record.start)
        )
        rows, laws = jax.tree.leaves(record.rows), [entry.leaves for entry in plan.shared]
        still = [
            *(var for var in atoms if var not in moving),
            *start,
            *rows,
            *jax.tree.leaves(laws),
        ]
        values = record.computed(still, given)
        series = dict(zip(jax.tree.leaves(record.row), read(values, rows), strict=True))
        for entry in plan.shared:
            law = entry.rebuilt(read(values, entry.leaves))
            series[entry.value] = numpyro.sample(entry.name, law.expand_by((self.times,)))

        def at(atoms: list[Any], holes: Any, row: Any) -> list[Any]:
            found = record.computed(atoms, values | dict(zip(holes, row, strict=True)))
            return [jnp.asarray(a) for a in read(found, atoms)]

        def read_by(atoms: list[Any]) -> list[Any]:
            return [v for v in jaxprs.used_by(record.needs(atoms), atoms) if v in series]

        if old:
            holes = read_by(new)
            history = lax.scan(
                lambda carry, row: (at(new, old + holes, carry + row), carry),
                [jnp.asarray(a) for a in read(values, start)],
                [series[var] for var in holes],
                self.times,
            )[1]
            series |= dict(zip(old, history, strict=True))
        atoms = [var for var in atoms if var in moving]
        holes = read_by(atoms)
        each = jax.vmap(functools.partial(at, atoms, holes), axis_size=self.times)
        return values | dict(zip(atoms, each([series[var] for var in holes]), strict=True))

    def states(self, reports: Tree, inner: int = 1) -> Tree:
        """By time, with so many `inner` axes, such as particles, before those of each site."""
        return {
            name: jnp.moveaxis(
                reports[name].reshape(self.size, self.times, *reports[name].shape[1:]),
                0,
                1 + inner + axis,
            )
            for name, axis in self.axes
        }

    def outputs(self, data: list[Array], theta: Theta, reports: Tree) -> tuple[Theta, Tree]:
        record = one_step(self.base, shapes_of(data), jnp.result_type(float))
        recursion = StepSites(lambda name, _: theta[name]).run(self.base, data)
        sites = self.states(reports, 0) | {e.name: theta[e.name] for e in plan_of(record).shared}

        def step(carry: Tree, now: Tree) -> tuple[Tree, Tree]:
            new, report = StepSites(lambda name, _: now[0][name]).run(recursion.step, carry, now[1])
            return trees.cast(new, record.layout.carry), report

        start = trees.cast(recursion.start, record.layout.carry)
        return self.base.outputs(data, theta, lax.scan(step, start, (sites, recursion.rows))[1])

    def describe_time(self, index: int) -> str:
        return f"{self.base.describe_time(index % self.times)}, in unit {index // self.times}"
