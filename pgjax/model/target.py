"""The Feynman-Kac target of a program and its data."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from jax import Array, lax

from pgjax import trees
from pgjax._xla.fusion import stored
from pgjax._xla.tracing import is_traced
from pgjax.distributions.density import log_density
from pgjax.distributions.draws import Noise, Sampler
from pgjax.distributions.validity import Law, can_draw
from pgjax.model.identity import check_unchanged
from pgjax.model.inspection import layout_of
from pgjax.model.layout import Layout, Stage
from pgjax.model.program import Program, Proposal, Recursion, Step
from pgjax.model.simulator import idle_key, simulated
from pgjax.model.sites import Choose, Keys, Site, Sites, StepSites, total_log_density
from pgjax.numerics.logs import add_logs
from pgjax.numerics.noise import Source
from pgjax.smc.feynman_kac import FeynmanKac, Steps, Theta, Update
from pgjax.trees import Tree


class Row(NamedTuple):
    is_first: Array
    given: Tree


class Phase(NamedTuple):
    """The functions and layout of time 0, or of any later time."""

    step: Step
    proposal: Proposal | None
    stage: Stage
    as_written: Step  # unlike `step`, not hidden behind what it returns


class Visit(NamedTuple):
    """One pass through a step."""

    sites: Sites
    carry: Tree
    report: Tree


class ModelSteps(Steps):
    """Proposes from the model's proposal, else its transition."""

    def __init__(self, target: "ModelTarget", head: Sites, recursion: Recursion) -> None:
        self.layout = layout = target.layout
        self._keep_point_masses = target.program.keep_point_masses
        self._head, self.memory = head, target.memory
        self._observe = recursion.observe
        written, recursion = recursion, simulated(recursion) if layout.is_simulator else recursion
        self.later = Phase(recursion.step, recursion.proposal, layout.later, written.step)
        self.first = self.later
        if recursion.first is None or written.first is None:
            self.start = trees.cast(recursion.start, layout.carry)
        else:
            self.first = Phase(
                recursion.first, recursion.first_proposal, layout.first, written.first
            )
            # Ones, unlike zeros, are safe in the logarithms and divisions of an unused transition.
            self.start = jax.tree.map(lambda s: jnp.ones(s.shape, s.dtype), layout.carry)
        self.starts, is_first = recursion.starts, jnp.arange(trees.length(recursion.rows)) == 0
        if self.starts is not None:
            self.restarts = is_first = self.starts.flags
        self.rows = Row(is_first, recursion.rows)
        self.recall = (lambda draw: draw) if layout.markov else None

    def either(self, row: Row, compute: Callable[[Phase], Tree]) -> Tree:
        """Compute for both phases and select: one loop for all times compiles much faster."""
        if self.first is self.later:
            return compute(self.later)
        return trees.select(row.is_first, compute(self.first), compute(self.later))

    def visit(
        self, phase: Phase, carry: Tree, row: Row, choose: Choose, keys: Keys = idle_key
    ) -> Visit:
        given = keys if self.layout.is_simulator else None
        sites = StepSites(choose, keep_point_masses=self._keep_point_masses, keys=given)
        new_carry, report = sites.run(phase.step, carry, row.given)
        return Visit(sites, trees.cast(new_carry, self.layout.carry), report)

    def replay(self, phase: Phase, carry: Tree, row: Row, draw: Tree) -> Visit:
        leaves = jax.tree.leaves(draw)
        return self.visit(phase, carry, row, lambda name, _: leaves[phase.stage.slots[name]])

    def pack(self, phase: Phase, sites: Sites) -> Tree:
        """The draw that holds the values of `sites`; leaves of the other phase are zero."""
        leaves, structure = jax.tree.flatten(trees.zeros(self.layout.draw))
        for name, slot in phase.stage.slots.items():
            leaves[slot] = jnp.asarray(sites.latent[name].value, leaves[slot].dtype)
        return jax.tree.unflatten(structure, leaves)

    def observations(self, new_carry: Tree, row: Row) -> list[Site]:
        """The observed sites that follow either phase."""
        sites = Sites(_no_latents)
        if self._observe is not None:
            sites.run(self._observe, new_carry, row.given)
        return sites.observed

    def noise(self, source: Source, shape: tuple[int, ...]) -> Noise:
        return self.layout.demand.supply(source, shape)

    def propose(self, carry: Tree, row: Row, noise: Noise, guided: bool = True) -> Tree:
        """Unless `guided`, from the transition."""

        def draw(phase: Phase) -> Tree:
            own, other = Sampler(noise), Sampler(noise)
            proposed, use = self._proposal(phase, carry, row) if guided else ({}, False)

            def choose(name: str, law: Law) -> Array:
                return jnp.where(use, other(proposed[name]), own(law)) if proposed else own(law)

            return self.pack(phase, self.visit(phase, carry, row, choose, own.key).sites)

        if self.layout.first.demand.keys and self.first is not self.later:
            return lax.cond(row.is_first, lambda: draw(self.first), lambda: draw(self.later))
        return self.either(row, draw)

    def advance(self, carry: Tree, row: Row, draw: Tree) -> Tree:
        if self.layout.markov:
            return draw
        return self.either(row, lambda phase: self.replay(phase, carry, row, draw).carry)

    def log_potential(self, carry: Tree, row: Row, draw: Tree) -> Array:
        def log_ratio(phase: Phase) -> Array:
            sites = self.replay(phase, carry, row, draw).sites
            latent = sites.latent.values()
            proper = jnp.asarray(True)
            for site in latent:
                proper &= can_draw(site.law, site.value)
            ratio = jnp.where(proper, 0.0, -jnp.inf)
            proposed, use = self._proposal(phase, carry, row)
            if proposed:
                log_q = sum(log_density(proposed[s.name], s.value).sum() for s in latent)
                guided = jnp.where(log_q == -jnp.inf, log_q, total_log_density(latent) - log_q)
                ratio = jnp.where(use, guided, ratio)
            return add_logs(ratio, total_log_density(sites.observed))

        return add_logs(self.either(row, log_ratio), self.log_observation(carry, row, draw))

    def log_joint(self, carry: Tree, row: Row, draw: Tree) -> Array:
        """The model's own log density of this step: transition and observations."""
        step = self.either(row, lambda phase: self.log_step(phase, carry, row, draw))
        return add_logs(step, self.log_observation(carry, row, draw))

    def log_link(self, carry: Tree, row: Row, draw: Tree) -> Array:
        if self.layout.observation_reads_parent:
            return self.log_joint(carry, row, draw)
        if self.first is self.later:
            return total_log_density(
                self.replay(self.later, carry, row, draw).sites.latent.values()
            )
        return jnp.where(row.is_first, 0.0, self.log_step(self.later, carry, row, draw))

    def log_step(self, phase: Phase, carry: Tree, row: Row, draw: Tree) -> Array:
        sites = self.replay(phase, carry, row, draw).sites
        return add_logs(total_log_density(sites.latent.values()), total_log_density(sites.observed))

    def log_terms(self, path: Tree) -> Array:
        inputs = self.history(path), self.rows, path

        # Each phase sees only its own rows here, as an unused one could put NaN in a gradient.
        def terms(phase: Phase, rows: Any) -> Array:
            return stored(jax.vmap(partial(self.log_step, phase))(*trees.take(inputs, rows)))

        if self.starts is None:
            steps = jnp.append(terms(self.first, slice(1)), terms(self.later, slice(1, None)))
        else:
            _, first, later, order = self.starts
            both = stored(jnp.append(terms(self.first, first), terms(self.later, later)))
            steps = trees.take(both, order)
        return add_logs(stored(steps), jax.vmap(self.log_observation)(*inputs))

    def impossible(self, path: Tree) -> Array:
        return ~jnp.isfinite(self.log_terms(path)) | ~(self._head.log_density() > -jnp.inf)

    def report(self, carry: Tree, row: Row, draw: Tree) -> Tree:
        """What a step returns for the user."""
        if self.layout.markov and self.first is not self.later:
            return draw
        return self.either(row, lambda phase: self.replay(phase, carry, row, draw).report)

    def reports(self, path: Tree) -> Tree:
        return jax.vmap(self.report)(self.history(path), self.rows, path)

    def log_observation(self, carry: Tree, row: Row, draw: Tree) -> Array:
        if self._observe is None:
            return jnp.zeros(())
        return self.log_seen(self.advance(carry, row, draw), row)

    def observed(self, carry: Tree, row: Row, draw: Tree) -> list[Site]:
        """The sites of a time's data: in the step itself if one phase serves all times."""
        if self.first is self.later:
            return self.replay(self.later, carry, row, draw).sites.observed
        return self.observations(self.advance(carry, row, draw), row)

    def observed_terms(self, path: Tree) -> Array:
        """By time, the log density of the data given `path`."""
        return jax.vmap(self.log_observed)(self.history(path), self.rows, path)

    def log_observed(self, carry: Tree, row: Row, draw: Tree) -> Array:
        """All that a step adds to the log density of its draw."""

        def inner(phase: Phase) -> Array:
            return total_log_density(self.replay(phase, carry, row, draw).sites.observed)

        return add_logs(self.either(row, inner), self.log_observation(carry, row, draw))

    def log_seen(self, new_carry: Tree, row: Row) -> Array:
        return total_log_density(self.observations(new_carry, row))

    def _proposal(self, phase: Phase, carry: Tree, row: Row) -> tuple[dict[str, Law], Any]:
        if phase.proposal is None:
            return {}, False
        return Sites(_no_latents).run(phase.proposal, carry, row.given)


