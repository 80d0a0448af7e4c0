"""A whole particle Gibbs sweep, and the state that it starts from."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax import trees
from pgjax._xla.tracing import is_traced
from pgjax.checks import check_choice, check_system_size
from pgjax.smc.backward import simulate_backward, trace_step
from pgjax.smc.feynman_kac import FeynmanKac, Steps, Theta, Update
from pgjax.smc.forward import free_filter, prepared, run_filter
from pgjax.smc.state import PGState, Status, holding
from pgjax.trees import Tree

METHODS = ("backward", "ancestor", "trace")
_SEARCH_PARTICLES, _SEARCH_ATTEMPTS = 128, 50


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
    theta, path = target.checked(theta, path)
    length = trees.length(jax.eval_shape(lambda: target.at(theta).rows))
    check_system_size(num_particles, length)
    lineage = np.zeros(length) if lineage is None else lineage
    if np.shape(lineage) != (length,):
        raise ValueError(f"lineage has shape {np.shape(lineage)}, but needs shape ({length},).")
    if not is_traced(lineage) and not np.isin(lineage, np.arange(num_particles)).all():
        raise ValueError(f"lineage must hold slots from 0 to {num_particles - 1}.")
    lineage = jnp.asarray(lineage, jnp.int32)
    if path is not None:
        return holding(theta, path, lineage, num_particles)
    path, status, failed_at = _search(key, target, theta, max(num_particles, _SEARCH_PARTICLES))
    return holding(theta, path, lineage, num_particles)._replace(status=status, failed_at=failed_at)


@partial(jax.jit, static_argnums=3)
def _search(key: Array, target: FeynmanKac, theta: Theta, size: int) -> tuple[Tree, Array, Array]:
    @jax.jit  # so that the shapes below and the loop share one trace
    def attempt(number: Array) -> tuple[Array, Tree]:
        state = filtered(jax.random.fold_in(key, number), target, theta, size)
        return number + 1, (state.path, state.status, state.failed_at)

    def unfinished(search: tuple[Array, Tree]) -> Array:
        return (search[0] == 0) | (search[1][1] != Status.OK) & (search[0] < _SEARCH_ATTEMPTS)

    theta = target.checked(theta, None)[0]
    nothing = trees.zeros(attempt.eval_shape(jnp.int32(0)))
    return lax.while_loop(unfinished, lambda search: attempt(search[0]), nothing)[1]


def filtered(key: Array, target: FeynmanKac, theta: Theta, num_particles: int) -> PGState:
    """Run the unconditional filter, and trace one path from it."""
    filter_key, path_key = jax.random.split(key)
    system = free_filter(filter_key, target.at(theta), theta, num_particles, "multinomial")[0]
    return trace_step(path_key, system)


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
    (state, steps), (update_key, path_key) = prepared(target, state), jax.random.split(key)
    theta = state.theta
    if update is not None:
        theta = theta | target.updated(update_key, update, theta, state.path)
        steps = target.at(theta)
    impossible = steps.impossible(state.path)
    new = renew_path(path_key, steps, state, resampling, impossible, method, method != "trace")
    return new._replace(theta=trees.select(new.status == Status.OK, theta, state.theta))


def renew_path(
    key: Array,
    steps: Steps,
    state: PGState,
    resampling: str,
    impossible: Array,
    method: str,
    ancestor_sampling: bool,
    conditional: Array | bool = True,
) -> PGState:
    """The filter, and a path drawn from it."""
    filter_key, path_key = jax.random.split(key)
    options = resampling, impossible, ancestor_sampling, conditional
    state = run_filter(filter_key, steps, state, *options)[0]
    if method == "backward":
        return simulate_backward(path_key, steps, state)
    return trace_step(path_key, state)
