"""Running all chains for a number of iterations, in compiled chunks.

Keys derive from the chain and the iteration, so the size of a chunk does not change the draws.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax.engine import spread
from pgjax.engine.compiler import compiled
from pgjax.engine.group import Batch, run_group
from pgjax.engine.plan import Chain, Plan, Tuning
from pgjax.engine.planner import work
from pgjax.numerics import jaxprs, trees
from pgjax.numerics.trees import Tree
from pgjax.targets.model import ModelTarget

_CHUNK_BYTES, _ALL_CHUNKS_BYTES = 1 << 23, 1 << 28  # of the paths of one chain, and of all
_CHUNK_DRAWS = 200
_CHUNK_WORK = 50_000_000  # particle steps per chain: a fraction of a second
_MOST_INTERLEAVED = 16  # particles; with more, a CPU gains nothing from vectorising chains


class Run(NamedTuple):
    """All that is needed to go on. The chains are stacked along a first axis, on the host."""

    plan: Plan
    tuning: Tuning
    chains: Chain
    iteration: int = 0
    warmed_up_at: int | None = None  # the iteration, once warm-up has ended
    unavailable: int = 0  # sweeps during warm-up


def advance(
    key: Array,
    model: ModelTarget,
    run: Run,
    count: int,
    *,
    thinning: int = 1,
    adapt: bool,
    alone: bool = False,
) -> Iterator[tuple[Run, Batch]]:
    """Make `count` iterations, keeping every `thinning`-th, and yield after each chunk.

    To run `alone` is to use one device, and no other host.
    """
    plan, num_chains = run.plan, trees.length(run.chains)
    own = np.arange(num_chains, dtype=np.int32) if alone else spread.own_share(num_chains)
    mesh = None if alone else spread.local_mesh()
    group = _group_size(plan, -(-len(own) // spread.workers()))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(run.chains.path)) // num_chains
    # Neither number depends on the layout, or the sums of warm-up would round differently.
    rows = int(np.clip(min(_CHUNK_BYTES, _ALL_CHUNKS_BYTES // num_chains) // size, 1, _CHUNK_DRAWS))
    kept = int(np.clip(_CHUNK_WORK // (work(model, plan) * thinning), 1, rows))
    width = group * (mesh.size if mesh else 1)
    groups = np.pad(own, (0, -len(own) % width), "edge").reshape(-1, width)
    everywhere = mesh and jax.NamedSharding(mesh, jax.P())
    key, model, tuning = jax.device_put((key, model, run.tuning), everywhere)

    def chunk(job: tuple[np.ndarray, Chain], start: int) -> tuple[Tree, Batch]:
        span = range(start, min(start + stride, end))
        schedule = np.array([span.start, len(span), thinning, adapt], np.int32)
        made = _chunk(key, job[0], model, tuning, job[1], schedule, plan, rows, mesh)
        chains, batch = jax.tree.map(np.asarray, made)
        filled = len(span) // thinning
        draws, evidence = jax.tree.map(lambda a: a[:filled].swapaxes(0, 1), batch[:2])
        return (job[0], chains), batch._replace(draws=draws, evidence=evidence if adapt else None)

    stride, end = kept * thinning, run.iteration + count
    starts = range(run.iteration, end, stride)
    jobs = [(ids, trees.on_host(run.chains, ids)) for ids in groups]
    for start, results in zip(starts, spread.in_rounds(chunk, jobs, starts, end), strict=True):
        joined = jax.tree.map(lambda *parts: np.concatenate(parts)[: len(own)], *results)
        (_, chains), batch = trees.on_host(
            joined if alone else spread.from_all_hosts(joined), slice(num_chains)
        )
        yield run._replace(chains=chains, iteration=min(start + stride, end)), batch


def _group_size(plan: Plan, num_chains: int) -> int:
    """How many of one worker's chains to vectorise together."""
    if jax.default_backend() != "cpu":
        return num_chains
    if plan.method == "joint":  # chains then share each read of the frame's matrices
        return max(size for size in range(1, 9) if num_chains % size == 0)
    if plan.guided or not plan.plain or plan.plain.num_particles > _MOST_INTERLEAVED:
        return 1
    # Two chains together are slower than one after the other.
    return max(size for size in (1, 3, 4, 5, 6, 7, 8) if num_chains % size == 0)


@compiled("plan", "rows", "mesh")
def _chunk(
    key: Array,
    ids: Array,
    model: ModelTarget,
    tuning: Tuning,
    chains: Chain,
    schedule: Array,
    plan: Plan,
    rows: int,
    mesh: Any,
) -> tuple[Chain, Batch]:
    """Each device of the `mesh`, if there is one, runs its own group."""
    group = partial(run_group, plan=plan, rows=rows)
    if mesh is not None:
        same, split, by_row = jax.P(), jax.P("chains"), jax.P(None, "chains")
        results = split, Batch._make([by_row, by_row, split, split, split, split])
        arguments = same, split, same, same, split, same
        group = _sharded(group, mesh, arguments, results)
    return group(key, ids, model, tuning, chains, schedule)


def _sharded(
    function: Callable[..., Tree], mesh: Any, arguments: Tree, results: Tree
) -> Callable[..., Tree]:
    """`jax.shard_map`, with each empty argument or closed-over constant made anew on the device.

    JAX 0.11.2 crashes when an empty array enters a `shard_map`, but first drops what is not read.
    """

    def local(*args: Tree) -> Tree:
        graph = jaxprs.trace(function, *args)
        given = {v: a if jnp.size(a) else jnp.zeros_like(a) for v, a in graph.bound(*args).items()}
        return graph.result(jaxprs.run(graph.equations, given))

    return jax.shard_map(local, mesh=mesh, in_specs=arguments, out_specs=results, check_vma=False)
