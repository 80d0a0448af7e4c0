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

from pgjax import trees
from pgjax.distributions.degenerate import draw_gaussian, is_gaussian_vector
from pgjax.distributions.draws import DirectSampler, Outcome, placeholder
from pgjax.distributions.validity import Law, can_draw
from pgjax.model.program import Recursion, Step
from pgjax.model.sites import Sites, total_log_density
from pgjax.model.substeps import Passes, check_handlers
from pgjax.numerics.noise import Source
from pgjax.trees import Tree

WEIGHT = "the simulated step's observations"  # the site that holds their log density


def idle_key() -> Array:
    """For a step that is replayed from what it returned, so that its simulator never runs."""
    return jax.random.key(0, impl="threefry2x32")


class Running(Sites):
    """Draws each latent site at random, unless its value is `given`."""

    def __init__(
        self, key: Array, given: Mapping[str, Any] | None = None, first_part: Array | int = 0
    ) -> None:
        super().__init__(self.draw, keys=lambda: self._source().keys(()))
        self._key, self._given, self._first_part = key, given or {}, first_part
        self.valid, self.draws = jnp.array(True), False  # whether it drew from a distribution
        self.parts = 0  # of the key, used so far: cheaper than splitting it

    def _source(self) -> Source:
        self.parts += 1
        return Source(self._key, self._first_part + self.parts - 1)

    def draw(self, name: str, law: Law) -> Array:
        if name in self._given:
            return jnp.asarray(self._given[name], placeholder(law).dtype)
        if is_gaussian_vector(law):
            value = draw_gaussian(law, self._source().normal(law.shape()))
            proper = jnp.isfinite(value).all()
        else:
            proper = can_draw(law, value := DirectSampler(self._source())(law))
        self.valid, self.draws = self.valid & proper, True
        return value

    def _sub_steps(self, passes: Passes) -> Tree:
        """As one compiled loop, in which each pass has noise of its own."""
        probe = Running(self._key)
        start = passes.typed_start(partial(probe.run, passes.body))
        check_handlers(self, list(probe.latent), [site.name for site in probe.observed])

        def step(state: tuple[Tree, Array, Array, Array], row: Tree) -> tuple[Tree, Tree]:
            carry, part, total, valid = state
            inner = Running(self._key, first_part=part)
            new, outputs = inner.run(passes.body, carry, row)
            total += total_log_density(inner.observed)
            return (trees.cast(new, carry), part + inner.parts, total, valid & inner.valid), outputs

        state = start, jnp.int32(self._first_part + self.parts), jnp.zeros(()), self.valid
        (carry, _, total, self.valid), outputs = jax.lax.scan(
            step, state, passes.inputs, passes.length, passes.reverse
        )
        self.parts, self.draws = self.parts + passes.length * probe.parts, self.draws or probe.draws
        if probe.observed:
            self.add_factor("sub-steps", total)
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
