"""The particle filter, conditional on a reference path or not."""

import math
from functools import partial

import chex
import jax
import jax.numpy as jnp
from jax import Array

from pgjax.kernels.lookahead import bounded_memory, draw_parent, steps_ahead
from pgjax.kernels.options import check_choice
from pgjax.kernels.resampling import SCHEMES
from pgjax.kernels.state import PGState, holding, with_failures
from pgjax.numerics import trees
from pgjax.numerics.categorical import Weights, weights_from
from pgjax.numerics.loops import scan
from pgjax.numerics.noise import Source
from pgjax.numerics.trees import Tree
from pgjax.targets.feynman_kac import FeynmanKac, Steps, Theta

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
    state = checked(target, state)
    memory = bounded_memory(target) if ancestor_sampling else 0
    impossible = impossible_times(target, state.theta, state.path)
    return conditional_filter(key, target.at(state.theta), state, impossible, resampling, memory)


def checked(target: FeynmanKac, state: PGState) -> PGState:
    target.model.check_unchanged()
    theta, path = target.model.checked(state.theta, state.path)
    chex.assert_shape(state.lineage, (target.length,), exception_type=ValueError)
    return state._replace(theta=theta, path=path, lineage=jnp.asarray(state.lineage, jnp.int32))


def impossible_times(target: FeynmanKac, theta: Theta, path: Tree) -> Array:
    """Where the density along `path` is zero or undefined; everywhere if the prior's is."""
    model = target.model
    return ~jnp.isfinite(model.log_terms(theta, path)) | ~(model.log_prior(theta) > -jnp.inf)


def conditional_filter(
    key: Array,
    steps: Steps,
    state: PGState,
    impossible: Array,
    resampling: str,
    memory: int,
    pinned: Array | bool = True,
) -> PGState:
    """`run_filter` with a reference if `pinned`, and the status that follows."""
    system, log_totals = run_filter(
        key, steps, state, resampling, conditional=pinned, memory=memory
    )
    in_range = (state.lineage >= 0) & (state.lineage < state.log_weights.shape[1])
    reference = jax.vmap(trees.take)(system.log_weights, jnp.where(in_range, state.lineage, 0))
    failed = impossible | ~in_range | (pinned & (reference == -jnp.inf)) | ~jnp.isfinite(log_totals)
    return with_failures(system, failed)


def free_filter(
    key: Array, target: FeynmanKac, theta: Theta, num_particles: int, resampling: str
) -> tuple[PGState, Array]:
    """`run_filter` without a reference, and the status that follows."""
    lineage = jnp.zeros(target.length, jnp.int32)
    blank = holding(theta, target.model.blank_path(), lineage, num_particles)
    system, log_totals = run_filter(key, target.at(theta), blank, resampling, conditional=False)
    return with_failures(system, ~jnp.isfinite(log_totals)), log_totals


def run_filter(
    key: Array,
    steps: Steps,
    state: PGState,
    resampling: str,
    *,
    conditional: Array | bool,
    memory: int = 0,
) -> tuple[PGState, Array]:
    """The new particle system, and the log of the weight sum at each time.

    A positive `memory` turns on ancestor sampling, which looks that many steps ahead.
    """
    check_choice("resampling", resampling, SCHEMES)
    scheme, (length, size) = SCHEMES[resampling], state.log_weights.shape
    slots = jnp.arange(size, dtype=jnp.int32)

    def randomness(source: Source, times: tuple[int, ...]) -> tuple[Array, Tree, Array]:
        uniforms = source.uniform((*times, scheme.num_uniforms(size)))
        return uniforms, steps.noise(source, (*times, size)), source.uniform((*times, 2))

    in_advance = size <= MOST_IN_ADVANCE
    rows = {
        "row": steps.rows,
        "reference": state.path,
        "slot": state.lineage,
        "parent": trees.roll(state.lineage, 1),
        "restarts": steps.restarts,
        "ahead": steps_ahead(steps, 0, memory),
        "future": [trees.roll(state.path, -lead) for lead in range(memory)],
        "randomness": randomness(Source(key), (length,)) if in_advance else None,
    }

    def step(cloud: tuple[Array, Tree, Weights], now: dict[str, Tree]) -> tuple[Tree, Tree]:
        time, carries, weights = cloud
        row, is_reference = now["row"], slots == now["slot"]
        uniforms, noise, parent_uniforms = now["randomness"] or randomness(Source(key, time), ())

        # Pinned across a panel's units, the reference would freeze all but the last ones.
        keeps = conditional if steps.restarts is None else conditional & ~now["restarts"]
        parent, has_parent = now["parent"], True
        if memory:
            future = now["ahead"], now["future"]
            parent, has_parent = draw_parent(steps, carries, weights.log, *future, parent_uniforms)
        elif keeps is not True:
            parent = jnp.where(keeps, parent, weights.draw(parent_uniforms[0]))
        others = scheme.others(uniforms, weights, now["slot"], parent)
        ancestors = jnp.where(is_reference, parent, others)
        parents = trees.take(carries, ancestors)

        draws = jax.vmap(steps.propose, (0, None, 0))(parents, row, noise)
        if conditional is not False:
            draws = trees.select(
                is_reference & conditional, trees.repeat(now["reference"], size), draws
            )

        weights = weights_from(jax.vmap(steps.log_potential, (0, None, 0))(parents, row, draws))
        carries = jax.vmap(steps.advance, (0, None, 0))(parents, row, draws)
        log_total = jnp.where(has_parent, weights.log_total, jnp.nan)
        ancestors = jnp.where(time == 0, slots, ancestors)
        return (time + 1, carries, weights), (draws, ancestors, weights.log, log_total)

    even = Weights(jnp.zeros(size), jnp.ones(size), jnp.arange(1.0, size + 1), jnp.zeros(()))
    particles, ancestors, log_weights, log_totals = scan(
        step, (jnp.int32(0), trees.repeat(steps.start, size), even), rows
    )[1]
    log_normalizer = (log_totals - math.log(size)).sum()
    system = state._replace(
        particles=particles,
        ancestors=ancestors,
        log_weights=log_weights,
        log_normalizer=log_normalizer,
    )
    return system, log_totals
