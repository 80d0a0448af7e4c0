"""A sweep with look-ahead proposals, after a move of θ in the same proposals' noise."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from pgjax import trees
from pgjax.model.parameters import unconstrain
from pgjax.model.target import ModelTarget
from pgjax.samplers import non_centred
from pgjax.samplers.conditional_smc import ConditionalSMC
from pgjax.samplers.move import Move
from pgjax.samplers.protocol import Chain, Info, Start, Tuning, by_chain
from pgjax.samplers.window import Regression, Window
from pgjax.smc.forward import MOST_IN_ADVANCE
from pgjax.structure.parts import continuous_part, rejoined
from pgjax.twisting.anchor import find_anchor, regressed
from pgjax.twisting.bijectors import Bijectors
from pgjax.twisting.twisted import Anchor, Twisted, TwistedSteps, check_guidable

_FEWEST_PAIRED = 6  # particles; with fewer, too little of the noise would be new
_FEWEST_REGRESSED = 100  # draws


@dataclass(frozen=True)
class TwistedSMC(Move):
    """Of a state with a discrete part too, it renews only the continuous part.

    Its tuning is the anchor, and that of the move.
    """

    sweep: ConditionalSMC = ConditionalSMC(8, resampling="killing")  # noqa: RUF009
    group_sizes = (1,)

    def start(self, key: Array, target: ModelTarget, chains: Start) -> Tuning:
        return first_anchor(target, chains), super().start(key, target, chains)

    def step(
        self, key: Array, target: ModelTarget, tuning: Tuning, chain: Chain
    ) -> tuple[Chain, Info]:
        (anchor, move), (move_key, sweep_key) = tuning, jax.random.split(key)
        (part, path), names = continuous_part(target, chain.path), self.moves(target)
        twisted, now = Twisted(part, anchor), Chain(chain.theta, path)
        if not names:
            steps, info = twisted.at(now.theta), Info(adapted=by_chain(move))
        elif self.num_tries:
            now, steps, info = non_centred.by_tries(
                move_key, twisted, now, names, move, self.num_tries
            )
        else:
            now, steps, info = non_centred.by_gradient(move_key, twisted, now, names, move)

        (theta, path), swept = twisted_sweep(sweep_key, self.sweep, steps, now)
        seen = Regression(
            unconstrain(part, theta, part.layout.continuous)[: len(anchor.centre)] - anchor.centre,
            Bijectors(part.at(theta)).locate_path(path) - anchor.path,
        )
        return Chain(theta, rejoined(target, theta, chain.path, part, path)), info._replace(
            # The update rate must tell of the discrete part, which this sweep leaves as it is.
            changed=swept.changed if part is target else False,
            failed_at=swept.failed_at,
            statistics=(seen, info.statistics),
        )

    def adapt(self, tuning: Tuning, window: Window) -> Tuning:
        (anchor, move), (moments, statistics) = tuning, window.statistics
        if len(moments.regressors) >= _FEWEST_REGRESSED:
            fitted = regressed(anchor, *moments, trust=len(anchor.centre) + 10)
            anchor = jax.tree.map(lambda a: np.ascontiguousarray(a, anchor.path.dtype), fitted)
        return anchor, super().adapt(move, window._replace(statistics=statistics))

    def cost(self, target: ModelTarget) -> int:
        matrices = max(target.layout.gaussian_size**2 // 2, 1)
        return (self.sweep.cost(target) + super().cost(target)) * matrices

    def width(self, target: ModelTarget) -> int:
        return self.sweep.num_particles

    def moves(self, target: ModelTarget) -> tuple[str, ...]:
        check_guidable(continuous_part(target, jax.eval_shape(target.blank_path))[0])
        return self.sweep.moves(target) + super().moves(target)

    def describe(self, target: ModelTarget) -> dict[str, Any]:
        moves, how = self._described(target, "whitened")
        words = f"a guided sweep of {self.sweep.num_particles} particles"
        words = f"non-centred {how} and {words}" if how else words
        return vars(self.sweep) | {"words": words, "moves": moves, "guide": 1}


def first_anchor(target: ModelTarget, chains: Start) -> Anchor:
    theta, path = trees.on_host(chains[:2], 0)
    part, own = continuous_part(target, path)
    return chains.anchor or jax.device_get(find_anchor(part, theta, own))


def twisted_sweep(
    key: Array, sweep: ConditionalSMC, steps: TwistedSteps, chain: Chain
) -> tuple[Chain, Info]:
    size = sweep.num_particles
    paired = (
        sweep.method != "ancestor" and size % 2 == 0 and _FEWEST_PAIRED <= size <= MOST_IN_ADVANCE
    )
    return sweep.sweep(key, steps, chain, steps.whiten(chain.path) if paired else None)
