"""A guide for counts: each flow is drawn from its own family, tilted towards the data.

With flows taken as real numbers that have their own means and variances, the model is linear and
Gaussian near an anchor. A backward pass over that gives the tilts and a look-ahead, at the cost of
one rank-one update for each flow (compare Golightly and Sherlock, 2019). The weights are exact, so
a poor anchor costs only speed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax import trees
from pgjax._xla.algebra import simplified
from pgjax._xla.compiler import compiled
from pgjax._xla.fusion import stored
from pgjax._xla.loops import scan
from pgjax.distributions import tilts
from pgjax.distributions.density import LOG_ROOT_TWO_PI
from pgjax.distributions.validity import core, is_discrete
from pgjax.model.simulator import VALUES, Running, Steering, idle_key
from pgjax.model.sites import Site, StepSites, total_log_density, unmasked
from pgjax.model.target import ModelSteps, ModelTarget, Phase, Row
from pgjax.numerics.logs import add_logs, finite
from pgjax.numerics.noise import Source
from pgjax.smc.feynman_kac import Steps
from pgjax.structure.linear import by_layout
from pgjax.trees import AnyArray, Tree
from pgjax.twisting.steering import How, Pulls, replayed, shifted, steered

_FARTHEST = 500.0  # a larger look-ahead would not cancel along a path, by rounding
_WRITTEN_OUT = 6  # numbers in a step


class Course(NamedTuple):
    """A real-valued path to linearise the model around. Fields have a first axis of time."""

    state: AnyArray  # the part of the new carry that depends on draws
    surprises: AnyArray  # each number drawn, less its mean


class Tilt(NamedTuple):
    """One time's guide. The gap starts at `offset + drift·(old state - parent)`.

    With δ the new state less `centre`, the log likelihood of all later observations is
    `slope·δ - δ·curvature·δ/2`, up to a constant.
    """

    parent: Array
    offset: Array
    drift: Array
    pulls: Pulls
    centre: Array
    slope: Array
    curvature: Array


class Relaxed:
    """A model at one θ, whose counts may be real numbers."""

    def __init__(self, steps: ModelSteps) -> None:
        self.steps, layout = steps, steps.layout
        self._leaves = sorted(layout.random_leaves + layout.integer_leaves)
        self._step = 0.5 if layout.is_simulator or layout.later.integers else 1e-6
        self.width = max(self.size(steps.first), self.size(steps.later))
        self.start = self.with_state(steps.start, self.state(steps.start))

    def size(self, phase: Phase) -> int:
        """How many numbers it draws."""
        leaves, slots = jax.tree.leaves(self.steps.layout.draw), phase.stage.slots
        names = slots.keys() & {VALUES} if self.steps.layout.is_simulator else slots
        return sum(leaves[slots[name]].size for name in names)

    def state(self, carry: Tree) -> Array:
        return trees.join([jax.tree.leaves(carry)[i] for i in self._leaves])

    def with_state(self, carry: Tree, state: Array) -> Tree:
        (leaves, structure), cursor = jax.tree.flatten(carry), trees.Cursor(state)
        for i in self._leaves:
            leaves[i] = cursor(leaves[i].shape)
        return structure.unflatten(leaves)

    def run(
        self, phase: Phase, carry: Tree, row: Row, steering: Steering, key: Array | None = None
    ) -> tuple[Running, Tree, list[Site]]:
        """The handler, the new carry and the observed sites."""
        sites = running = Running(idle_key() if key is None else key, steering=steering)
        if not self.steps.layout.is_simulator:
            sites = StepSites(running.draw)
        new = trees.cast(sites.run(phase.as_written, carry, row.given)[0], carry)
        return running, new, sites.observed + self.steps.observations(new, row)

    def in_phase(self, row: Row, compute: Callable[[Phase], Tree]) -> Tree:
        """Unlike `ModelSteps.either`, it runs only one of them."""
        first, later = (
            simplified(partial(compute, p)) for p in (self.steps.first, self.steps.later)
        )
        return (
            later()
            if self.steps.first is self.steps.later
            else lax.cond(row.is_first, first, later)
        )

    def parents(self, course: Course) -> Tree:
        """The carry before each time. What does not depend on draws is the same on every path."""
        steps, carries = self.steps, trees.repeat(self.start, len(course.state))
        if len(self._leaves) < len(jax.tree.leaves(self.start)):
            carries = steps.history(trees.repeat(trees.zeros(steps.layout.draw), len(course.state)))
        states = trees.delay(self.state(self.start), course.state)
        return jax.vmap(self.with_state)(carries, states)

    def tilts(self, course: Course) -> Tilt:
        """By one backward pass."""

        def absorb(future: Tree, now: Tree) -> tuple[Tree, Tilt]:
            row, carry, (state, surprises) = now
            parent = self.state(carry)

            def end(phase: Phase, parent: Array, surprises: Array) -> tuple[Array, Tree]:
                old = self.with_state(carry, parent)
                running, new, observed = self.run(phase, old, row, shifted(surprises))
                (means, *seen), new = _quadratics(observed, self._step), self.state(new)
                variances = trees.join(running.records, self.width)
                return jnp.append(new, means), (new, variances, *seen)

            slopes, (new, variances, pulls, precisions) = self.in_phase(
                row, lambda phase: jax.jacfwd(partial(end, phase), (0, 1), True)(parent, surprises)
            )
            (drift, effects), extra = stored(tuple(map(finite, slopes))), len(pulls)
            offset = finite(jnp.pad(new - state, (0, extra)) - _applied(effects, surprises))
            slope = jnp.append(future[0], pulls)
            curvature = jnp.pad(future[1], (0, extra)) + jnp.diag(
                jnp.pad(precisions, (len(new), 0))
            )
            flows = effects.T, jnp.maximum(finite(variances), 0)
            (slope, curvature), pulls = _integrated((slope, curvature), flows)
            slope = _applied(drift.T, stored(slope - _applied(curvature, offset)))
            before = slope, _product(drift.T, stored(_product(curvature, drift)))
            before = trees.select(row.is_first, (0.0, 0.0), tuple(map(finite, before)))
            return before, Tilt(parent, offset, drift, pulls, state, *future)

        size, rows = course.state.shape[1], (self.steps.rows, self.parents(course), course)
        nothing = jnp.zeros(size), jnp.zeros((size, size))
        return scan(absorb, nothing, rows, reverse=True, mode="wide")[1]

    def followed(self, guide: Tilt | None) -> tuple[Course, Array]:
        """The course of the tilted means, and the terms of Laplace's log p(y | θ) along it.

        Without a guide, the course of the model's own means.
        """

        def step(carry: Tree, now: tuple[Row, Any]) -> tuple[Tree, Tree]:
            def compute(phase: Phase) -> tuple[Tree, Tree]:
                steering = self.steering(carry, now[1], "mean") if guide else shifted(still)
                running, new, observed = self.run(phase, carry, now[0], steering)
                surprises = trees.join(running.records, self.width) if guide else still
                term = guide and running.state[1] + sum(map(_log_relaxed, observed))
                return new, (Course(self.state(new), surprises), term)

            return self.in_phase(now[0], compute)

        still = jnp.zeros(self.width)
        return scan(step, self.start, (self.steps.rows, guide), mode="wide")[1]

    def improved(self, course: Course, count: Array | int) -> tuple[Course, Array]:
        """By so many Gauss-Newton steps, with the last one's log likelihood."""

        def step(_: Array, state: tuple[Course, Array]) -> tuple[Course, Array]:
            new, terms = self.followed(self.tilts(state[0]))
            return jax.tree.map(finite, new, state[0]), terms.sum()

        return lax.fori_loop(0, count, step, (course, jnp.zeros(())))

    def blank(self) -> Course:
        sizes = len(self.state(self.start)), self.width
        return Course(*(jnp.zeros((self.steps.layout.length, size)) for size in sizes))

    def steering(self, carry: Tree, tilt: Tilt, how: How, given: Array | None = None) -> Steering:
        gap = tilt.offset + stored(_applied(tilt.drift, stored(self.state(carry) - tilt.parent)))
        return steered(tilt.pulls, gap, how, given)


