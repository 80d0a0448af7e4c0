"""The conditional particle filter and a new path from it, at a fixed θ."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pgjax.checks import check_choice, check_count, check_system_size
from pgjax.model.target import ModelTarget
from pgjax.samplers.protocol import Chain, Info, Sampler, Tuning
from pgjax.smc.ancestry import memory_of
from pgjax.smc.antithetic import antithetic
from pgjax.smc.blocks import Blocks
from pgjax.smc.feynman_kac import Steps
from pgjax.smc.gibbs import METHODS, renew_path
from pgjax.smc.resampling import SCHEMES
from pgjax.smc.state import holding
from pgjax.structure import parts


@dataclass(frozen=True)
class ConditionalSMC(Sampler):
    """With the model's own proposal, else its transition. It resamples every `stride` times."""

    num_particles: int = 16
    method: str = "backward"
    resampling: str = "multinomial"
    stride: int = 1
    given: tuple[str, ...] = ()  # sites of the state that it leaves as they are

    def __post_init__(self) -> None:
        check_count("num_particles", self.num_particles, 2)
        check_choice("method", self.method, METHODS)
        check_choice("resampling", self.resampling, SCHEMES)
        check_count("stride", self.stride, 1)
        given = [self.given] if isinstance(self.given, str) else self.given
        object.__setattr__(self, "given", tuple(given))

    @property
    def group_sizes(self) -> Sequence[int]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """More particles fill a vector alone, and two chains together are slower than in turn."""
        return (1, 3, 4, 5, 6, 7, 8) if self.num_particles <= 16 else (1,)

    def step(
        self, key: Array, target: ModelTarget, tuning: Tuning, chain: Chain
    ) -> tuple[Chain, Info]:
        if not self.given:
            return self.sweep(key, target.at(chain.theta), chain)
        part, own = parts.given(target, chain.path, self.given)
        (theta, own), info = self.sweep(key, part.at(chain.theta), Chain(chain.theta, own))
        return Chain(theta, parts.rejoined(target, theta, chain.path, part, own)), info

    def sweep(
        self, key: Array, steps: Steps, chain: Chain, noise: Array | None = None
    ) -> tuple[Chain, Info]:
        """Given the `noise` that leads to the chain's path, particles come in antithetic pairs."""
        path, impossible, blocks = chain.path, steps.impossible(chain.path), None
        length, stride = len(impossible), self.stride
        if stride > 1:
            steps = blocks = Blocks(steps, stride)
            path, noise, impossible = blocks.split((path, noise, impossible))
            impossible = impossible.any(1)
        if noise is not None:
            steps = antithetic(steps, noise)
        # The slots are exchangeable, so the reference can always sit in the first.
        state = holding({}, path, jnp.zeros(len(impossible), jnp.int32), self.num_particles)
        # Backward simulation redraws every parent, so it gains nothing from ancestor sampling.
        options = self.resampling, impossible, self.method, self.method == "ancestor"
        state = renew_path(key, steps, state, *options)
        changed = jnp.repeat(state.lineage != 0, stride)[:length]
        path = blocks.merge(state.path) if blocks else state.path
        return Chain(chain.theta, path), Info(changed, jnp.maximum(state.failed_at * stride, -1))

    def cost(self, target: ModelTarget) -> int:
        return self.num_particles

    width = cost

    def moves(self, target: ModelTarget) -> tuple[str, ...]:
        check_system_size(self.num_particles, target.length)
        if unknown := set(self.given) - {*target.layout.first.slots, *target.layout.later.slots}:
            raise ValueError(f"given has {sorted(unknown)}, which the state does not draw.")
        if self.given:
            target = parts.given(target, jax.eval_shape(target.blank_path), self.given)[0]
        if self.method != "trace" and 1 < self.stride < memory_of(target.layout):
            raise ValueError(f"stride must be 1, or at least the memory of {target.layout.memory}.")
        if self.method != "trace":
            memory_of(target.layout)
        elif self.stride > 1 and target.layout.is_panel:
            raise ValueError("Tracing must start afresh with each unit of a panel. Use stride=1.")
        return ()

    def describe(self, target: ModelTarget) -> dict[str, Any]:
        words = f"an unguided sweep of {self.num_particles} particles"
        words += f" given {', '.join(self.given)}" * bool(self.given)
        return vars(self) | {"words": words, "unguided_particles": self.num_particles}
