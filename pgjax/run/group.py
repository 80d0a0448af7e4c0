"""The compiled loop of one group of chains, and what it records."""

from functools import partial
from typing import Any, NamedTuple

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
    """Make the draws from number `first` up to `end`. Steps begin at `origin`, and every `size`.

    After warm-up, a step that is not used up is left undone, so that a later call repeats it.
    """
    origin, first, end, thinning, adapt = *schedule[:4], schedule[4] > 0
    size = sampler.num_draws

    def one(key: Array, state: State, begin: Array) -> tuple[State, Tree, Tree, Array]:
        key, (chain, own) = jax.random.fold_in(key, begin), state
        chain, info, tried = iterate(key, target, sampler, with_own(tuning, own), chain)
        new, last = (chain, trees.select(adapt, info.adapted, own)), (info.failed_at, tried)
        if info.batch is None:
            record = _record(target, sampler, chain, info.changed, info.accepted)
            return new, trees.repeat((record, info.statistics), 1), last, info.changed
        numbers = begin + jnp.arange(size)
        kept = first + (row_of(begin) + 1 + jnp.arange(size)) * thinning - 1 - begin
        draws, accepted, renewed = trees.take(info.batch, jnp.minimum(kept, size - 1))
        record = jax.vmap(partial(_record, target, sampler))(draws, renewed, accepted)
        changes = (info.batch.renewed & (numbers >= first) & (numbers < end)).sum(dtype=jnp.int32)
        new = trees.select(adapt | (begin + size <= end), new, state)
        return (
            new,
            (record, trees.repeat(info.statistics, 1)),
            last,
            jnp.full(target.length, changes),
        )

    def row_of(begin: Array) -> Array:
        """That of the next draw to keep."""
        return jnp.maximum(begin - first, 0) // thinning

    @jax.jit  # so that the shapes below and the loop share one trace
    def everyone(keys: Array, states: State, begin: Array) -> tuple[State, Tree, Tree, Array]:
        if len(ids) > 1:
            return jax.vmap(one, (0, 0, None))(keys, states, begin)
        return trees.repeat(one(keys[0], jax.tree.map(lambda a: a[0], states), begin), 1)

    def step(loop: tuple[Array, State, Chunk]) -> tuple[Array, State, Chunk]:
        begin, states, chunk = loop
        states, (record, statistics), last, changed = everyone(keys, states, begin)
        draws, z = _written((chunk.draws, chunk.seen[0]), record, row_of(begin))
        seen = z, _written(chunk.seen[1], statistics, row_of(begin) // size)
        failed, made = last[0] >= 0, jnp.minimum(begin + size, end) - jnp.maximum(begin, first)
        changes, failures = chunk.changes + changed, chunk.failures + failed
        done = chunk.done + made * (adapt | ~failed)
        return begin + size, states, Chunk(draws, seen, changes, failures, last, done)

    def unfinished(loop: tuple[Array, State, Chunk]) -> Array:
        return (jnp.maximum(loop[0], first) < end) & (adapt | ~loop[2].failures.any())

    def room(like: Tree, count: int) -> Tree:
        return jax.tree.map(lambda a: jnp.zeros((len(ids), count, *a.shape[2:]), a.dtype), like)

    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, ids)
    _, (record, statistics), last, changed = everyone.eval_shape(keys, states, first)
    none, (draws, z) = jnp.zeros(len(ids), jnp.int32), room(record, rows + size - 1)
    seen, changes = (z, room(statistics, rows // size)), jnp.zeros(changed.shape, jnp.int32)
    empty = Chunk(draws, seen, changes, none, trees.zeros(last), none)
    return lax.while_loop(unfinished, step, (first - (first - origin) % size, states, empty))[1:]


def _written(rows: Tree, new: Tree, row: Array) -> Tree:
    return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, row, 1), rows, new)


def _share(target: ModelTarget, chain: Chain, changed: Array) -> Array:
    is_padding = target.head(lambda name, _: chain.theta[name])[1].is_padding
    if is_padding is None or not jnp.ndim(changed):
        return changed.mean(dtype=float)
    return changed.mean(dtype=float, where=~is_padding)


def _record(
    target: ModelTarget, sampler: Sampler, chain: Chain, changed: Array, accepted: Any
) -> tuple[Draw, Array]:
    stats = {
        "lp": sampler.log_density(target, chain),
        "path_change": _share(target, chain, changed),
    }
    if accepted is not None:
        stats["accepted"] = accepted.astype(float)
    z = unconstrain(target, chain.theta, target.layout.continuous)
    return Draw(*target.outputs(*chain), stats), z
