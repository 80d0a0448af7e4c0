"""The moves as pure functions of a `PGState`, for a loop of your own.

Their tuning is in terms of z = `unconstrained(target, theta)`. Like `sweep`, they read only θ and
the path; the particle system that they pass on belongs to the old θ.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pgjax.kernels.forward import checked
from pgjax.kernels.options import check_count
from pgjax.kernels.state import PGState
from pgjax.moves.given_path import continuous_move
from pgjax.moves.hamiltonian import Metric
from pgjax.moves.tries import Proposal
from pgjax.moves.whitened import gradient_move, multiple_try_move
from pgjax.targets.feynman_kac import FeynmanKac, Theta
from pgjax.targets.guided import Guided
from pgjax.targets.parameters import dimension, unconstrain


def unconstrained(target: FeynmanKac, theta: Theta) -> Array:
    """The continuous parameters as one unconstrained vector, in the prior's order."""
    model = target.model
    return unconstrain(model, model.checked(theta, None)[0], model.layout.continuous)


@partial(jax.jit, static_argnames="num_tries")
def whitened_step(
    key: Array,
    target: FeynmanKac,
    state: PGState,
    *,
    centre: ArrayLike | Sequence[float],
    covariance: ArrayLike | Sequence[float],
    num_tries: int = 32,
) -> PGState:
    """Move θ and the path together, holding the noise of a guided `target` fixed.

    The tries come from a Student-t with this `centre` and `covariance`. Any values are exact; the
    posterior mean and covariance of z mix best.
    """
    check_count("num_tries", num_tries, 3)
    state, names = checked(target, state), target.model.layout.continuous
    factor = _factor(target, covariance)
    mean = jnp.broadcast_to(jnp.asarray(centre, float), len(factor))
    proposal = Proposal(jnp.zeros(1), mean[None], factor[None], jnp.linalg.inv(factor)[None])
    moved = multiple_try_move(
        key, _guided(target), state.theta, state.path, names, proposal, num_tries
    )
    return state._replace(theta=moved.theta, path=moved.path)


@partial(jax.jit, static_argnames="whitened")
def hamiltonian_step(
    key: Array,
    target: FeynmanKac,
    state: PGState,
    *,
    covariance: ArrayLike | Sequence[float],
    step_size: float = 0.5,
    whitened: bool = False,
) -> PGState:
    """Move θ by Hamiltonian Monte Carlo given the path or, if `whitened`, given the guide's noise.

    `covariance` should be near that of z given what is held fixed.
    """
    state, names = checked(target, state), target.model.layout.continuous
    metric = Metric(
        _factor(target, covariance), jnp.log(step_size), jnp.asarray(0.1), jnp.zeros(())
    )
    if whitened:
        moved = gradient_move(key, _guided(target), state.theta, state.path, names, metric)[0]
        return state._replace(theta=moved.theta, path=moved.path)
    theta = continuous_move(key, target.model, state.theta, state.path, names, metric)[0]
    return state._replace(theta=theta)


def _guided(target: FeynmanKac) -> Guided:
    if not isinstance(target, Guided):
        raise TypeError("A whitened move needs a guided target. Pass pgjax.guide(target, anchor).")
    return target


def _factor(target: FeynmanKac, covariance: ArrayLike | Sequence[float]) -> Array:
    size = dimension(target.model, target.model.layout.continuous)
    matrix = jnp.asarray(covariance, float)
    if size == 0:
        raise ValueError("The model has no continuous parameter to move. Use sweep alone.")
    if matrix.shape not in ((), (size,), (size, size)):
        raise ValueError(f"covariance has shape {matrix.shape}. Give it shape ({size}, {size}).")
    return jnp.linalg.cholesky(matrix if matrix.ndim == 2 else matrix * jnp.eye(size))
