"""Hamiltonian Monte Carlo on θ, with the path held fixed."""

from dataclasses import dataclass, field
from typing import Any

from jax import Array

from pgjax.model.target import ModelTarget
from pgjax.samplers.leapfrog import parameter_move
from pgjax.samplers.move import Move
from pgjax.samplers.protocol import Chain, Info, Tuning


@dataclass(frozen=True)
class Hamiltonian(Move):
    num_tries: int = field(default=0, init=False)

    def step(
        self, key: Array, target: ModelTarget, tuning: Tuning, chain: Chain
    ) -> tuple[Chain, Info]:
        (theta, path), names = chain, self.moves(target)
        if not names:
            return chain, Info()
        theta, info = parameter_move(
            key, target, theta, names, lambda moved: target.log_terms(moved, path), tuning
        )
        return Chain(theta, path), info

    def moves(self, target: ModelTarget) -> tuple[str, ...]:
        if super().moves(target) and target.layout.is_simulator:
            raise ValueError("A simulator has no density to move θ with. Use ParticleMarginal.")
        return super().moves(target)

    def describe(self, target: ModelTarget) -> dict[str, Any]:
        described = {
            "words": "Hamiltonian Monte Carlo given the path",
            "moves": "hamiltonian",
            "remedy": "Move them from the transition into the observation if you can, or raise",
        }
        return described if self.moves(target) else {}
