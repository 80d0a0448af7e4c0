"""Hamiltonian Monte Carlo on θ and the path's noise together, for wide states.

With many coordinates no particle comes near the reference, and a twist for each θ costs their
number cubed. So one is frozen into a transport map, all but the model's own transition. It maps
noise ε onto paths, ε is nearly standard normal, and that part of the dynamics is integrated exactly
(Shahbaba, Lan, Johnson and Neal, 2014).
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pgjax import trees
from pgjax.model.parameters import constrain, positions, unconstrain
from pgjax.model.target import ModelTarget
from pgjax.numerics.logs import add_logs
from pgjax.samplers import metrics
from pgjax.samplers.leapfrog import hamiltonian_move
from pgjax.samplers.move import Move
from pgjax.samplers.protocol import Chain, Info, Start, Tuning
from pgjax.samplers.window import Window
from pgjax.twisting.anchor import located
from pgjax.twisting.bijectors import Bijectors
from pgjax.twisting.transport import Placed
from pgjax.twisting.transport_fit import TransportFit
from pgjax.twisting.twisted import check_guidable


@dataclass(frozen=True)
class TransportHamiltonian(Move):
    """Its tuning is the map, and a metric."""

    num_tries: int = field(default=0, init=False)

    def start(self, key: Array, target: ModelTarget, chains: Start) -> Tuning:
        (theta, path), names = trees.on_host(chains[:2], 0), self.moves(target)
        fit, moved = TransportFit(target, theta, names), positions(target, names)
        start = chains.anchor.path if chains.anchor else located(target, theta, path)
        if (transport := fit.at(chains.z[0, moved], chains.scale[moved], start)) is None:
            raise ValueError("The model has no Gaussian approximation at its start. Give `init`.")
        return transport, metrics.first_metric(chains.scale[moved], len(chains.z))

    def step(
        self, key: Array, target: ModelTarget, tuning: Tuning, chain: Chain
    ) -> tuple[Chain, Info]:
        (transport, metric), names = tuning, self.moves(target)

        def state_at(z: Array, noise: Array) -> tuple[Array, Chain]:
            theta, log_prior = constrain(target, chain.theta, names, z)
            bijectors = Bijectors(steps := target.at(theta))
            path, log_jacobians = Placed(transport, bijectors, z).colour(noise)
            # The move supplies a standard normal, which only the padding of a short draw keeps.
            squares = jax.vmap(lambda row, e: jnp.where(bijectors.used(row), e**2, 0.0).sum())
            terms = add_logs(log_jacobians, steps.log_terms(path)) + squares(steps.rows, noise) / 2
            return jnp.append(terms, log_prior), Chain(theta, path)

        z = unconstrain(target, chain.theta, names)
        noise = Placed(transport, Bijectors(target.at(chain.theta)), z).whiten(chain.path)
        found, info = hamiltonian_move(key, state_at, z, metric, noise)
        return trees.select(info.accepted, found, chain), info._replace(changed=info.accepted)

    def adapt(self, tuning: Tuning, window: Window) -> Tuning:
        (transport, metric), target = tuning, window.target
        if window.share < 1 and window.chains.theta:
            z = window.z[..., positions(target, names := self.moves(target))]
            fit = TransportFit(target, trees.on_host(window.chains.theta, 0), names)
            centre = z[:, z.shape[1] // 2 :].mean((0, 1))
            transport = fit.at(centre, z.std((0, 1)), transport.mode) or transport
        return transport, metrics.fit_metric(metric, window, with_noise=True)

    def cost(self, target: ModelTarget) -> int:
        return 16

    def moves(self, target: ModelTarget) -> tuple[str, ...]:
        check_guidable(target)
        return super().moves(target)

    def describe(self, target: ModelTarget) -> dict[str, Any]:
        words = "Hamiltonian Monte Carlo on the parameters and the non-centred path together"
        return {"words": words, "moves": "joint_hamiltonian", "method": "joint"}
