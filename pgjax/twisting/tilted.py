"""A guide for counts and long carries: each number is drawn from its own law, tilted to the data.

The tilts and the look-ahead come from the relaxed model (compare Golightly and Sherlock, 2019).
The weights are exact, whatever its course.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pgjax import trees
from pgjax.distributions import tilts
from pgjax.distributions.validity import core
from pgjax.model.simulator import VALUES, Running, idle_key
from pgjax.model.sites import total_log_density
from pgjax.model.target import ModelTarget, Phase, Row
from pgjax.numerics.logs import add_logs, finite
from pgjax.numerics.noise import Source
from pgjax.smc.feynman_kac import Steps
from pgjax.structure.linear import by_layout
from pgjax.trees import Tree
from pgjax.twisting.relaxed import Relaxed, Tilt
from pgjax.twisting.steering import replayed, shifted

_LARGEST_STATE = 64  # numbers; the backward pass is written out, and costs their cube


class Particle(NamedTuple):
    values: Array  # the numbers that its step drew
    carry: Tree
    log_ahead: Array
    log_weight: Array  # of its step, with that look-ahead and without its parent's


class TiltedSteps(Steps):
    """The look-aheads cancel along a path, so the posterior is the model's own."""

    memory, mode = None, "wide"

    def __init__(self, relaxed: Relaxed, guide: Tilt) -> None:
        self._relaxed, self._model = relaxed, relaxed.steps
        self.start, self.restarts = (self._model.start, jnp.zeros(())), self._model.restarts
        self.rows = self._model.rows, guide

    def noise(self, source: Source, shape: tuple[int, ...]) -> Tree:
        return source.keys(shape), source.uniform((*shape, self._relaxed.width))

    def propose(self, carry: Tree, row: Tree, noise: Tree) -> Particle:
        return self._particle(carry[0], row, *noise)

    def advance(self, carry: Tree, row: Tree, draw: Particle) -> Tree:
        return draw.carry, draw.log_ahead

    def log_potential(self, carry: Tree, row: Tree, draw: Particle) -> Array:
        return draw.log_weight - carry[1]

    def log_link(self, carry: Tree, row: Tree, draw: Tree) -> Array:
        raise NotImplementedError  # a path is only ever traced

    def along(self, path: Tree) -> Particle:
        """The particles of one of the model's paths."""
        model, is_simulator = self._model, self._model.layout.is_simulator

        def one(carry: Tree, row: Tree, draw: Tree) -> Particle:
            def values(phase: Phase) -> Array:
                sites = model.replay(phase, carry, row[0], draw).sites.latent
                own = [site for name, site in sites.items() if name == VALUES or not is_simulator]
                return trees.join([site.value for site in own], self._relaxed.width)

            return self._particle(carry, row, None, model.either(row[0], values))

        return jax.vmap(one)(model.history(path), self.rows, path)

    def path(self, particles: Particle) -> Tree:
        """The inverse of `along`."""
        model = self._model

        def one(carry: Tree, row: Row, values: Array) -> Tree:
            def draw(phase: Phase) -> Tree:
                running: Any = Running(idle_key(), steering=replayed(values))
                choose = (lambda _, law: law.v) if model.layout.is_simulator else running.draw
                return model.pack(
                    phase, model.visit(phase, carry, row, choose, lambda: running).sites
                )

            return model.either(row, draw)

        return jax.vmap(one)(
            trees.delay(model.start, particles.carry), model.rows, particles.values
        )

    def _particle(self, carry: Tree, row: Tree, key: Array | None, given: Array) -> Particle:
        relaxed, (row, tilt) = self._relaxed, row

        def particle(phase: Phase) -> Particle:
            steering = relaxed.steering(carry, tilt, "given" if key is None else "drawn", given)
            running, new, observed = relaxed.run(phase, carry, row, steering, key)
            ratio = jnp.where(running.valid, finite(running.state[1], -jnp.inf), -jnp.inf)
            log_weight = add_logs(ratio, total_log_density(observed))
            return Particle(trees.join(running.values, relaxed.width), new, 0.0, log_weight)  # pyright: ignore[reportArgumentType]

        made = relaxed.in_phase(row, particle)
        ahead = relaxed.log_ahead(made.carry, tilt)
        return made._replace(log_ahead=ahead, log_weight=made.log_weight + ahead)


class Sizes(NamedTuple):
    gap: int
    has_counts: bool


@by_layout
def tiltable(target: ModelTarget) -> Sizes | None:
    """None unless every law drawn from has moments, and the model runs on real-valued counts."""
    layout, laws = target.layout, []
    carried = sum(leaf.size for leaf in jax.tree.leaves(layout.carry))
    if carried > _LARGEST_STATE or (layout.is_simulator and VALUES not in layout.later.slots):
        return None

    def rehearse(target: ModelTarget, theta: Tree) -> Tilt | None:
        relaxed = Relaxed(steps := target.at(theta))
        plain = shifted(jnp.zeros(relaxed.width))
        watched = plain._replace(choose=lambda *a: laws.append(a[1]) or plain.choose(*a))
        for phase in steps.first, steps.later:
            running = relaxed.run(phase, relaxed.start, trees.take(steps.rows, 0), watched)[0]
            if (
                running.uses_keys
                or phase.proposal
                or sum(map(len, running.values)) != relaxed.size(phase)
            ):
                return None
        return relaxed.tilts(relaxed.blank())

    try:
        tilt = jax.eval_shape(rehearse, target, layout.blank_theta())
    except Exception:  # as when a count is an index; the model has run on whole numbers
        return None
    if not tilt or tilt.offset.shape[1] == tilt.parent.shape[1]:  # no observation has a mean
        return None
    return Sizes(tilt.offset.shape[1], any(type(core(law)) in tilts.COUNTS for law in laws))
