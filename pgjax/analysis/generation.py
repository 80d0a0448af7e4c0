"""Running a `StateSpaceModel` forwards, with its own draws of y fed back as `past`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax import trees
from pgjax._xla.compiler import compiled
from pgjax._xla.fingerprints import fingerprint
from pgjax._xla.tracing import indexes_out_of_range
from pgjax.distributions.draws import placeholder
from pgjax.distributions.validity import Law
from pgjax.model.functions import Functions, Moment
from pgjax.model.identity import Reader
from pgjax.model.numbers import Numbers, Table, numbers_in
from pgjax.model.simulator import Running, idle_key
from pgjax.model.sites import Sites
from pgjax.model.state_space import StateSpaceModel
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import Tree

# Whether each series starts from `initial`, goes on from a given state, or has all states given.
Mode = Literal["start", "continue", "hold"]


class Schedule(NamedTuple):
    """The rows to draw, stacked unit by unit."""

    t: Any
    unit: Any
    inputs: Tree
    is_first: Any
    past: Tree  # for each unit, the observations before its first row, newest first

    def moment(self, row: Any) -> Moment:
        t, unit, inputs = trees.take(self[:3], row)
        return Moment(t, unit, inputs, trees.take(self.past, unit))


class Generated(NamedTuple):
    """With leading axes (draw, row); θ has only the first."""

    theta: Theta  # with its deterministic values
    states: Tree
    y: Tree
    valid: Any  # false from the row on at which a series overflowed or got invalid arguments
    sites: Theta  # the latent sites of `initial` and `transition`


@dataclass(frozen=True, eq=False)
class Generator(trees.Node):
    """A model as it reads now. Those that differ only in their `numbers` share compiled code."""

    numbers: Table
    source: "_Source"
    static = ("source",)

    def functions(self) -> Functions:
        source = self.source
        return Functions(source.model, Numbers(source.numbers, self.numbers, source.rows))


@dataclass(frozen=True)
class _Source:
    model: StateSpaceModel = field(compare=False)
    numbers: Table = field(compare=False)
    rows: int = field(compare=False)
    reading: str = ""


def generator(model: StateSpaceModel, schedule: Schedule) -> Generator:
    def draw(make: Callable[[], Functions], schedule: Schedule) -> Tree:
        found, now = [], schedule.moment(0)
        functions, x = Reader(found).read(make), outline(make, schedule)[1]
        found.append(Reader(found).read(functions.initial, now))
        found.append(Reader(found).read(functions.transition, x, now))
        laws = Sites(_blank).run(functions.observation, x, now)
        return found, _each(partial(Reader(found).draw, ""), laws)

    rows = int(schedule.t.max()) + 1
    numbers = numbers_in(lambda n, s: draw(partial(Functions, model, n), s), schedule, rows)
    made = Generator(numbers, _Source(model, numbers, rows))
    reading = fingerprint(lambda own, s: draw(own.functions, s), made, schedule, owner=model)
    return Generator(numbers, replace(made.source, reading=reading))


def outline(make: Callable[[], Functions], schedule: Schedule) -> tuple[Sites, Tree, Tree]:
    """Under tracing: the prior's sites, a state and a row of y, in their shapes and types."""
    head, now = Sites(_blank), schedule.moment(0)
    functions = head.run(make)
    first = Running(idle_key()).run(functions.initial, now)
    later = Running(idle_key()).run(functions.transition, first, now)
    state = jax.tree.map(lambda a, b: jnp.asarray(a + b), first, later)
    return head, state, _each(placeholder, Sites(_blank).run(functions.observation, state, now))


def _blank(_: str, law: Law) -> Array:
    return placeholder(law)


def _each(function: Callable[[Law], Array], laws: Any) -> Tree:
    if isinstance(laws, Mapping):
        return {name: function(law) for name, law in laws.items()}
    return function(laws)


@compiled("mode")
def generate(
    keys: Array,
    model: Generator,
    mode: Mode,
    schedule: Schedule,
    thetas: Theta,
    xs: Tree,
) -> Generated:
    """One draw for each key. `thetas` holds some or all of θ for each, and `xs` the states that
    `mode` needs: one for each unit, or one for each row."""
    _, blank, _ = outline(model.functions, schedule)

    def one(key: Array, given: Theta, xs: Tree) -> Generated:
        prior_key, rows_key = jax.random.split(key)
        head = Running(prior_key, given)
        functions = head.run(model.functions)

        def step(carry: Tree, row: Array) -> tuple[Tree, Tree]:
            now, is_first = schedule.moment(row), schedule.is_first[row]
            keys = jax.random.split(jax.random.fold_in(rows_key, row), 3)
            start = blank if mode != "continue" else trees.cast(trees.take(xs, now.unit), blank)
            x, past, valid = trees.select(is_first, (start, now.past, head.valid), carry)
            now = now._replace(past=past)

            def drawn(key: Array, function: Callable[..., Tree], *args: Any) -> Tree:
                sites = Running(key)
                state = trees.cast(sites.run(function, *args, now), blank)
                return state, sites.valid, {n: site.value for n, site in sites.latent.items()}

            if mode == "hold":
                x, proper, sites = trees.cast(trees.take(xs, row), blank), True, {}
            else:
                x, proper, sites = drawn(keys[0], functions.transition, x)
            if mode == "start":
                first, first_proper, own = drawn(keys[1], functions.initial)
                x, proper = trees.select(is_first, (first, first_proper), (x, proper))
                shared = {n: jnp.where(is_first, own[n], sites[n]) for n in own if n in sites}
                sites = own | sites | shared
            draws = Running(keys[2])
            y = _each(partial(draws.draw, ""), Sites(_blank).run(functions.observation, x, now))
            valid &= proper & draws.valid
            if past is not None:
                past = jax.tree.map(
                    lambda new, old: trees.delay(new, old).astype(old.dtype), y, past
                )
            return (x, past, valid), (x, y, valid, sites)

        start = blank, trees.take(schedule.past, 0), head.valid
        made = lax.scan(step, start, jnp.arange(len(schedule.t)))[1]
        theta = {name: site.value for name, site in head.latent.items()}
        return Generated(theta | head.deterministic, *made)

    return jax.vmap(one)(keys, thetas, xs)


@compiled()
def reads_out_of_range(model: Generator, schedule: Schedule, fresh: bool) -> Array:
    """For each row, whether the model indexes an array past its end, which JAX does not report.

    With `fresh`, each series starts from `initial`.
    """
    _, x, _ = outline(model.functions, schedule)
    functions = Sites(_blank).run(model.functions)

    def fails(function: Callable[..., Any], *args: Any) -> Array:
        def run(*args: Any) -> None:
            Running(idle_key()).run(function, *args)

        return indexes_out_of_range(run, *args)

    def at(row: Array) -> Array:
        now = schedule.moment(row)
        steps = fails(functions.initial, now), fails(functions.transition, x, now)
        return jnp.where(fresh & schedule.is_first[row], *steps) | fails(
            functions.observation, x, now
        )

    return lax.map(at, jnp.arange(len(schedule.t)))
