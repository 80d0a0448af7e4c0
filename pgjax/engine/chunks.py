"""Running all chains for a number of iterations, in compiled chunks.

Keys derive from the chain and the iteration, so the size of a chunk does not change the draws.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax.engine import spread
from pgjax.engine.compiler import compiled
from pgjax.engine.iteration import Info, iterate
from pgjax.engine.plan import Chain, Plan, Tuning
from pgjax.engine.planner import work
from pgjax.numerics import trees
from pgjax.numerics.trees import AnyArray, Tree
from pgjax.targets.charts import Charts
from pgjax.targets.continuous import continuous_part
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget
from pgjax.targets.parameters import unconstrain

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


class Draw(NamedTuple):
    theta: Theta  # with its deterministic values
    states: Tree
    stats: dict[str, Array]


class Evidence(NamedTuple):
    """What warm-up learns from."""

    z: AnyArray
    coordinates: AnyArray  # of the path
    secant: AnyArray
    log_step: AnyArray
    tried: AnyArray


class Batch(NamedTuple):
    """One chunk of every chain. Draws and evidence have leading axes (chain, draw)."""

    draws: Draw
    evidence: Evidence
    changes: Array  # (chain, T), the number of iterations that changed the path
    failures: Array  # (chain,)
    last: Info  # of the last iteration made
    done: Array  # (chain,), iterations; fewer than asked if a sweep failed after warm-up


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

    def chunk(job: tuple[np.ndarray, Chain], span: range) -> tuple[Tree, Batch]:
        schedule = np.array([span.start, len(span), thinning, adapt], np.int32)
        made = _chunk(key, job[0], model, tuning, job[1], schedule, plan, rows, mesh)
        chains, batch = jax.tree.map(np.asarray, made)
        filled = len(span) // thinning
        draws, evidence = jax.tree.map(lambda a: a[:filled].swapaxes(0, 1), batch[:2])
        return (job[0], chains), batch._replace(draws=draws, evidence=evidence if adapt else None)

    iterations, size = range(run.iteration, run.iteration + count), kept * thinning
    spans = [iterations[start : start + size] for start in range(0, count, size)]
    jobs = [(ids, trees.on_host(run.chains, ids)) for ids in groups]
    for span, results in zip(spans, spread.in_rounds(chunk, jobs, spans, range(0)), strict=True):
        joined = jax.tree.map(lambda *parts: np.concatenate(parts)[: len(own)], *results)
        (_, chains), batch = trees.on_host(
            joined if alone else spread.from_all_hosts(joined), slice(num_chains)
        )
        yield run._replace(chains=chains, iteration=span.stop), batch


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
        group = jax.shard_map(
            group, mesh=mesh, in_specs=arguments, out_specs=results, check_vma=False
        )
    return group(key, ids, model, tuning, chains, schedule)


def run_group(
    key: Array,
    ids: Array,
    model: ModelTarget,
    tuning: Tuning,
    chains: Chain,
    schedule: Array,
    plan: Plan,
    rows: int,
) -> tuple[Chain, Batch]:
    first, count, thinning, adapt = schedule[0], schedule[1], schedule[2], schedule[3] > 0

    def one(key: Array, chain: Chain, iteration: Array) -> tuple[Chain, Info, Tree]:
        chain, info = iterate(jax.random.fold_in(key, iteration), model, plan, tuning, chain, adapt)
        return chain, info._replace(trajectory=None, tried=None), _record(model, plan, chain, info)

    @jax.jit  # so that the shapes below and the loop share one trace
    def everyone(keys: Array, chains: Chain, iteration: Array) -> tuple[Chain, Info, Tree]:
        if len(ids) > 1:
            return jax.vmap(one, (0, 0, None))(keys, chains, iteration)
        return trees.repeat(one(keys[0], jax.tree.map(lambda a: a[0], chains), iteration), 1)

    def step(state: tuple[Array, Chain, Batch]) -> tuple[Array, Chain, Batch]:
        i, chains, batch = state
        chains, info, record = everyone(keys, chains, first + i)
        draws, evidence = jax.tree.map(
            lambda rows, row: lax.dynamic_update_index_in_dim(rows, row, i // thinning, 0),
            (batch.draws, batch.evidence),
            record,
        )
        failed = info.failed_at >= 0
        changes, failures = batch.changes + info.changed, batch.failures + failed
        done = batch.done + (adapt | ~failed)
        return i + 1, chains, Batch(draws, evidence, changes, failures, info, done)

    def unfinished(state: tuple[Array, Chain, Batch]) -> Array:
        return (state[0] < count) & (adapt | ~state[2].failures.any())

    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, ids)
    _, info, record = trees.zeros(everyone.eval_shape(keys, chains, first))
    none = jnp.zeros(len(ids), jnp.int32)
    changes = jnp.zeros(info.changed.shape, jnp.int32)
    draws, evidence = trees.repeat(record, rows)
    empty = Batch(draws, evidence, changes, none, info, none)
    return lax.while_loop(unfinished, step, (jnp.int32(0), chains, empty))[1:]


def _record(model: ModelTarget, plan: Plan, chain: Chain, info: Info) -> tuple[Draw, Evidence]:
    theta, path, metric = chain
    steps = model.at(theta)
    stats = {"lp": model.log_prior(theta) + steps.log_terms(path).sum()}
    stats["path_change"] = info.changed.mean(dtype=float)
    if plan.continuous or plan.hamiltonian:
        stats["accepted"] = info.acceptance
    posterior, states = model.outputs(theta, path)
    secant = None
    if info.trajectory is not None:
        secant = trees.select(info.trajectory.acceptance < 0.05, (0.0, 0.0), info.trajectory.secant)
    part, own = continuous_part(model, path) if plan.records_path else (model, path)
    evidence = Evidence(
        unconstrain(model, theta, model.layout.continuous),
        Charts(part.at(theta)).locate_path(own) if plan.records_path else None,
        secant,
        metric.log_step,
        info.tried,
    )
    return Draw(posterior, states, stats), evidence
