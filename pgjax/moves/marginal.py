"""Moves of θ with the path integrated out, by a particle filter or exactly.

The first is particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, 2010) with
several tries. The conditional filter draws the particle system that goes with the current θ and
path. Each try gets a fresh filter, and the estimates Ẑ then stand in for the likelihoods.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax.kernels.backward import trace_step
from pgjax.kernels.forward import conditional_filter, impossible_times
from pgjax.kernels.state import first_failure, holding
from pgjax.moves.hamiltonian import Metric, Trajectory, parameter_move
from pgjax.moves.tries import Proposal, Tries
from pgjax.numerics import trees
from pgjax.numerics.trees import Tree
from pgjax.targets import summation
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget


class Estimate(NamedTuple):
    log_likelihood: Array  # minus infinity if the filter died
    path: Tree  # traced from that filter
    changed: Array  # (T,), where that is not the reference
    failed_at: Array


def estimates(
    keys: Array,
    model: ModelTarget,
    thetas: Theta,
    path: Tree,
    pinned: Array,
    num_particles: int,
    resampling: str,
) -> Estimate:
    """Filter at each lane of θ, conditionally on `path` in the lanes that are `pinned`."""

    def lane(now: tuple[Array, Theta, Array]) -> Estimate:
        (filter_key, path_key), theta, pinned = jax.random.split(now[0]), *now[1:]
        state = holding(theta, path, jnp.zeros(model.length, jnp.int32), num_particles)
        steps, impossible = model.at(theta), jnp.zeros(model.length, bool)
        state = trace_step(
            path_key,
            conditional_filter(filter_key, steps, state, impossible, resampling, 0, pinned),
        )
        log_likelihood = jnp.where(state.failed_at < 0, state.log_normalizer, -jnp.inf)
        return Estimate(log_likelihood, state.path, (state.lineage != 0) | ~pinned, state.failed_at)

    lanes = keys, thetas, pinned
    if jax.default_backend() == "cpu":
        return lax.map(lane, lanes)
    return jax.vmap(lane)(lanes)


class Marginal(NamedTuple):
    theta: Theta
    found: Estimate
    accepted: Array
    tried: Array | None


def particle_move(
    key: Array,
    model: ModelTarget,
    theta: Theta,
    path: Tree,
    names: Collection[str],
    proposal: Proposal,
    count: int,
    num_particles: int,
    resampling: str,
) -> Marginal:
    """A fresh filter that dies is a rejection. Only the conditional one can fail."""
    tries_key, filter_key = jax.random.split(key)
    tries = Tries(tries_key, model, theta, names, proposal, count)
    keys, pinned = jax.random.split(filter_key, count), jnp.arange(count) == 0
    found = estimates(keys, model, tries.thetas, path, pinned, num_particles, resampling)
    chosen, tried = tries.choose(found.log_likelihood)
    failed_at = jnp.maximum(first_failure(impossible_times(model, theta, path)), found.failed_at[0])
    picked = trees.take(found, chosen)._replace(failed_at=failed_at)
    return Marginal(trees.take(tries.thetas, chosen), picked, chosen != 0, tried)


def enumerated_tries(
    key: Array,
    model: ModelTarget,
    theta: Theta,
    names: Collection[str],
    proposal: Proposal,
    count: int,
) -> tuple[Theta, Array, Array]:
    """θ, whether it moved, and the tries. The path must then be drawn afresh."""
    tries = Tries(key, model, theta, names, proposal, count)
    terms = summation.log_terms(model, tries.thetas, "wide")
    # Differences keep what a sum of large terms would round away.
    chosen, tried = tries.choose((terms - terms[:, :1]).sum(0), terms[:, 0].sum())
    return trees.take(tries.thetas, chosen), chosen != 0, tried


def enumerated_hamiltonian(
    key: Array, model: ModelTarget, theta: Theta, names: Collection[str], metric: Metric
) -> tuple[Theta, Trajectory]:
    """For more parameters than tries can cover. The path must then be drawn afresh."""

    def log_terms(moved: Theta) -> Array:
        return summation.log_terms(model, trees.repeat(moved, 1), "differentiable")

    return parameter_move(key, model, theta, names, log_terms, metric)
