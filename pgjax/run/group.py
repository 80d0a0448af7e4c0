"""The compiled loop of one group of chains, and what it records."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax import trees
from pgjax.model.parameters import unconstrain
from pgjax.model.target import ModelTarget
from pgjax.samplers.protocol import ByChain, Chain, Info, Sampler, Tuning, with_own
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import Tree

State = tuple[Chain, tuple[ByChain, ...]]  # a chain, and its own parts of the tuning


class Draw(NamedTuple):
    theta: Theta  # with its deterministic values
    states: Tree
    stats: dict[str, Array]


class Chunk(NamedTuple):
    """Of every chain. The first two fields have leading axes (chain, draw)."""

    draws: Draw
    seen: tuple[Array, Tree]  # for warm-up: the unconstrained θ, and the sampler's statistics
    changes: Array  # (chain, T), the number of iterations that changed the path
    failures: Array  # (chain,)
    last: tuple[Array, Theta]  # of the last iteration: where it failed, and the θ that it tried
    done: Array  # (chain,), iterations; fewer than asked if one failed after warm-up


def iterate(
    key: Array, target: ModelTarget, sampler: Sampler, tuning: Tuning, chain: Chain
) -> tuple[Chain, Info, Theta]:
    """A step, and the θ that it tried. If it is unavailable, the chain stays as it was."""
    moved, info = sampler.step(key, target, tuning, chain)
    return trees.select(info.failed_at < 0, Chain(*moved), chain), info, moved[0]


def run_group(
    key: Array,
    ids: Array,
    target: ModelTarget,
    tuning: Tuning,
    states: State,
    schedule: Array,
    sampler: Sampler,
    rows: int,
) -> tuple[State, Chunk]:
    first, count, thinning, adapt = schedule[0], schedule[1], schedule[2], schedule[3] > 0

    def one(key: Array, state: State, iteration: Array) -> tuple[State, Tree, Tree, Array]:
        key, (chain, own) = jax.random.fold_in(key, iteration), state
        chain, info, tried = iterate(key, target, sampler, with_own(tuning, own), chain)
        seen = unconstrain(target, chain.theta, target.layout.continuous), info.statistics
        state = chain, trees.select(adapt, info.adapted, own)
        return state, (_draw(target, chain, info), seen), (info.failed_at, tried), info.changed

    @jax.jit  # so that the shapes below and the loop share one trace
    def everyone(keys: Array, states: State, iteration: Array) -> tuple[State, Tree, Tree, Array]:
        if len(ids) > 1:
            return jax.vmap(one, (0, 0, None))(keys, states, iteration)
        return trees.repeat(one(keys[0], jax.tree.map(lambda a: a[0], states), iteration), 1)

    def step(loop: tuple[Array, State, Chunk]) -> tuple[Array, State, Chunk]:
        i, states, chunk = loop
        states, record, last, changed = everyone(keys, states, first + i)
        draws, seen = jax.tree.map(
            lambda rows, row: lax.dynamic_update_index_in_dim(rows, row, i // thinning, 0),
            chunk[:2],
            record,
        )
        failed = last[0] >= 0
        changes, failures = chunk.changes + changed, chunk.failures + failed
        done = chunk.done + (adapt | ~failed)
        return i + 1, states, Chunk(draws, seen, changes, failures, last, done)

    def unfinished(loop: tuple[Array, State, Chunk]) -> Array:
        return (loop[0] < count) & (adapt | ~loop[2].failures.any())

    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, ids)
    _, record, last, changed = trees.zeros(everyone.eval_shape(keys, states, first))
    none, (draws, seen) = jnp.zeros(len(ids), jnp.int32), trees.repeat(record, rows)
    empty = Chunk(draws, seen, changed.astype(jnp.int32), none, last, none)
    return lax.while_loop(unfinished, step, (jnp.int32(0), states, empty))[1:]


def _draw(target: ModelTarget, chain: Chain, info: Info) -> Draw:
    stats = {"lp": target.log_joint(*chain), "path_change": info.changed.mean(dtype=float)}
    if info.accepted is not None:
        stats["accepted"] = info.accepted
    return Draw(*target.outputs(*chain), stats)
