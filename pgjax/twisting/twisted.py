"""A target whose proposals look ahead, through a Gaussian approximation of the model.

With q the approximation's step and h its likelihood of later observations, the potential is
`f·g·h[t] / (q·h[t-1])`. The h's cancel along a path, so the posterior is the model's own however
poor the approximation is. It may depend on θ and the anchor, but never on the current path.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pgjax import trees
from pgjax._xla.fusion import stored
from pgjax._xla.loops import Mode, scan
from pgjax.distributions.density import LOG_ROOT_TWO_PI
from pgjax.model.parameters import dimension, unconstrain
from pgjax.model.target import ModelTarget, Row
from pgjax.numerics.linalg import diagonal, dot, invert_lower
from pgjax.numerics.logs import add_logs, finite
from pgjax.numerics.noise import Source
from pgjax.smc.feynman_kac import FeynmanKac, Steps, Theta, Update
from pgjax.trees import AnyArray, Tree
from pgjax.twisting.bijectors import Bijectors, resolved
from pgjax.twisting.expansion import Gaussian, approximate


class Anchor(NamedTuple):
    """The path to expand around: `path + slope·(z - centre)`, with z the unconstrained θ."""

    path: AnyArray  # (T, D), unconstrained
    slope: AnyArray  # (T, d, D); d is 0 for an anchor that does not move
    centre: AnyArray  # (d,)


class _Row(NamedTuple):
    model: Row
    now: Gaussian
    next: Gaussian  # its look-ahead is zero past the last time


class Rollout(NamedTuple):
    """One step of the path that some noise leads to."""

    draw: Tree
    coordinates: Array
    log_joint: Array  # in coordinates
    log_weight: Array  # that over the proposal's density
    log_potential: Array


class TwistedSteps(Steps):
    def __init__(self, bijectors: Bijectors, gaussian: Gaussian) -> None:
        self._bijectors, self._model = bijectors, bijectors.steps
        self.start, self.recall = self._model.start, self._model.recall
        self.restarts, self.memory = self._model.restarts, self._model.memory
        self.rows = _Row(self._model.rows, gaussian, trees.roll(gaussian, -1))

    def noise(self, source: Source, shape: tuple[int, ...]) -> Array:
        return source.normal((*shape, self._bijectors.size))

    def propose(self, carry: Tree, row: _Row, noise: Array) -> Tree:
        return self._bijectors.draw(carry, row.model, self._coordinates(carry, row, noise))[0]

    def advance(self, carry: Tree, row: _Row, draw: Tree) -> Tree:
        return self._model.advance(carry, row.model, draw)

    def log_potential(self, carry: Tree, row: _Row, draw: Tree) -> Array:
        noise, log_jacobian = self._noise_of(carry, row, draw)
        log_joint = self._model.log_joint(carry, row.model, draw) + log_jacobian
        # A draw on the boundary of its support has no coordinates.
        log_joint = jnp.where(jnp.isfinite(noise).all(), log_joint, -jnp.inf)
        return self._log_potential(carry, row, draw, noise, log_joint)

    def log_link(self, carry: Tree, row: _Row, draw: Tree) -> Array:
        twist = -self.log_lookahead(row.now, carry)
        if self._model.layout.memory != 1:
            twist += self.log_lookahead(row.next, self.advance(carry, row, draw))
        return add_logs(self._model.log_link(carry, row.model, draw), twist)

    def impossible(self, path: Tree) -> Array:
        return self._model.impossible(path)

    def whiten(self, path: Tree) -> Array:
        """The noise ε, with shape (T, D), from which the guide would draw `path`."""
        parents = self.history(path)
        return jax.vmap(self._noise_of)(parents, self.rows, path)[0]

    def rollout(self, carry: Tree, row: _Row, noise: Array) -> Rollout:
        if (used := self._bijectors.used(row.model)) is not True:
            noise = jnp.where(used, noise, 0)
        v = self._coordinates(carry, row, noise)
        draw, log_jacobian = self._bijectors.draw(carry, row.model, v)
        log_joint = add_logs(log_jacobian, self._model.log_joint(carry, row.model, draw))
        log_joint = jnp.where(
            resolved(diagonal(row.now.factor), v, log_jacobian), log_joint, -jnp.inf
        )
        log_weight = log_joint - self._log_proposal(row, noise)
        return Rollout(
            draw, v, log_joint, log_weight, self._log_potential(carry, row, draw, noise, log_joint)
        )

    def colour(
        self,
        noise: Array,
        keep: Callable[[Rollout], Tree],
        baseline: Array | None = None,
        *,
        mode: Mode = "narrow",
    ) -> tuple[Array, Tree]:
        """Draw a path from `noise`: the inverse of `whiten`.

        Returns log p(noise, y | θ), and what `keep` takes from each step. Taking a `baseline` from
        each step's term keeps the sum small, and so accurate, on a long series.
        """

        def step(state: tuple[Tree, Array], now: tuple[_Row, Array, Array]) -> tuple[Tree, Tree]:
            (carry, total), (row, noise, baseline) = state, now
            made = self.rollout(carry, row, noise)
            total += made.log_joint + self._log_determinant(row) - baseline
            return (self.advance(carry, row, made.draw), total), keep(made)

        rows = self.rows, noise, jnp.zeros(len(noise)) if baseline is None else baseline
        (_, total), kept = scan(step, (self.start, jnp.zeros(())), rows, mode=mode)
        return total, kept

    def baseline(self, path: Tree) -> Array:
        """Roughly each step's term in `colour`, for noise that leads near `path`."""
        return finite(self._model.log_terms(path) + jax.vmap(self._log_determinant)(self.rows))

    def _mean(self, carry: Tree, row: _Row) -> Array:
        return row.now.mean + dot(row.now.gain, self._bijectors.state(carry) - row.now.parent)

    def _coordinates(self, carry: Tree, row: _Row, noise: Array) -> Array:
        return self._mean(carry, row) + dot(row.now.factor, noise)

    def _noise_of(self, carry: Tree, row: _Row, draw: Tree) -> tuple[Array, Array]:
        v, log_jacobian = self._bijectors.locate(carry, row.model, draw)
        return dot(invert_lower(row.now.factor), v - self._mean(carry, row)), log_jacobian

    def _log_determinant(self, row: _Row) -> Array:
        return jnp.log(diagonal(row.now.factor)).sum()

    def log_lookahead(self, gaussian: Gaussian, carry: Tree) -> Array:
        change = self._bijectors.state(carry) - gaussian.parent
        return dot(change, gaussian.slope - 0.5 * dot(gaussian.curvature, change))

    def _log_proposal(self, row: _Row, noise: Array) -> Array:
        count = jnp.broadcast_to(self._bijectors.used(row.model), noise.shape).sum()
        return -0.5 * dot(noise, noise) - (self._log_determinant(row) + count * LOG_ROOT_TWO_PI)

    def _log_potential(
        self, carry: Tree, row: _Row, draw: Tree, noise: Array, log_joint: Array
    ) -> Array:
        twist = self.log_lookahead(row.next, self.advance(carry, row, draw))
        twist -= self.log_lookahead(row.now, carry)
        ratio = twist - self._log_proposal(row, noise)
        # The look-ahead overflows only for a particle that has run away.
        return add_logs(finite(ratio, -jnp.inf), log_joint)


