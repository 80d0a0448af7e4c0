"""Finding a program's `Layout`, by tracing it once."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from numpyro.distributions import constraints

from pgjax import trees
from pgjax._xla import jaxprs
from pgjax.distributions.coordinates import gaussian_form, natural_bijector, support_bijector
from pgjax.distributions.degenerate import is_gaussian_vector
from pgjax.distributions.density import inseparable_axes
from pgjax.distributions.draws import Demand, Sampler, placeholder
from pgjax.distributions.supports import has_atoms, hull
from pgjax.distributions.validity import Law, core, is_discrete, parts
from pgjax.model.layout import Layout, Parameter, Stage
from pgjax.model.memory import memory_of
from pgjax.model.program import Program, Proposal, Recursion, Step
from pgjax.model.simulator import idle_key, simulated
from pgjax.model.sites import Choose, NeedsKey, Sites, StepSites, total_log_density
from pgjax.trees import Tree


def layout_of(program: Program, data: Tree) -> Layout:
    leaves, structure = jax.tree.flatten(data)
    shapes = tuple(ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    return _layout(program, structure, shapes, jnp.result_type(float))


@lru_cache(maxsize=64)
def _layout(program: Program, structure: Any, shapes: tuple[Any, ...], precision: Any) -> Layout:
    found: list[Layout] = []

    def inspect(data: Tree) -> None:
        head = Sites(lambda name, law: placeholder(law))
        recursion = head.run(program, data)
        parameters = {name: _parameter(name, site.law) for name, site in head.latent.items()}
        plain = partial(StepSites, keep_point_masses=program.keep_point_masses)

        def again() -> Recursion:
            return Sites(lambda name, _: head.latent[name].value).run(program, data)

        try:
            found.append(_inspect_steps(plain, recursion, parameters, again))
        except NeedsKey:
            with_keys = partial(plain, keys=idle_key)
            found.append(_inspect_steps(with_keys, simulated(recursion), parameters, None))

    jax.eval_shape(inspect, jax.tree.unflatten(structure, shapes))
    return found[0]


def _parameter(name: str, law: Law) -> Parameter:
    dtype = placeholder(law).dtype
    if is_discrete(law):
        choices = values.stop - values.start if (values := _choices(law)) else None
        return Parameter(law.shape(), dtype, True, 0, choices, coupled=bool(core(law).event_shape))
    if has_atoms(law):
        raise ValueError(
            f"The prior of {name!r} has point masses but is not declared discrete, so no move can "
            "reach them. Write the prior as a function: draw the discrete part as a site of its "
            f"own, and compute {name!r} with numpyro.deterministic."
        )
    try:
        bijector = support_bijector(law)
    except NotImplementedError:
        raise ValueError(
            f"The prior of {name!r} has the support {law.support}, which has no unconstrained "
            "coordinates. Draw an unconstrained value, such as a normal vector, and compute "
            f"{name!r} from it with numpyro.deterministic."
        ) from None
    return Parameter(law.shape(), dtype, False, math.prod(bijector.shape(law)), None)


def _choices(law: Law) -> range | None:
    support = hull(law)
    if support is constraints.boolean:
        return range(2)
    low, high = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    return (
        range(low, high + 1)
        if isinstance(low, int) and isinstance(high, int) and support.is_discrete
        else None
    )


_Handler = Callable[[Choose], StepSites]


class _Visit(NamedTuple):
    sites: dict[str, ShapeDtypeStruct]
    carry: Tree
    stage: Stage


def _visit(
    handler: _Handler, step: Step, proposal: Proposal | None, carry: Tree, row: Tree
) -> _Visit:
    sites = handler(lambda name, law: placeholder(law))
    new_carry, _ = sites.run(step, carry, row)
    laws = {name: site.law for name, site in sites.latent.items()}
    alternatives = [laws] + ([sites.run(proposal, carry, row)[0]] if proposal else [])
    demands = []
    for alternative in alternatives:
        sampler = Sampler()
        for name, law in laws.items():
            _check_proposal(name, law, alternative)
            sampler(alternative[name])
        demands.append(sampler.demand)
    size = None
    if all(gaussian_form(law) is not None for law in laws.values()):
        size = sum(math.prod(natural_bijector(law).shape(law)) for law in laws.values())
    carried = {
        index: name
        for index, leaf in enumerate(jax.tree.leaves(new_carry))
        for name, site in sites.latent.items()
        if leaf is site.value
    }
    choices: Any = {name: _choices(law) for name, law in laws.items()}
    integers = tuple(name for name, law in laws.items() if placeholder(law).dtype.kind != "f")
    vectors = tuple(name for name, law in laws.items() if is_gaussian_vector(law))
    demand = Demand(*map(max, zip(*demands, strict=True)))
    demand = demand._replace(keys=demand.keys + sites.gives_keys)
    choices = choices if all(choices.values()) else None
    is_real = size is not None and all(natural_bijector(law).is_identity for law in laws.values())
    stage = Stage({}, carried, demand, size, choices, integers, vectors, is_real)
    return _Visit(_shapes({n: s.value for n, s in sites.latent.items()}), _shapes(new_carry), stage)


def _check_proposal(name: str, law: Law, proposed: dict[str, Law]) -> None:
    if name not in proposed:
        raise ValueError(
            f"The proposal has distributions for {sorted(proposed)}, but none for {name!r}. "
            "Return one for each part of the state, under the same names."
        )
    if proposed[name].shape() != law.shape():
        raise ValueError(
            f"The proposal for {name!r} has shape {proposed[name].shape()}, but the state has "
            f"shape {law.shape()}. Make the shapes equal."
        )
    if placeholder(proposed[name]).dtype != placeholder(law).dtype:
        raise ValueError(f"Either {name!r} or its proposal is discrete, but not both. Match them.")


def _shapes(tree: Tree) -> Tree:
    return jax.tree.map(lambda a: ShapeDtypeStruct(jnp.shape(a), jnp.result_type(a)), tree)


def _common(first: Tree, later: Tree) -> Tree:
    before, after = (jax.tree.map(lambda s: s.shape, tree) for tree in (first, later))
    if before != after:
        raise ValueError(
            f"The state starts with shape {before}, but a transition gives it shape {after}. "
            "Nothing is broadcast: make the two equal, for example with .expand(shape)."
        )
    return jax.tree.map(
        lambda a, b: ShapeDtypeStruct(a.shape, jnp.result_type(a.dtype, b.dtype)), first, later
    )


def _inspect_steps(
    handler: _Handler,
    recursion: Recursion,
    parameters: dict[str, Parameter],
    again: Callable[[], Recursion] | None,
) -> Layout:
    """`again` runs the model's head once more. A simulator needs none, as its memory is unknown."""
    row, is_simulator = trees.take(recursion.rows, 0), again is None
    first = None
    if recursion.first is not None:
        first = _visit(handler, recursion.first, recursion.first_proposal, None, row)
    carry = first.carry if first else _shapes(recursion.start)
    later = _visit(handler, recursion.step, recursion.proposal, trees.zeros(carry), row)
    first, carry = first or later, _common(carry, later.carry)
    carry_leaves = jax.tree.leaves(carry)

    markov = all(
        len(visit.stage.carried) == len(carry_leaves) == len(visit.sites)
        and set(visit.stage.carried.values()) == set(visit.sites)
        for visit in (first, later)
    )
    if markov:
        draw = carry
        slots = [{name: i for i, name in v.stage.carried.items()} for v in (first, later)]
    else:
        draw = first.sites | later.sites
        own = {name: name for name in first.sites}
        for name in first.sites.keys() & later.sites.keys():
            if first.sites[name].shape == later.sites[name].shape:
                draw[name] = _common(first.sites[name], later.sites[name])
            else:
                own[name] = f"{name} at first"
                draw[own[name]] = first.sites[name]
        order = sorted(draw)
        slots = [{n: order.index(own[n]) for n in own}, {n: order.index(n) for n in later.sites}]
    if not jax.tree.leaves(draw):
        raise ValueError(
            "The model has no hidden state: no step draws anything. Use NUTS for such a model."
        )

    inseparable, laws, factors = {}, [], []

    def step(carry: Tree, draw: Tree) -> tuple[Tree, Array]:
        leaves = jax.tree.leaves(draw)
        sites = handler(lambda name, law: leaves[slots[1][name]])
        # Within this trace, the zeros of a matrix that the head builds can be seen.
        own = again() if again and not markov else recursion
        new_carry, _ = sites.run(own.step, carry, row)
        factors.extend(site.name for site in sites.observed)
        if own.observe is not None:
            sites.run(own.observe, new_carry, row)
        inseparable.update({site.name: inseparable_axes(site.law) for site in sites.observed})
        laws.extend(site.law for site in [*sites.latent.values(), *sites.observed])
        return new_carry, total_log_density(sites.observed)

    graph = jaxprs.flat_trace(step, carry, draw)
    seeded = [recursion.first is not None and bool(first.sites)] * len(carry_leaves)
    random = _random_leaves(graph, seeded)
    sources = [var for var, flag in zip(graph.inputs[0], random, strict=True) if flag]
    reached = jaxprs.downstream(sources, graph.equations)
    real = [np.issubdtype(leaf.dtype, np.floating) for leaf in carry_leaves]
    return Layout(
        trees.length(recursion.rows),
        parameters,
        draw,
        carry,
        first.stage._replace(slots=slots[0]),
        later.stage._replace(slots=slots[1]),
        markov,
        memory=None if is_simulator else 1 if markov else memory_of(graph, seeded),
        random_leaves=tuple(i for i, flag in enumerate(random) if flag and real[i]),
        integer_leaves=tuple(i for i, flag in enumerate(random) if flag and not real[i]),
        observation_reads_parent=not reached.isdisjoint(jaxprs.variables(graph.outputs[-1:])),
        inseparable=inseparable,
        has_probabilities=any(
            constraints.simplex in part.arg_constraints.values()
            for law in laws
            for part in parts(law)
        ),
        has_factors=bool(factors),
        is_panel=recursion.starts is not None,
        is_simulator=is_simulator,
    )


def _random_leaves(graph: jaxprs.Graph, random: list[bool]) -> list[bool]:
    """Which leaves of the carry come to depend on a draw, given those that do from the start."""
    carry, draw = graph.inputs
    while True:
        sources = [var for var, flag in zip(carry, random, strict=True) if flag]
        reached = jaxprs.downstream(sources + draw, graph.equations)
        grown = [
            flag or not reached.isdisjoint(jaxprs.variables([atom]))
            for flag, atom in zip(random, graph.outputs, strict=False)
        ]
        if grown == random:
            return random
        random = grown