def _applied(matrix: Array, vector: Array) -> Array:
    return _product(matrix, vector[:, None])[:, 0]


def _product(a: Array, b: Array) -> Array:
    """Written out, so that it vectorises over lanes."""
    return sum((a[:, k, None] * b[k] for k in range(len(b))), jnp.zeros((len(a), b.shape[1])))


def _integrated(quadratic: Tree, flows: tuple[Array, Array]) -> tuple[Tree, Pulls]:
    """Integrate the numbers of a step out of a quadratic in its gap, from the last to the first."""

    def one(quadratic: Tree, flow: tuple[Array, Array]) -> tuple[Tree, Pulls]:
        (slope, curvature), (effect, variance) = quadratic, flow
        feedback = stored(_applied(curvature, effect))
        pull = Pulls(
            (effect * slope).sum(), feedback, jnp.maximum((effect * feedback).sum(), 0), effect
        )
        step = stored(feedback * (variance / (1 + variance * pull.curvature)))
        return stored((slope - step * pull.slope, curvature - step[:, None] * feedback)), pull

    return lax.scan(one, quadratic, flows, reverse=True, unroll=len(flows[0]) <= _WRITTEN_OUT)


def _moments(site: Site) -> tuple[Array, Array, Array] | None:
    """The mean and variance of each element, and whether it is seen."""
    law, mask = unmasked(site.law)
    try:
        moments = [
            jnp.broadcast_to(jnp.asarray(a, float), site.value.shape)
            for a in (law.mean, law.variance)
        ]
    except (NotImplementedError, ArithmeticError):
        return None
    mask = jnp.reshape(mask, jnp.shape(mask) + (1,) * law.event_dim)
    return moments[0], moments[1], mask if site.present is None else mask & site.present