@dataclass(frozen=True, eq=False)
class Twisted(FeynmanKac):
    model: ModelTarget
    anchor: Anchor

    def checked(self, theta: Theta, path: Tree | None) -> tuple[Theta, Tree]:
        return self.model.checked(theta, path)

    def updated(self, key: Array, update: Update, theta: Theta, path: Tree) -> Theta:
        return self.model.updated(key, update, theta, path)

    def log_density(self, theta: Theta, path: Tree) -> Array:
        return self.model.log_density(theta, path)

    def gaussian(self, theta: Theta, mode: Mode = "narrow") -> Gaussian:
        path, slope, centre = self.anchor
        names = self.model.layout.continuous if len(centre) else ()
        change = finite(unconstrain(self.model, theta, names) - centre)

        def locate(row: tuple[Array, Array]) -> Array:
            return row[0] + change @ row[1] if names else row[0]

        return approximate(Bijectors(self.model.at(theta)), (path, slope), locate, 1.0, mode)

    def at(self, theta: Theta, gaussian: Gaussian | None = None) -> TwistedSteps:
        """Pass `gaussian` if it has already been computed for `theta`."""
        return TwistedSteps(Bijectors(self.model.at(theta)), gaussian or self.gaussian(theta))


def steps_in_lane(
    model: ModelTarget, thetas: Theta, gaussians: Gaussian, lane: Any
) -> TwistedSteps:
    """`gaussians` are those of the lanes of `thetas`, with leading axes (T, lanes)."""
    own = stored(jax.vmap(lambda g: trees.take(g, lane))(gaussians))
    return TwistedSteps(Bijectors(model.at(trees.take(thetas, lane))), own)


def guide(target: FeynmanKac, anchor: Anchor) -> Twisted:
    """A target with the same posterior, whose proposals look ahead. See `find_anchor`."""
    check_guidable(model := model_of(target))
    anchor = Anchor(*(jnp.asarray(a, float) for a in anchor))
    shape, size = (model.length, model.layout.gaussian_size), len(anchor.centre)
    fits = size in (0, dimension(model, model.layout.continuous))
    if not fits or anchor.path.shape != shape or anchor.slope.shape != (shape[0], size, shape[1]):
        raise ValueError("The anchor's shapes do not fit this target. Make one with find_anchor.")
    return Twisted(model, anchor)


def model_of(target: FeynmanKac) -> ModelTarget:
    if not isinstance(model := getattr(target, "model", target), ModelTarget):
        raise TypeError("This needs a model's densities. Pass a target from model.condition(y).")
    return model


def check_guidable(model: ModelTarget) -> None:
    if not model.layout.gaussian_size:
        raise ValueError(
            "A Gaussian guide needs continuous states whose distributions have a centre and a "
            "scale. Use this target as it is."
        )