def _no_latents(name: str, law: Law) -> Array:
    raise ValueError(
        f"An observation or proposal function draws {name!r}. It must only return a distribution: "
        "draw hidden quantities in the transition."
    )


@dataclass(frozen=True, eq=False)
class ModelTarget(FeynmanKac):
    data: Tree
    program: Program
    static = ("program",)

    @property
    def layout(self) -> Layout:
        return layout_of(self.program, self.data)

    @property
    def length(self) -> int:
        return self.layout.length

    @property
    def memory(self) -> int | None:
        return self.layout.memory

    def blank_path(self) -> Tree:
        return trees.repeat(trees.zeros(self.layout.draw), self.length)

    def head(self, choose: Choose) -> tuple[Sites, Recursion]:
        """Run the part of the model that draws θ."""
        sites = Sites(choose)
        return sites, sites.run(self.program, self.data)

    def at(self, theta: Theta) -> ModelSteps:
        return ModelSteps(self, *self.head(lambda name, _: theta[name]))

    def log_prior(self, theta: Theta) -> Array:
        """The terms of the log density that do not involve the path."""
        return self.head(lambda name, _: theta[name])[0].log_density()

    def log_terms(self, theta: Theta, path: Tree) -> Array:
        """Each time's term of log p(path, y | θ), with shape (T,)."""
        return self.at(theta).log_terms(path)

    def log_joint(self, theta: Theta, path: Tree) -> Array:
        return self.log_prior(theta) + self.log_terms(theta, path).sum()

    def log_reported(self, theta: Theta, terms: Array) -> Array:
        """The prior and the `terms` of each time, without those of any padding."""
        head, recursion = self.head(lambda name, _: theta[name])
        if recursion.is_padding is not None:
            terms = jnp.where(recursion.is_padding, 0.0, terms)
        return head.log_density() + terms.sum()

    def log_density(self, theta: Theta, path: Tree) -> Array:
        """log p(θ, path, y), of what a user gave."""
        return _log_density(self, *self.checked(theta, path))

    def updated(self, key: Array, update: Update, theta: Theta, path: Tree) -> Theta:
        given = self.program.given(self.data)
        if self.program.hides_point_masses(self.data):
            path = self.at(theta).reports(path)
        extra = {n: given[n] for n in [*inspect.signature(update).parameters][4:] if n in given}
        with numpyro.validation_enabled(False):
            values = update(key, self.completed(theta, fixed=True), path, given["y"], **extra)
        return self.layout.checked_parameters(values, "The result of update")

    def completed(self, theta: Theta, *, fixed: bool = False) -> Theta:
        """θ with its deterministic values, and optionally its fixed ones."""
        sites, recursion = self.head(lambda name, _: theta[name])
        return theta | sites.deterministic | ((fixed and recursion.fixed) or {})

    def outputs(self, theta: Theta, path: Tree) -> tuple[Theta, Tree]:
        """What the user gets of one draw: θ with all deterministic values, and the states."""
        derived, states = self.program.outputs(self.data, theta, self.at(theta).reports(path))
        return self.completed(theta) | derived, states

    def checked(self, theta: Theta, path: Tree | None) -> tuple[Theta, Tree]:
        """`theta` and `path` as arrays of the right types; an error if they do not fit."""
        layout = self.layout
        if any(map(is_traced, jax.tree.leaves((self.data, theta, path)))):
            check_unchanged(self.program, self.data)
        if missing := sorted(layout.parameters.keys() - theta.keys()):
            raise ValueError(f"theta has no value for {missing}. Give one for each parameter.")
        return layout.checked_parameters(theta, "theta"), layout.checked_path(path)


_log_density = jax.jit(lambda target, *given: target.log_joint(*target.checked(*given)))
