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

from pgjax.checks import check_count
from pgjax.model.parameters import dimension, unconstrain
from pgjax.numerics.linalg import dot
from pgjax.samplers import non_centred
from pgjax.samplers.hamiltonian import Hamiltonian
from pgjax.samplers.leapfrog import Metric
from pgjax.samplers.proposals import gaussian_proposal
from pgjax.samplers.protocol import ByChain, Chain
from pgjax.smc.feynman_kac import FeynmanKac, Theta
from pgjax.smc.state import PGState
from pgjax.twisting.twisted import Twisted, model_of


def unconstrained(target: FeynmanKac, theta: Theta) -> Array:
    """The continuous parameters as one unconstrained vector, in the prior's order."""
    model = model_of(target)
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

    The tries come from Student-t laws near this `centre` and `covariance`. Any values are exact;
    the posterior mean and covariance of z mix best.
    """
    check_count("num_tries", num_tries, 3)
    chain, names = Chain(*target.checked(*state[:2])), model_of(target).layout.continuous
    factor = _factor(target, covariance)
    mean = jnp.broadcast_to(jnp.asarray(centre, float), len(factor))
    proposal = gaussian_proposal(mean[None], dot(factor, factor.T)[None])
    moved = non_centred.by_tries(key, _guided(target), chain, names, proposal, num_tries)[0]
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
    chain, names = Chain(*target.checked(*state[:2])), model_of(target).layout.continuous
    metric = ByChain(Metric(_factor(target, covariance), jnp.log(step_size), 0.1, 0.0))
    if whitened:
        moved = non_centred.by_gradient(key, _guided(target), chain, names, metric)[0]
    else:
        moved = Hamiltonian().step(key, model_of(target), metric, chain)[0]
    return state._replace(theta=moved.theta, path=moved.path)


def _guided(target: FeynmanKac) -> Twisted:
    if not isinstance(target, Twisted):
        raise TypeError("A whitened move needs a guided target. Pass pgjax.guide(target, anchor).")
    return target


def _factor(target: FeynmanKac, covariance: ArrayLike | Sequence[float]) -> Array:
    size = dimension(model := model_of(target), model.layout.continuous)
    matrix = jnp.asarray(covariance, float)
    if size == 0:
        raise ValueError("The model has no continuous parameter to move. Use sweep alone.")
    if matrix.shape not in ((), (size,), (size, size)):
        raise ValueError(f"covariance has shape {matrix.shape}. Give it shape ({size}, {size}).")
    return jnp.linalg.cholesky(matrix if matrix.ndim == 2 else matrix * jnp.eye(size))
