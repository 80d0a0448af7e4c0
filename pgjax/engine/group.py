"""The compiled loop of one group of chains, and what it records."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax.engine.iteration import Info, iterate
from pgjax.engine.plan import Chain, Plan, Tuning
from pgjax.numerics import trees
from pgjax.numerics.trees import AnyArray, Tree
from pgjax.targets.charts import Charts
from pgjax.targets.continuous import continuous_part
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget
from pgjax.targets.parameters import unconstrain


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
