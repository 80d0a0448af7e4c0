"""Steps that can be run but not scored, because they draw from `numpyro.prng_key()`.

What such a step returns is itself stored as its draw. Replaying its key instead would not do: two
compiled loops may round differently, and a simulator can magnify that without limit.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from jax import Array

from pgjax.laws.draws import Outcome, Sampler, placeholder
from pgjax.laws.validity import Law, can_draw
from pgjax.numerics import trees
from pgjax.numerics.noise import Source
from pgjax.numerics.trees import Tree
from pgjax.targets.program import Recursion, Step
from pgjax.targets.sites import Sites, total_log_density
from pgjax.targets.substeps import Passes, check_handlers

WEIGHT = "the simulated step's observations"  # the site that holds their log density


def idle_key() -> Array:
    """For a step that is replayed from what it returned, so that its simulator never runs."""
    return jax.random.key(0, impl="threefry2x32")


class Running(Sites):
    """Draws each latent site at random, unless its value is `given`."""

    def __init__(self, key: Array, given: Mapping[str, Any] | None = None) -> None:
        super().__init__(self.draw, keys=self._next_key)
        self._key, self._given, self.valid = key, given or {}, jnp.array(True)
        self.is_random = self.draws = False  # whether it took a key, and drew from a distribution

    def _next_key(self) -> Array:
        (self._key, key), self.is_random = Source(self._key).keys((2,)), True
        return key

    def draw(self, name: str, law: Law) -> Array:
        if name in self._given:
            return jnp.asarray(self._given[name], placeholder(law).dtype)
        value = Sampler.draw(self._next_key(), law)
        self.valid, self.draws = self.valid & can_draw(law, value), True
        return value

    def _sub_steps(self, passes: Passes) -> Tree:
        """As one compiled loop, in which each pass has a key of its own."""

        def step(state: tuple[Tree, Array], row: Tree) -> tuple[Tree, Tree]:
            following, key = Source(state[1]).keys((2,))
            inner = Running(key)
            carry, outputs = inner.run(passes.body, state[0], row)
            found = outputs, total_log_density(inner.observed), inner.valid
            return (trees.cast(carry, state[0]), following), found

        probe = Running(self._key)
        start = passes.typed_start(partial(probe.run, passes.body))
        check_handlers(self, list(probe.latent), [site.name for site in probe.observed])
        was_random, key = self.is_random, self._next_key()
        (carry, _), (outputs, log_weights, valid) = jax.lax.scan(
            step, (start, key), passes.inputs, passes.length, passes.reverse
        )
        self.valid &= valid.all()
        self.draws, self.is_random = self.draws or probe.draws, was_random or probe.is_random
        if probe.observed:
            self.add_factor("sub-steps", log_weights.sum())
        return carry, outputs


def simulated(recursion: Recursion) -> Recursion:
    """The same steps, each with a site for what it returns in place of its own sites."""
    if recursion.proposal or recursion.first_proposal:
        raise ValueError(
            "A simulator has no density to weigh a proposal with. Remove the proposal."
        )
    first = recursion.first and _opaque(recursion.first)
    return recursion._replace(step=_opaque(recursion.step), first=first)


def _opaque(step: Step) -> Step:
    def stored(carry: Tree, row: Tree) -> tuple[Tree, Tree]:
        key: Any = numpyro.prng_key()
        inner = Running(key)
        new_carry, report = inner.run(step, carry, row)
        sites: dict[int, Any] = {}

        def keep(tree: Tree, name: str) -> Tree:
            leaves = []
            for label, leaf in trees.named(tree, name).items():
                if id(leaf) not in sites:
                    sites[id(leaf)] = numpyro.sample(f"{name} {label}", Outcome(leaf))
                leaves.append(sites[id(leaf)])
            return jax.tree.unflatten(jax.tree.structure(tree), leaves)

        results = keep(new_carry, "simulated"), keep(report, "reported")
        if inner.observed or inner.draws:
            weight = jnp.where(inner.valid, total_log_density(inner.observed), -jnp.inf)
            name = WEIGHT if inner.observed else "the simulated step"
            numpyro.factor(name, jnp.asarray(numpyro.sample(name, Outcome(weight))))
        return results

    return stored
