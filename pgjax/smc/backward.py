"""Drawing the next path from a particle system."""

import jax
import jax.numpy as jnp
from jax import Array

from pgjax import trees
from pgjax._xla.loops import scan
from pgjax.numerics.categorical import weights_from
from pgjax.numerics.noise import Source
from pgjax.smc.ancestry import draw_parent, memory_of, steps_ahead
from pgjax.smc.feynman_kac import FeynmanKac, Steps
from pgjax.smc.forward import prepared
from pgjax.smc.state import PGState, Status, with_failures, with_path
from pgjax.trees import Tree


@jax.jit
def backward_step(key: Array, target: FeynmanKac, state: PGState) -> PGState:
    """Draw a path by backward simulation (Whiteley, 2010).

    The last slot is drawn from the last weights. Slot i at time t is then drawn with probability
    ∝ W[t, i] · f(path[t + 1] | particles[t, i]). An unavailable state passes through.
    """
    state, steps = prepared(target, state)
    return simulate_backward(key, steps, state)


def simulate_backward(key: Array, steps: Steps, state: PGState) -> PGState:
    """`backward_step`, given the target's `steps` at `state.theta`."""
    memory = memory_of(steps)

    def step(future: list[Tree], now: tuple[Tree, ...]) -> tuple[list[Tree], Tree]:
        particles, carries, log_weights, ahead, uniforms = now
        # j[T] is drawn from W[T], as it has no future. Then j[t] is drawn from the backward law
        # B[t](X[t + 1, j[t + 1]]), and the path takes X[t, j[t]].
        slot, exists = draw_parent(steps, carries, log_weights, ahead, future, uniforms)
        draw = trees.take(particles, slot)
        return [draw, *future[:-1]], (draw, slot, exists)

    rows = (
        state.particles,
        particle_carries(steps, state),
        state.log_weights,
        steps_ahead(steps, 1, memory),
        Source(key).uniform((len(state.lineage), 2)),
    )
    unused = [trees.take(state.path, 0)] * memory
    path, lineage, exists = scan(step, unused, rows, reverse=True)[1]

    # A backward denominator that is zero or not finite keeps the old path.
    judged = with_failures(state, ~exists)
    ok = state.status == Status.OK
    state = state._replace(
        status=jnp.where(ok, judged.status, state.status),
        failed_at=jnp.where(ok, judged.failed_at, state.failed_at),
    )
    return with_path(state, path, lineage)


@jax.jit
def trace_step(key: Array, state: PGState) -> PGState:
    """Draw a slot from the last weights and follow its ancestors back.

    An unavailable state passes through.
    """

    def step(slot: Array, now: tuple[Tree, Array]) -> tuple[Array, Tree]:
        draw, parent = trees.take(now, slot)
        return parent, (draw, slot)

    last = weights_from(state.log_weights[-1]).draw(Source(key).uniform(()))
    rows = state.particles, jnp.asarray(state.ancestors, jnp.int32)
    return with_path(state, *scan(step, last, rows, reverse=True)[1])


def particle_carries(steps: Steps, state: PGState) -> Tree:
    """Every particle's carry, with leading axes (T, N)."""
    if steps.recall is not None:
        return jax.vmap(jax.vmap(steps.recall))(state.particles)

    def step(carries: Tree, now: tuple[Tree, Tree, Array]) -> tuple[Tree, Tree]:
        row, draws, ancestors = now
        carries = jax.vmap(steps.advance, (0, None, 0))(trees.take(carries, ancestors), row, draws)
        return carries, carries

    start = trees.repeat(steps.start, state.log_weights.shape[1])
    return scan(step, start, (steps.rows, state.particles, state.ancestors))[1]


def parent_carries(steps: Steps, state: PGState) -> Tree:
    """The carry that each particle was drawn from, with leading axes (T, N)."""
    start = trees.repeat(steps.start, state.ancestors.shape[1])
    return jax.vmap(trees.take)(trees.delay(start, particle_carries(steps, state)), state.ancestors)
