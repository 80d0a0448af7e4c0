"""A frozen map from noise onto paths, near the one that the guide would give at any θ.

A guide's draw weighs the transition's centre against a pull from the data. The map freezes that
pull, and reads the transition's centre and scale from the model at each θ. As a scale vanishes the
draw becomes the transition's own, and as it grows the draw follows the data. Any such map is exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax import trees
from pgjax._xla.fusion import stored
from pgjax._xla.loops import scan
from pgjax.distributions.coordinates import gaussian_form, natural_bijector
from pgjax.distributions.validity import Law
from pgjax.model.target import Phase, Row
from pgjax.numerics.linalg import diagonal
from pgjax.trees import AnyArray, Tree
from pgjax.twisting.bijectors import Bijectors, resolved


class Blend(NamedTuple):
    """How each coordinate weighs its transition against the data."""

    mode: AnyArray
    scale: AnyArray  # of the transition, at the map's centre
    information: AnyArray  # the precision from the data there, over that of the transition
    growth: AnyArray  # of the data's precision since

    def weights(self, scale: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Of the transition's centre, the pull and the noise's variance, at this `scale`."""
        ratio = (scale * (1 / self.scale)) ** 2
        free = 1 / (1 + self.information * self.growth * ratio)
        variance = (1 + self.information) * free * ratio
        return free, variance * self.growth, variance

    def moments(
        self, centre: AnyArray, scale: AnyArray, pull: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        """A draw's mean, and the weight of its noise's variance, given its transition."""
        free, alpha, variance = self.weights(scale)
        return self.mode + free * (centre - self.mode) + alpha * pull, variance


class Matrices(NamedTuple):
    """One for each time, kept both ways round, so that a product always runs along rows."""

    forward: AnyArray  # (T, from, to)
    back: AnyArray


class Transport(NamedTuple):
    """With δ the unconstrained θ less `centre`, levelled off at `reach`, a draw's coordinates are

        mode + free·(transition's centre - mode) + α·pull + β·factor·ε,

    where pull = offset + δ·shift + gain·(carry - parent), and growth = exp(δ·stretch).
    """

    centre: AnyArray  # (d,)
    reach: AnyArray  # (d,)
    mode: AnyArray  # (T, D), as are the next three
    scale: AnyArray
    information: AnyArray
    offset: AnyArray
    parent: AnyArray  # (T, S)
    gain: Matrices
    factor: Matrices  # triangular
    inverse: Matrices  # of the factor
    shift: AnyArray  # (d, T, D)
    stretch: AnyArray  # (d, T, D)


class Placed:
    """A map at one z. With no parameter to move, it leaves the transition out."""

    def __init__(self, transport: Transport, bijectors: Bijectors, z: Array) -> None:
        change = levelled(z - transport.centre, transport.reach)
        shift, stretch = (
            jnp.tensordot(change, slopes, 1, precision="highest") for slopes in transport[-2:]
        )
        blend = Blend(transport.mode, transport.scale, transport.information, jnp.exp(stretch))
        self._transport, self._bijectors, self._is_fixed = transport, bijectors, len(z) == 0
        self._rows = (
            bijectors.steps.rows,
            blend,
            (transport.offset + shift, transport.parent, transport.gain),
        )

    def colour(self, noise: Array) -> tuple[Tree, Array]:
        """The path, and each time's log Jacobian up to a constant."""
        transport, bijectors = self._transport, self._bijectors

        def step(carry: Tree, now: Tree) -> tuple[Tree, Tree]:
            (row, blend, data), noise, factor = now
            pull, shock = self._pull(carry, *data), _times(noise, factor)
            v, stretch = blend.mode + pull + shock, None
            if not self._is_fixed:
                v, stretch = _steered(bijectors, carry, row, blend, pull, shock)
            draw, log_jacobian = bijectors.draw(carry, row, v := stored(v))
            return bijectors.steps.advance(carry, row, draw), (draw, log_jacobian, v, stretch)

        rows = self._rows, noise, transport.factor
        path, log_jacobians, v, stretch = scan(
            step, bijectors.steps.start, rows, mode="differentiable"
        )[1]
        if stretch is None:
            return path, log_jacobians
        spread = stretch * transport.scale * lax.rsqrt(1 + transport.information)
        fits = jax.vmap(resolved)(spread, v, log_jacobians)
        return path, jnp.where(fits, log_jacobians + _log_stretch(stretch), -jnp.inf)

    def whiten(self, path: Tree) -> Array:
        """The inverse of `colour`."""
        bijectors, steps = self._bijectors, self._bijectors.steps

        def step(_: None, now: Tree) -> tuple[None, Array]:
            (row, blend, data), carry, draw, inverse = now
            v, pull = bijectors.locate(carry, row, draw)[0], self._pull(carry, *data)
            shock = v - blend.mode - pull
            if not self._is_fixed:
                mean, variance = blend.moments(*transition_at(bijectors, carry, row, v), pull)
                shock = (v - mean) * lax.rsqrt(variance)
            return None, _times(stored(shock), inverse)

        rows = self._rows, steps.history(path), path, self._transport.inverse
        return scan(step, None, rows, mode="wide")[1]

    def _pull(self, carry: Tree, offset: Array, parent: Array, gain: Matrices) -> Array:
        return offset + _times(stored(self._bijectors.state(carry) - parent), gain)


def levelled(change: AnyArray, reach: AnyArray) -> AnyArray:
    """Nearly `change` while that is within `reach`, and never past it."""
    return change * (1 + (change / reach) ** 4) ** -0.25


def _log_stretch(stretch: Array) -> Array:
    return jnp.log(stretch).sum(-1)


def transition_at(bijectors: Bijectors, carry: Tree, row: Row, v: Array) -> tuple[Array, Array]:
    """The centre and scale of each coordinate, given the draw `v` of the earlier sites."""
    return _site_by_site(bijectors, carry, row, lambda part, *form: (v[part], form))


def _steered(
    bijectors: Bijectors, carry: Tree, row: Row, blend: Blend, pull: Array, shock: Array
) -> tuple[Array, Array]:
    """The draw's coordinates, and the weights of their noise."""

    def site(part: slice, centre: Array, scale: Array) -> tuple[Array, tuple[Array, Array]]:
        mean, variance = trees.take(blend, part).moments(centre, scale, pull[part])
        v = mean + (beta := jnp.sqrt(variance)) * shock[part]
        return v, (v, beta)

    return _site_by_site(bijectors, carry, row, site)


def _site_by_site(
    bijectors: Bijectors,
    carry: Tree,
    row: Row,
    place: Callable[[slice, Array, Array], tuple[Array, tuple[Array, Array]]],
) -> tuple[Array, Array]:
    """`place` gives a site's coordinates from their centre and scale, and two vectors to keep.

    Those are padded with zeros and with ones.
    """

    def compute(phase: Phase) -> tuple[Array, ...]:
        kept: list[tuple[Array, Array]] = []

        def choose(_: str, law: Law) -> Array:
            bijector, form = natural_bijector(law), gaussian_form(law)
            assert form is not None
            scale = diagonal(form.scale) if form.correlated else form.scale
            centre, scale = (jnp.broadcast_to(a, bijector.shape(law)) for a in (form.centre, scale))
            start = sum(len(pair[0]) for pair in kept)
            v, pair = place(slice(start, start + centre.size), centre.ravel(), scale.ravel())
            kept.append(pair)
            return bijector.value(v.reshape(centre.shape))[0]

        bijectors.steps.visit(phase, carry, row, choose)
        spare = bijectors.size - sum(len(pair[0]) for pair in kept)
        kept += [(jnp.zeros(spare), jnp.ones(spare))] if spare else []
        return tuple(trees.join(parts) for parts in zip(*kept, strict=True))

    return bijectors.steps.either(row, compute)


def _product(vector: Array, matrix: Array) -> Array:
    return stored(sum(vector[i] * matrix[i] for i in range(len(vector))))


@jax.custom_vjp
def _times(vector: Array, matrices: Matrices) -> Array:
    return _product(vector, matrices.forward)


_times.defvjp(
    lambda vector, matrices: (_times(vector, matrices), matrices.back),
    lambda back, cotangent: (_product(stored(cotangent), back), None),
)
