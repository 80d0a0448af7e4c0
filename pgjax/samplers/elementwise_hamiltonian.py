"""Hamiltonian Monte Carlo on θ and the noise of an elementwise guide.

It suits many coordinates that move apart, each with parameters of its own, and volatilities in a
model that is linear given them. That linear part is integrated out, and drawn after the move.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax import trees
from pgjax._xla import jaxprs
from pgjax._xla.compiler import compiled
from pgjax.likelihoods.kalman import Kalman
from pgjax.model.parameters import constrain, positions, unconstrain
from pgjax.model.target import ModelTarget
from pgjax.numerics.logs import add_logs, finite
from pgjax.samplers import metrics
from pgjax.samplers.leapfrog import hamiltonian_move
from pgjax.samplers.move import Move
from pgjax.samplers.protocol import Chain, Info, Start, Tuning
from pgjax.samplers.window import Window
from pgjax.smc.feynman_kac import Theta
from pgjax.structure.linear import LinearPart, by_layout, linear_part
from pgjax.structure.linear_system import log_rest
from pgjax.trees import Tree
from pgjax.twisting.elementwise import Coordinates, ElementwiseGuide, Quadratics, expanded

_NEWTON_STEPS, _DAMPINGS = 12, np.array([0, 0.02, 0.2, 1])


@dataclass(frozen=True)
class ElementwiseHamiltonian(Move):
    """Its tuning is the guide's quadratics, and a metric. For `diffuse`, see `Kalman`."""

    diffuse: bool = True
    num_tries: int = field(default=0, init=False)

    def start(self, key: Array, target: ModelTarget, chains: Start) -> Tuning:
        moved = positions(target, self.moves(target))
        quadratics = self.fitted(target, trees.on_host(chains[:2], 0), chains.z[0, moved])[0]
        return quadratics, self.first_metric(target, chains)

    def first_reach(self, target: ModelTarget) -> float | None:
        return 1.5

    def fitted(self, target: ModelTarget, chain: Any, z: np.ndarray) -> tuple[Quadratics, Tree]:
        """By Newton's steps at `z`, from a chain's path. Also returns the anchor as a path."""
        return jax.device_get(_fitted(target, *chain, z.astype(jnp.result_type(float)), self))

    def step(
        self, key: Array, target: ModelTarget, tuning: Tuning, chain: Chain
    ) -> tuple[Chain, Info]:
        (quadratics, metric), names, part = tuning, self.moves(target), integrated_part(target)

        def guide_at(theta: Theta) -> tuple[Coordinates, ElementwiseGuide]:
            coordinates, own = Coordinates(target.at(theta), part), quadratics
            if part is None and is_seen_through_theta(target):  # cheap enough without a filter
                expand = partial(expanded, lambda x: self.log_seen(target, theta, x).sum())
                own = expand(own.anchor, own.spread)
                if not linear_part(target):  # a Newton step lets the anchor follow too
                    own = expand(ElementwiseGuide(coordinates, own).mean(), own.spread)
            return coordinates, ElementwiseGuide(coordinates, own)

        def state_at(z: Array, noise: Array) -> tuple[Array, Chain]:
            theta, log_prior = constrain(target, chain.theta, names, z, metric.value.pooling)
            coordinates, guide = guide_at(theta)
            values, log_jacobians = guide.colour(noise)
            terms = add_logs(log_jacobians, self.log_terms(target, theta, values))
            terms += (noise**2).sum(1) / 2  # the move supplies a standard normal
            return jnp.append(terms, log_prior), Chain(theta, coordinates.path(values))

        (move_key, path_key), (coordinates, guide) = jax.random.split(key), guide_at(chain.theta)
        z, noise = (
            unconstrain(target, chain.theta, names, metric.value.pooling),
            guide.whiten(coordinates.of(chain.path)),
        )
        found, info = hamiltonian_move(move_key, state_at, z, metric, noise)
        theta, path = trees.select(info.accepted, found, chain)
        if part is not None:
            path = Kalman(target, self.diffuse, path)(path_key, theta)[1]
        return Chain(theta, path), info._replace(changed=info.accepted)

    def log_seen(self, target: ModelTarget, theta: Theta, values: Array) -> Array:
        """By time, the log density of the data given the coordinates."""
        steps, part = target.at(theta), integrated_part(target)
        path = Coordinates(steps, part).path(values)
        if part is not None:
            return Kalman(target, self.diffuse, path).observed_terms(theta)
        return steps.observed_terms(path)

    def log_terms(self, target: ModelTarget, theta: Theta, values: Array) -> Array:
        steps, part = target.at(theta), integrated_part(target)
        own = log_rest(steps, part, Coordinates(steps, part).path(values))
        return add_logs(own, self.log_seen(target, theta, values))

    def adapt(self, tuning: Tuning, window: Window) -> Tuning:
        (quadratics, metric), target = tuning, window.target
        if window.share < 1 and window.z.size:
            z = window.z[:, window.z.shape[1] // 2 :, positions(target, self.moves(target))]
            quadratics = self.fitted(target, trees.on_host(window.chains, 0), z.mean((0, 1)))[0]
        return quadratics, metrics.fit_metric(metric, window, with_noise=True)

    def log_density(self, target: ModelTarget, chain: Chain) -> Array:
        return (
            Kalman(target).log_joint(*chain)
            if integrated_part(target)
            else super().log_density(target, chain)
        )

    def cost(self, target: ModelTarget) -> int:
        return 32 * self.width(target)

    def width(self, target: ModelTarget) -> int:
        return part.size if (part := integrated_part(target)) else 1

    def moves(self, target: ModelTarget) -> tuple[str, ...]:
        if not suits(target):
            raise ValueError(
                "ElementwiseHamiltonian needs coordinates on the whole real line, as many at the "
                "first time as later. Use TransportHamiltonian."
            )
        return super().moves(target)

    def describe(self, target: ModelTarget) -> dict[str, Any]:
        words = "Hamiltonian Monte Carlo on the parameters and the non-centred path together"
        words += ", with its linear part integrated out" * bool(integrated_part(target))
        return {"words": words, "moves": "elementwise_hamiltonian", "method": "joint"}


@by_layout
def suits(target: ModelTarget) -> bool:
    sizes = []
    jax.eval_shape(
        lambda target, theta: sizes.append(
            Coordinates(target.at(theta), integrated_part(target)).size
        ),
        *(target, target.layout.blank_theta()),
    )
    return sizes[0] > 0 and target.layout.first.is_real and target.layout.later.is_real


@by_layout
def is_seen_through_theta(target: ModelTarget) -> bool:
    def log_seen(theta: Theta, target: ModelTarget, path: Tree) -> Array:
        return target.at(theta).observed_terms(path)

    path = jax.eval_shape(ModelTarget.blank_path, target)
    graph = jaxprs.flat_trace(log_seen, target.layout.blank_theta(), target, path)
    return graph.depends_on(graph.inputs[0])


def integrated_part(target: ModelTarget) -> LinearPart | None:
    """None if all coordinates are guided."""
    part = linear_part(target)
    return part if part and not (part.is_whole or part.has_heavy_tails) else None


@compiled("move")
def _fitted(
    target: ModelTarget, theta: Theta, path: Tree, z: Array, move: ElementwiseHamiltonian
) -> tuple[Quadratics, Tree]:
    theta = constrain(target, theta, move.moves(target), z)[0]
    coordinates = Coordinates(target.at(theta), integrated_part(target))

    def height(spread: Array, values: Array) -> Array:
        both = jnp.stack([values + spread, values - spread])
        return finite(jax.vmap(partial(move.log_terms, target, theta))(both).sum(), -jnp.inf)

    def newton(_: Array, state: tuple[Array, Array, Quadratics]) -> tuple[Any, ...]:
        anchor, spread = state[:2]
        own = expanded(lambda x: move.log_seen(target, theta, x).sum(), anchor, spread)
        guide = ElementwiseGuide(coordinates, own)
        change = guide.mean() - anchor
        tried = anchor + _DAMPINGS[:, None, None] * finite(change)
        best = tried[jax.vmap(partial(height, spread))(tried).argmax()]
        return best, jnp.minimum(finite(guide.spread(), spread), 3 * spread), own

    anchor = coordinates.of(path)
    spread = 0.3 * coordinates.transitions(anchor)[1].min(0) + 0 * anchor
    own = lax.fori_loop(0, _NEWTON_STEPS, newton, (anchor, spread, Quadratics(*[anchor] * 4)))[2]
    return own, coordinates.path(own.anchor)