def _quadratics(observed: list[Site], step: float) -> tuple[Array, Array, Array]:
    """The mean of each observed number, and the slope and curvature of its log density in that.

    For a count they are those of one that is larger by a `step`, so that they serve that far.
    """
    parts = []
    for site in observed:
        if moments := _moments(site):
            (mean, variance, seen), growth = moments, 1.0
            if is_discrete(unmasked(site.law)[0]):
                size = jnp.abs(mean) + step
                variance = jnp.maximum(finite(variance / mean, 1.0), 0.1) * size
                growth = 0.25 + 0.75 * (jnp.abs(site.value) + step) / size  # expected, and observed
            precision = jnp.where(seen, finite(1 / variance), 0)
            parts.append((mean, finite(site.value - mean) * precision, finite(growth * precision)))
    return tuple(trees.join([part[k] for part in parts]) for k in range(3))  # pyright: ignore[reportReturnType]


def _log_relaxed(site: Site) -> Array:
    """A normal law stands in for one that takes only whole numbers, as a binomial's total."""
    exact = site.log_densities().sum()
    if not (moments := _moments(site)):
        return exact
    mean, variance, seen = moments
    variance = jnp.abs(variance) + 0.25
    terms = -((site.value - mean) ** 2 / variance + jnp.log(variance)) / 2 - LOG_ROOT_TWO_PI
    return finite(exact, jnp.where(seen, terms, 0).sum())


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
                own = [sites[VALUES]] if is_simulator else sites.values()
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
        change = stored(relaxed.state(made.carry) - tilt.centre)
        ahead = finite((change * (tilt.slope - stored(_applied(tilt.curvature, change)) / 2)).sum())
        ahead = jnp.clip(ahead, -_FARTHEST, _FARTHEST)
        return made._replace(log_ahead=ahead, log_weight=made.log_weight + ahead)


def expected_course(target: ModelTarget, theta: Tree) -> Course:
    """That on which every number is its mean."""
    return jax.device_get(_expected_course(target, theta))


@compiled()
def _expected_course(target: ModelTarget, theta: Tree) -> Course:
    return jax.tree.map(finite, Relaxed(target.at(theta)).followed(None)[0])


class Sizes(NamedTuple):
    state: int
    has_counts: bool


@by_layout
def tiltable(target: ModelTarget) -> Sizes | None:
    """None unless every law drawn from has moments, and the model runs on real-valued counts."""
    layout, laws = target.layout, []
    stages = layout.first, layout.later
    if layout.is_simulator and not all(VALUES in stage.slots for stage in stages):
        return None

    def rehearse(target: ModelTarget, theta: Tree) -> Tilt | None:
        relaxed = Relaxed(steps := target.at(theta))
        plain = shifted(jnp.zeros(relaxed.width))
        watched = plain._replace(choose=lambda *a: laws.append(a[1]) or plain.choose(*a))
        relaxed.run(steps.later, relaxed.start, trees.take(steps.rows, 0), watched)
        return (
            None if steps.first.proposal or steps.later.proposal else relaxed.tilts(relaxed.blank())
        )

    try:
        tilt = jax.eval_shape(rehearse, target, layout.blank_theta())
    except Exception:  # as when a count is an index; the model has run on whole numbers
        return None
    if not tilt or tilt.offset.shape[1] == tilt.parent.shape[1]:  # no observation has a mean
        return None
    return Sizes(tilt.parent.shape[1], any(type(core(law)) in tilts.COUNTS for law in laws))
