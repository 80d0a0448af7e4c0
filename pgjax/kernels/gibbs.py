"""A whole particle Gibbs sweep, and the state that it starts from."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array, lax
from jax.core import Tracer

from pgjax.kernels.backward import simulate_backward, trace_step
from pgjax.kernels.forward import checked, conditional_filter, free_filter, impossible_times
from pgjax.kernels.lookahead import bounded_memory
from pgjax.kernels.options import METHODS, check_choice, check_system_size
from pgjax.kernels.state import PGState, Status, holding
from pgjax.numerics import trees
from pgjax.numerics.fingerprints import fingerprint
from pgjax.numerics.trees import Tree
from pgjax.targets.feynman_kac import FeynmanKac, Steps, Theta

Update = Callable[..., dict[str, Any]]

_SEARCH_PARTICLES = 128
_SEARCH_ATTEMPTS = 50


def init(
    key: Array,
    target: FeynmanKac,
    theta: Theta,
    *,
    num_particles: int,
    path: Tree | None = None,
    lineage: Any = None,
) -> PGState:
    """A first state. A given `path` and `lineage` are kept as they are, even if impossible.

    Without a path, one of positive density is found by filtering; if repeated filters find none,
    the status is `UNAVAILABLE`. The default lineage is slot 0 throughout.
    """
    check_system_size(num_particles, target.length)
    theta, path = target.model.checked(theta, path)
    lineage = _checked_lineage(lineage, target.length, num_particles)
    if path is not None:
        return holding(theta, path, lineage, num_particles)
    found = _search(key, target, theta, max(num_particles, _SEARCH_PARTICLES))
    state = holding(theta, found[0], lineage, num_particles)
    return state._replace(status=found[1], failed_at=found[2])


def _checked_lineage(lineage: Any, length: int, num_particles: int) -> Array:
    if lineage is None:
        return jnp.zeros(length, jnp.int32)
    if np.shape(lineage) != (length,):
        raise ValueError(f"lineage has shape {np.shape(lineage)}, but needs shape ({length},).")
    concrete = not isinstance(lineage, Tracer)
    if concrete and not np.isin(lineage, np.arange(num_particles)).all():
        raise ValueError(f"lineage must hold slots from 0 to {num_particles - 1}.")
    return jnp.asarray(lineage, jnp.int32)


@partial(jax.jit, static_argnums=3)
def _search(key: Array, target: FeynmanKac, theta: Theta, size: int) -> tuple[Tree, Array, Array]:
    def attempt(search: tuple[int, Tree]) -> tuple[int, Tree]:
        state = filtered(jax.random.fold_in(key, search[0]), target, theta, size)
        return search[0] + 1, (state.path, state.status, state.failed_at)

    def unfinished(search: tuple[int, Tree]) -> Array:
        return (search[1][1] != Status.OK) & (search[0] < _SEARCH_ATTEMPTS)

    target.model.check_unchanged()
    nothing = target.model.blank_path(), jnp.int32(Status.UNAVAILABLE), jnp.int32(0)
    return lax.while_loop(unfinished, attempt, (0, nothing))[1]


def filtered(key: Array, target: FeynmanKac, theta: Theta, num_particles: int) -> PGState:
    """Run the unconditional filter, and trace one path from it."""
    filter_key, path_key = jax.random.split(key)
    return trace_step(
        path_key, free_filter(filter_key, target, theta, num_particles, "multinomial")[0]
    )


@partial(jax.jit, static_argnames=("update", "method", "resampling"))
def sweep(
    key: Array,
    target: FeynmanKac,
    state: PGState,
    *,
    update: Update | None = None,
    method: str = "backward",
    resampling: str = "multinomial",
) -> PGState:
    """Update θ given the path, run the conditional filter at the new θ, and draw a new path.

    `update(key, theta, path, y)` returns new values for some or all of θ; without it θ is fixed.
    `method` is "backward" (ancestor sampling, then `backward_step`), "ancestor" (ancestor
    sampling, then `trace_step`) or "trace". Only θ, the path and the lineage are read. If the
    status is `UNAVAILABLE`, those three are the old ones.
    """
    check_choice("method", method, METHODS)
    state = checked(target, state)
    update_key, path_key = jax.random.split(key)
    theta = state.theta
    if update is not None:
        theta = theta | run_update(update_key, target, update, theta, state.path)
    memory = 0 if method == "trace" else bounded_memory(target)
    new = renew_path(
        path_key,
        target.at(theta),
        state,
        impossible_times(target, theta, state.path),
        resampling,
        ancestor_memory=memory,
        backward_memory=memory if method == "backward" else 0,
    )
    return new._replace(theta=trees.select(new.status == Status.OK, theta, state.theta))


def renew_path(
    key: Array,
    steps: Steps,
    state: PGState,
    impossible: Array,
    resampling: str,
    *,
    ancestor_memory: int,
    backward_memory: int,
) -> PGState:
    """The filter and the path draw. A memory of 0 pins the parent, or traces the path."""
    filter_key, path_key = jax.random.split(key)
    state = conditional_filter(filter_key, steps, state, impossible, resampling, ancestor_memory)
    if backward_memory:
        return simulate_backward(path_key, steps, state, backward_memory)
    return trace_step(path_key, state)


@dataclass(frozen=True)
class _Stamped:
    __wrapped__: Update
    fingerprint: str

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.__wrapped__(*args, **kwargs)


def as_it_reads_now(update: Update, target: FeynmanKac) -> Update:
    """`update`, equal to an earlier one only if it still computes the same."""

    def run(key: Array, target: FeynmanKac, theta: Theta) -> Theta:
        return run_update(key, target, update, theta, target.model.blank_path())

    theta = target.model.layout.blank_theta()
    return _Stamped(update, fingerprint(run, jax.random.key(0), target, theta))


def run_update(key: Array, target: FeynmanKac, update: Update, theta: Theta, path: Tree) -> Theta:
    """Call a user's update, and check what it returns."""
    model = target.model
    given = model.program.given(model.data)
    if model.program.hides_point_masses(model.data):
        path = model.at(theta).reports(path)
    extra = {
        name: given[name] for name in [*inspect.signature(update).parameters][4:] if name in given
    }
    with numpyro.validation_enabled(False):
        values = update(key, model.completed(theta, fixed=True), path, given["y"], **extra)
    return model.layout.checked_parameters(values, "The result of update")
