"""Some sites of a state, given the path of the others: the continuous given the discrete, say.

That is a model of its own, and moving its path and θ is a Gibbs step.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
from numpyro import handlers

from pgjax import trees
from pgjax.model.program import Derived, Recursion, Step
from pgjax.model.target import ModelTarget
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import Tree


def continuous_part(model: ModelTarget, path: Tree) -> tuple[ModelTarget, Tree]:
    """The model given the discrete sites of `path`, and the rest of `path`; or both as they are."""
    if not has_both_parts(model):
        return model, path
    return given(model, path, (*model.layout.first.integers, *model.layout.later.integers))


def given(model: ModelTarget, path: Tree, names: Collection[str]) -> tuple[ModelTarget, Tree]:
    """The model given the sites of `path` that have these `names`, and the rest of `path`."""
    sites, layout = model.layout.draws_by_site(path), model.layout
    # In a Markov model the two phases may call one part of the state by different names.
    stages = layout.first, layout.later
    leaves = jax.tree.leaves(path)
    held = [{n: leaves[slot] for n, slot in s.slots.items() if n in names} for s in stages]
    sites = {name: leaves[slot] for name, slot in layout.first.slots.items()} | sites
    sites |= {f"{name} at first": leaves[slot] for name, slot in layout.first.slots.items()}
    program: Any = _Given(model.program)
    part = ModelTarget((model.data, held), program)
    return part, part.layout.path_from_sites(sites)


def rejoined(model: ModelTarget, theta: Theta, path: Tree, part: ModelTarget, own: Tree) -> Tree:
    """`path`, with the path `own` of its `part`."""
    if part is model:
        return own
    (leaves, structure), new = jax.tree.flatten(path), jax.tree.leaves(own)
    is_first, whole = model.at(theta).rows.is_first, model.layout
    for rows, stage, inner in (
        (is_first, whole.first, part.layout.first),
        (~is_first, whole.later, part.layout.later),
    ):
        for name, slot in inner.slots.items():
            leaves[stage.slots[name]] = trees.select(rows, new[slot], leaves[stage.slots[name]])
    return jax.tree.unflatten(structure, leaves)


def has_both_parts(model: ModelTarget) -> bool:
    later = model.layout.later
    return not model.layout.is_simulator and 0 < len(later.integers) < len(later.slots)


@dataclass(frozen=True)
class _Given(Derived):
    def __call__(self, data: Tree) -> Recursion:
        recursion = self.base(data[0])

        def held(step: Step, phase: int) -> Any:
            return lambda carry, row: handlers.condition(step, row[1][phase])(carry, row[0])

        observe = recursion.observe
        return recursion._replace(
            rows=(recursion.rows, data[1]),
            step=held(recursion.step, 1),
            first=recursion.first and held(recursion.first, 0),
            observe=observe and (lambda carry, row: observe(carry, row[0])),
            proposal=None,
            first_proposal=None,
        )
