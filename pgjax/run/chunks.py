"""Running all chains for a number of iterations, in compiled chunks.

Keys derive from the chain and the iteration, so the size of a chunk does not change the draws.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from pgjax import trees
from pgjax._xla.compiler import compiled, sharded
from pgjax._xla.machine import on_cpu
from pgjax.adaptation.policy import work
from pgjax.model.target import ModelTarget
from pgjax.run import devices
from pgjax.run.group import Chunk, State, run_group
from pgjax.samplers.protocol import ByChain, Chain, Sampler, Tuning, by_chain, with_own
from pgjax.trees import Tree

_CHUNK_BYTES, _ALL_CHUNKS_BYTES = 1 << 23, 1 << 28  # of the paths of one chain, and of all
_CHUNK_DRAWS, _CHUNK_STEPS = 200, 10  # whichever is more
_CHUNK_WORK = 50_000_000  # particle steps per chain: a fraction of a second


class Run(NamedTuple):
    """All that is needed to go on. The chains are stacked along a first axis, on the host."""

    sampler: Sampler
    reason: str  # for that choice
    tuning: Tuning
    chains: Chain
    iteration: int = 0
    warmed_up_at: int | None = None  # the iteration, once warm-up has ended
    unavailable: int = 0  # iterations during warm-up
    extremes: Tree = None  # a low and a high value of each parameter in the last window


def advance(
    key: Array,
    target: ModelTarget,
    run: Run,
    count: int,
    *,
    thinning: int = 1,
    adapt: bool,
    alone: bool = False,
) -> Iterator[tuple[Run, Chunk]]:
    """Make `count` iterations, keeping every `thinning`-th, and yield after each chunk.

    To run `alone` is to use one device, and no other host.
    """
    sampler, num_chains = run.sampler, trees.length(run.chains)
    own = np.arange(num_chains, dtype=np.int32) if alone else devices.own_share(num_chains)
    mesh, group = None if alone else devices.local_mesh(), -(-len(own) // devices.workers())
    if on_cpu():
        group = max((size for size in sampler.group_sizes if group % size == 0), default=1)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(run.chains.path)) // num_chains
    # Neither number depends on the layout, or the sums of warm-up would round differently.
    batch, room = sampler.num_draws, min(_CHUNK_BYTES, _ALL_CHUNKS_BYTES // num_chains) // size
    rows = batch * int(np.clip(room // batch, 1, max(_CHUNK_DRAWS // batch, _CHUNK_STEPS)))
    kept = batch * int(np.clip(_CHUNK_WORK // (work(target, sampler) * thinning), 1, rows // batch))
    width = group * (mesh.size if mesh else 1)
    groups = np.pad(own, (0, -len(own) % width), "edge").reshape(-1, width)
    states = run.chains, by_chain(run.tuning)
    shared = with_own(run.tuning, [ByChain(None)] * len(states[1]))
    everywhere = mesh and jax.NamedSharding(mesh, jax.P())
    key, target, shared = jax.device_put((key, target, shared), everywhere)

    def chunk(job: tuple[np.ndarray, State], start: int) -> tuple[Tree, Chunk]:
        stop, origin = min(start + stride, end), start if adapt else run.warmed_up_at
        schedule = np.array([origin, start, stop, thinning, adapt], np.int32)
        made = _chunk(key, job[0], target, shared, job[1], schedule, sampler, rows, mesh)
        states, chunk = jax.tree.map(np.asarray, made)
        filled = (stop - start) // thinning
        draws, z = trees.on_host((chunk.draws, chunk.seen[0]), np.s_[:, :filled])
        seen = z, trees.on_host(chunk.seen[1], np.s_[:, : -(-filled // batch)])
        return (job[0], states), chunk._replace(draws=draws, seen=seen if adapt else None)

    stride, end = kept * thinning, run.iteration + count
    starts = range(run.iteration, end, stride)
    jobs = [(ids, trees.on_host(states, ids)) for ids in groups]
    for start, results in zip(starts, devices.in_rounds(chunk, jobs, starts, end), strict=True):
        joined = jax.tree.map(lambda *parts: np.concatenate(parts)[: len(own)], *results)
        (_, (chains, adapted)), made = trees.on_host(
            joined if alone else devices.from_all_hosts(joined), slice(num_chains)
        )
        tuning = with_own(run.tuning, adapted)
        yield run._replace(tuning=tuning, chains=chains, iteration=min(start + stride, end)), made


@compiled("sampler", "rows", "mesh")
def _chunk(
    key: Array,
    ids: Array,
    target: ModelTarget,
    tuning: Tuning,
    states: State,
    schedule: Array,
    sampler: Sampler,
    rows: int,
    mesh: Any,
) -> tuple[State, Chunk]:
    """Each device of the `mesh`, if there is one, runs its own group."""
    group = partial(run_group, sampler=sampler, rows=rows)
    if mesh is not None:
        same, split = jax.P(), jax.P("chains")
        group = sharded(group, mesh, (same, split, same, same, split, same), split)
    return group(key, ids, target, tuning, states, schedule)
