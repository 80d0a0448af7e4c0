"""The particle filter, conditional on a reference path or not."""

import math
from functools import partial

import chex
import jax
import jax.numpy as jnp
from jax import Array

from pgjax import trees
from pgjax._xla.loops import scan
from pgjax.checks import check_choice
from pgjax.numerics.categorical import Weights, weights_from
from pgjax.numerics.noise import Source
from pgjax.smc.ancestry import draw_parent, memory_of, steps_ahead
from pgjax.smc.feynman_kac import FeynmanKac, Steps, Theta
from pgjax.smc.resampling import SCHEMES
from pgjax.smc.state import PGState, holding, with_failures
from pgjax.trees import Tree

# Noise for up to this many particles is drawn before the loop; more fill a vector step by step.
MOST_IN_ADVANCE = 128


@partial(jax.jit, static_argnames=("ancestor_sampling", "resampling"))
def cpf_step(
    key: Array,
    target: FeynmanKac,
    state: PGState,
    *,
    ancestor_sampling: bool = False,
    resampling: str = "multinomial",
) -> PGState:
    """Run the conditional particle filter at `state.theta` (Andrieu, Doucet and Holenstein, 2010).

    The reference `state.path` sits in the slots `state.lineage`, and both are left as they are.
    Its parent is its own past or, with `ancestor_sampling`, is drawn from the backward law
    (Lindsten, Jordan and Schön, 2014). The result holds the new particle system and its status.
    """
    state, steps = prepared(target, state)
    impossible = steps.impossible(state.path)
    return run_filter(key, steps, state, resampling, impossible, ancestor_sampling)[0]


def run_filter(
    key: Array,
    steps: Steps,
    state: PGState,
    resampling: str,
    impossible: Array | bool,
    ancestor_sampling: bool = False,
    conditional: Array | bool = True,
) -> tuple[PGState, Array]:
    """The new particle system, and the log of the weight sum at each time.

    The reference x* is `state.path`, and its slots b are `state.lineage`. Unless `conditional`,
    those slots are drawn like any other. Time 0 needs no case of its own: all its parents are
    `steps.start`.
    """
    check_choice("resampling", resampling, SCHEMES)
    scheme, (length, size) = SCHEMES[resampling], state.log_weights.shape
    slots, memory = jnp.arange(size, dtype=jnp.int32), memory_of(steps) if ancestor_sampling else 0

    def step(cloud: tuple[Array, Tree, Weights], now: dict[str, Tree]) -> tuple[Tree, Tree]:
        time, carries, weights = cloud
        row, is_reference = now["row"], slots == now["slot"]
        uniforms, noise, parent_uniforms = now["randomness"] or randomness(Source(key, time), ())

        # A[t, b[t]] = b[t - 1], or is drawn from the backward law. Pinned across the units of a
        # panel, the reference would freeze all but the last ones.
        keeps = conditional if steps.restarts is None else conditional & ~now["restarts"]
        parent, has_parent = now["parent"], True
        if ancestor_sampling:
            future = now["ahead"], now["future"]
            parent, has_parent = draw_parent(steps, carries, weights.log, *future, parent_uniforms)
        elif keeps is not True:
            parent = jnp.where(keeps, parent, weights.draw(parent_uniforms[0]))

        # For i ≠ b[t], A[t, i] is drawn with the probabilities W[t - 1].
        others = scheme.others(uniforms, weights, now["slot"], parent)
        ancestors = jnp.where(is_reference, parent, others)
        parents = trees.take(carries, ancestors)

        # For i ≠ b[t], X[t, i] is drawn from the proposal given its parent. X[t, b[t]] = x*[t].
        draws = jax.vmap(steps.propose, (0, None, 0))(parents, row, noise)
        if conditional is not False:
            reference = trees.repeat(now["reference"], size)
            draws = trees.select(is_reference & conditional, reference, draws)

        # The incremental weights a[t], and W[t] = a[t] / Σ a[t], or 1 / N if that is undefined.
        weights = weights_from(jax.vmap(steps.log_potential, (0, None, 0))(parents, row, draws))
        log_total = jnp.where(has_parent, weights.log_total, jnp.nan)

        carries = jax.vmap(steps.advance, (0, None, 0))(parents, row, draws)
        ancestors = jnp.where(time == 0, slots, ancestors)
        return (time + 1, carries, weights), (draws, ancestors, weights.log, log_total)

    def randomness(source: Source, times: tuple[int, ...]) -> tuple[Array, Tree, Array]:
        uniforms = source.uniform((*times, scheme.num_uniforms(size)))
        return uniforms, steps.noise(source, (*times, size)), source.uniform((*times, 2))

    rows = {
        "row": steps.rows,
        "reference": state.path,
        "slot": state.lineage,
        "parent": trees.roll(state.lineage, 1),
        "restarts": steps.restarts,
        "ahead": steps_ahead(steps, 0, memory),
        "future": [trees.roll(state.path, -lead) for lead in range(memory)],
        "randomness": randomness(Source(key), (length,)) if size <= MOST_IN_ADVANCE else None,
    }
    even = Weights(jnp.zeros(size), jnp.ones(size), jnp.arange(1.0, size + 1), jnp.zeros(()))
    start = jnp.int32(0), trees.repeat(steps.start, size), even
    particles, ancestors, log_weights, log_totals = scan(step, start, rows, mode=steps.mode)[1]

    # Ẑ = Π Σ a[t] / N. A sum that is zero or not finite makes the sweep unavailable, as does a
    # reference outside the good set.
    log_normalizer = (log_totals - math.log(size)).sum()
    in_range = (state.lineage >= 0) & (state.lineage < size)
    own = jax.vmap(trees.take)(log_weights, jnp.where(in_range, state.lineage, 0))
    failed = ~jnp.isfinite(log_totals) | impossible | ~in_range | (conditional & (own == -jnp.inf))
    system = PGState(*state[:3], particles, ancestors, log_weights, log_normalizer, *state[-2:])
    return with_failures(system, failed), log_totals


def free_filter(
    key: Array, steps: Steps, theta: Theta, num_particles: int, resampling: str
) -> tuple[PGState, Array]:
    """`run_filter` without a reference."""
    blank = holding(theta, None, jnp.zeros(trees.length(steps.rows), jnp.int32), num_particles)
    system, log_totals = run_filter(key, steps, blank, resampling, False, conditional=False)
    return system._replace(path=jax.tree.map(lambda a: a[:, 0], system.particles)), log_totals


def prepared(target: FeynmanKac, state: PGState) -> tuple[PGState, Steps]:
    """A user's `state`, checked, and the target at its θ."""
    theta, path = target.checked(state.theta, state.path)
    steps, lineage = target.at(theta), jnp.asarray(state.lineage, jnp.int32)
    times = (trees.length(steps.rows),)
    chex.assert_tree_shape_prefix((path, lineage), times, exception_type=ValueError)
    return state._replace(theta=theta, path=path, lineage=lineage), steps
