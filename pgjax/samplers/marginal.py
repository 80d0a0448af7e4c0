"""Moves of θ with the path integrated out by a `Likelihood`, which then gives the new path."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pgjax import trees
from pgjax._xla.machine import on_cpu
from pgjax.checks import check_choice, check_count, check_system_size
from pgjax.likelihoods.forward_algorithm import ForwardAlgorithm
from pgjax.likelihoods.particle_filter import ParticleFilter
from pgjax.likelihoods.protocol import Likelihood
from pgjax.model.target import ModelTarget
from pgjax.samplers.leapfrog import parameter_move
from pgjax.samplers.move import Move
from pgjax.samplers.multiple_try import Tries
from pgjax.samplers.protocol import Chain, Info, Tuning
from pgjax.smc.resampling import SCHEMES
from pgjax.smc.state import first_failure
from pgjax.structure.finite import known_lattice


@dataclass(frozen=True)
class ParticleMarginal(Move):
    """Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, 2010), with tries.

    A fresh filter that dies is a rejection. Only the conditional one can fail.
    """

    num_particles: int = 128
    resampling: str = "systematic"
    num_tries: int = field(default=8, kw_only=True)
    group_sizes = (1,)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("num_tries", self.num_tries, 3)
        check_count("num_particles", self.num_particles, 2)
        check_choice("resampling", self.resampling, SCHEMES)

    def likelihood(self, target: ModelTarget) -> Likelihood:
        return ParticleFilter(target, self.num_particles, self.resampling)

    def step(
        self, key: Array, target: ModelTarget, tuning: Tuning, chain: Chain
    ) -> tuple[Chain, Info]:
        moved, info = _by_tries(self, key, self.likelihood(target), tuning, chain)
        before = first_failure(target.at(chain.theta).impossible(chain.path))
        failed_at = jnp.maximum(before, info.failed_at)
        return trees.select(failed_at < 0, moved, chain), info._replace(failed_at=failed_at)

    def cost(self, target: ModelTarget) -> int:
        return self.num_particles * self.num_tries

    def width(self, target: ModelTarget) -> int:
        return self.num_particles if on_cpu() else self.cost(target)

    def moves(self, target: ModelTarget) -> tuple[str, ...]:
        check_system_size(self.num_particles, target.length)
        if not (names := super().moves(target)):
            raise ValueError(
                "The marginal move has no continuous parameter to move. Use method='trace'."
            )
        return names

    def describe(self, target: ModelTarget) -> dict[str, Any]:
        return {
            "words": f"particle marginal Metropolis-Hastings with {self.num_particles} particles",
            "remedy": "The filters are too noisy to free them: raise num_particles, or",
            "moves": "marginal_tries",
            "method": "marginal",
            "num_particles": self.num_particles,
            "resampling": self.resampling,
        }


@dataclass(frozen=True)
class Enumeration(Move):
    """For a few discrete states: the forward algorithm, and backward sampling."""

    group_sizes = (1,)

    def likelihood(self, target: ModelTarget) -> ForwardAlgorithm:
        return ForwardAlgorithm(target)

    def step(
        self, key: Array, target: ModelTarget, tuning: Tuning, chain: Chain
    ) -> tuple[Chain, Info]:
        likelihood, names = self.likelihood(target), self.moves(target)
        if names and self.num_tries:
            return _by_tries(self, key, likelihood, tuning, chain)
        (move_key, path_key), theta, info = jax.random.split(key), chain.theta, Info()
        if names:
            move = partial(parameter_move, move_key, target, theta, names)
            theta, info = move(likelihood.differentiable_terms, tuning)
        path, changed, failed_at = likelihood.path(path_key, theta, None)
        return Chain(theta, path), info._replace(changed=changed, failed_at=failed_at)

    def moves(self, target: ModelTarget) -> tuple[str, ...]:
        known_lattice(target)
        return super().moves(target)

    def describe(self, target: ModelTarget) -> dict[str, Any]:
        moves, how = self._described(target, "enumeration")
        words = f"{how} on the exact likelihood, and " * bool(how) + "an exact draw of the path"
        return {"words": words, "moves": moves, "method": "enumeration"}


def _by_tries(
    move: Move, key: Array, likelihood: Likelihood, tuning: Tuning, chain: Chain
) -> tuple[Chain, Info]:
    target, keys = likelihood.target, jax.random.split(key, 3)
    tries = Tries(keys[0], target, chain.theta, move.moves(target), tuning, move.num_tries)
    terms, _, found = likelihood.weigh(keys[1], tries.thetas, chain.path)
    chosen, info = tries.choose((terms - terms[0]).sum(1), terms[0].sum())
    theta = trees.take(tries.thetas, chosen)
    path, changed, failed_at = likelihood.path(keys[2], theta, trees.take(found, chosen))
    return Chain(theta, path), info._replace(changed=changed, failed_at=failed_at)
