"""The state of a particle Gibbs chain."""

import math
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pgjax import trees
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import Tree


class Status(IntEnum):
    OK = 0
    UNAVAILABLE = 1  # a weight sum was zero or not finite, or the reference was impossible


class PGState(NamedTuple):
    """The retained θ and path, and the last system of N particles over T times."""

    theta: Theta  # the sampled parameters, on their own scale
    path: Tree  # (T, ...)
    lineage: Array  # (T,), the slot that holds the path at each time
    particles: Tree  # (T, N, ...)
    ancestors: Array  # (T, N), slots at the time before; row 0 is arange(N)
    log_weights: Array  # (T, N), normalised at each time
    log_normalizer: Array  # log Ẑ of the conditional system: not an unbiased estimate
    status: Array
    failed_at: Array  # the first time that failed, or -1


def holding(theta: Theta, path: Tree, lineage: Array, num_particles: int) -> PGState:
    """A state in which every particle is the path."""
    shape = len(lineage), num_particles
    return PGState(
        theta,
        path,
        lineage,
        particles=jax.tree.map(lambda a: jnp.repeat(a[:, None], num_particles, 1), path),
        ancestors=jnp.broadcast_to(jnp.arange(num_particles, dtype=jnp.int32), shape),
        log_weights=jnp.full(shape, -math.log(num_particles), float),
        log_normalizer=jnp.zeros(()),
        status=jnp.int32(Status.OK),
        failed_at=jnp.int32(-1),
    )


def first_failure(failed: Array) -> Array:
    """The first time that is flagged, or -1."""
    length = len(failed)
    first = jnp.where(failed, jnp.arange(length, dtype=jnp.int32), length).min()
    return jnp.where(first < length, first, -1)


def with_failures(state: PGState, failed: Array) -> PGState:
    """Set the status from a flag for each time."""
    first = first_failure(failed)
    return state._replace(status=(first >= 0).astype(jnp.int32), failed_at=first)


def with_path(state: PGState, path: Tree, lineage: Array) -> PGState:
    """Retain a new path, unless the state is unavailable."""
    ok = state.status == Status.OK
    path, lineage = trees.select(ok, (path, lineage), (state.path, state.lineage))
    return state._replace(path=path, lineage=lineage)
