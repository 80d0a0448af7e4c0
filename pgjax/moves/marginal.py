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
from pgjax.moves.hamiltonian import Metric, Trajectory, hamiltonian_move
from pgjax.moves.tries import Proposal, Tries
from pgjax.numerics import trees
from pgjax.numerics.trees import Tree
from pgjax.targets.enumeration import Enumeration
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget
from pgjax.targets.parameters import constrain, unconstrain


class Estimate(NamedTuple):
    log_likelihood: Array  # minus infinity if the filter died
    path: Tree  # traced from that filter
    changed: Array  # (T,), where that is not the reference
    failed_at: Array


def estimate(
    key: Array,
    model: ModelTarget,
    theta: Theta,
    path: Tree,
    pinned: Array | bool,
    num_particles: int,
    resampling: str,
) -> Estimate:
    """Filter at `theta`, conditionally on `path` if `pinned`."""
    filter_key, path_key = jax.random.split(key)
    state = holding(theta, path, jnp.zeros(model.length, jnp.int32), num_particles)
    possible = jnp.zeros(model.length, bool)
    state = conditional_filter(filter_key, model.at(theta), state, possible, resampling, 0, pinned)
    state = trace_step(path_key, state)
    log_likelihood = jnp.where(state.failed_at < 0, state.log_normalizer, -jnp.inf)
    return Estimate(log_likelihood, state.path, (state.lineage != 0) | ~pinned, state.failed_at)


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

    def lane(now: tuple[Array, Theta, Array]) -> Estimate:
        return estimate(now[0], model, now[1], path, now[2], num_particles, resampling)

    lanes = jax.random.split(filter_key, count), tries.thetas, jnp.arange(count) == 0
    found = lax.map(lane, lanes, batch_size=None if jax.default_backend() == "cpu" else count)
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
    terms = jax.vmap(lambda theta: Enumeration(model, theta).log_terms("wide"), out_axes=1)(
        tries.thetas
    )
    # Differences sum more accurately than the terms do.
    chosen, tried = tries.choose((terms - terms[:, :1]).sum(0), terms[:, 0].sum())
    return trees.take(tries.thetas, chosen), chosen != 0, tried


def enumerated_hamiltonian(
    key: Array, model: ModelTarget, theta: Theta, names: Collection[str], metric: Metric
) -> tuple[Theta, Trajectory]:
    """For more parameters than tries can cover. The path must then be drawn afresh."""

    def log_terms(z: Array) -> Array:
        moved, log_prior = constrain(model, theta, names, z)
        return jnp.append(Enumeration(model, moved).log_terms("differentiable"), log_prior)

    result = hamiltonian_move(key, log_terms, unconstrain(model, theta, names), metric)
    moved = constrain(model, theta, names, result.position)[0]
    return trees.select(result.accepted, moved, theta), result
