"""Choosing among many values of θ, given a likelihood for each that is computed elsewhere.

They are the current value, a few near it, and the rest independent. First one of the near values
is drawn (Tjelmeland, 2004). Since the independent tries do not depend on it, they then serve for a
second, importance-resampling draw.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from pgjax import trees
from pgjax.model.parameters import constrain, unconstrain
from pgjax.model.target import ModelTarget
from pgjax.numerics.categorical import weights_from
from pgjax.numerics.logs import finite
from pgjax.numerics.noise import Source
from pgjax.samplers.proposals import FREEDOM, Proposal
from pgjax.samplers.protocol import Info
from pgjax.smc.feynman_kac import Theta


class Tries:
    """`count` values of θ, of which the first is the current one."""

    def __init__(
        self,
        key: Array,
        model: ModelTarget,
        theta: Theta,
        names: Collection[str],
        proposal: Proposal,
        count: int,
    ) -> None:
        source, current, near = Source(key), unconstrain(model, theta, names), max(count // 8, 2)
        normals = source.normal((count, len(current)))
        uniforms = source.uniform((count, FREEDOM // 2 + 4))  # the first row's serve the whole move
        component = weights_from(proposal.log_shares).draw(uniforms[:, -1])
        centres, factors = trees.take((proposal.centres, proposal.factors), component)

        # The near values and the current one are exchangeable: all lie around one random pivot.
        walk = (normals[:near, None] * factors[0]).sum(-1) * 1.5 * 0.05 ** uniforms[0, 0]
        chi_squared = -2 * jnp.log(uniforms[near:, : FREEDOM // 2]).sum(-1, keepdims=True)
        leaps = (normals[near:, None] * factors[near:]).sum(-1) * jnp.sqrt(FREEDOM / chi_squared)
        z = jnp.concatenate([current + (walk - walk[0]), centres[near:] + leaps])

        thetas, self._log_priors = jax.vmap(lambda z: constrain(model, theta, names, z))(z)
        self.thetas = trees.select(jnp.arange(count) == 0, trees.repeat(theta, count), thetas)
        self._z, self._near, self._uniforms, self._proposal = z, near, uniforms[0], proposal

    def choose(
        self, log_likelihoods: Array, constant: Array | float | None = 0.0
    ) -> tuple[Array, Info]:
        """The lane to move to. Statistics: each try's z, its log density and the proposal's.

        The true log likelihoods are these plus `constant`; None if that varies and is unknown.
        """
        lanes, near = jnp.arange(len(self._z)), self._near
        log_density = finite(log_likelihoods + self._log_priors, -jnp.inf)
        held = weights_from(log_density[:near]).draw(self._uniforms[-2])
        log_proposal = jax.vmap(self._proposal.log_density)(self._z)
        log_weights = log_density - log_proposal
        if constant is None:
            constant = -finite(jax.nn.logsumexp(log_weights[near:]))
        log_weights = jnp.where((lanes >= near) | (lanes == held), log_weights, -jnp.inf)
        chosen = jnp.where(
            log_density[0] > -jnp.inf, _leave(self._uniforms[-4:-2], log_weights, held), 0
        )
        independent = jnp.where(lanes >= near, log_density + constant, -jnp.inf)
        tried = jnp.column_stack([self._z, independent, log_proposal])
        return chosen, Info(accepted=chosen != 0, statistics=tried)


def _leave(uniforms: Array, log_weights: Array, held: Array) -> Array:
    """Metropolised Gibbs (Liu, 1996): it stays at `held` less often than a plain draw."""
    lanes = jnp.arange(len(log_weights))
    others = weights_from(jnp.where(lanes == held, -jnp.inf, log_weights))
    proposed = others.draw(uniforms[0])
    back = jax.nn.logsumexp(jnp.where(lanes == proposed, -jnp.inf, log_weights))
    return jnp.where(jnp.log(uniforms[1]) < others.log_total - back, proposed, held)
