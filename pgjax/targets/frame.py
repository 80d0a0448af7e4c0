"""A frozen map from noise onto paths, near the one that the guide would give at any θ.

A guide's draw weighs the transition's centre against a pull from the data. The frame freezes that
pull, and reads the transition's centre and scale from the model at each θ. As a scale vanishes the
draw becomes the transition's own, and as it grows the draw follows the data. Any such map is exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax.laws.coordinates import gaussian_form, natural_chart
from pgjax.laws.validity import Law
from pgjax.numerics import trees
from pgjax.numerics.fusion import stored
from pgjax.numerics.linalg import diagonal
from pgjax.numerics.loops import scan
from pgjax.numerics.trees import AnyArray, Tree
from pgjax.targets.charts import Charts, resolved
from pgjax.targets.model import Phase, Row


class Blend(NamedTuple):
    """How each coordinate weighs its transition against the data."""

    mode: AnyArray
    scale: AnyArray  # of the transition, at the frame's centre
    information: AnyArray  # the precision from the data there, over that of the transition
    growth: AnyArray  # of the data's precision since

    def weights(self, scale: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Of the transition's centre, the pull and the noise's variance, at this `scale`."""
        ratio = (scale * (1 / self.scale)) ** 2
        free = 1 / (1 + self.information * self.growth * ratio)
        variance = (1 + self.information) * free * ratio
        return free, variance * self.growth, variance


class Matrices(NamedTuple):
    """One for each time, kept both ways round, so that a product always runs along rows."""

    forward: AnyArray  # (T, from, to)
    back: AnyArray


class Frame(NamedTuple):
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
    """A frame at one z. With no parameter to move, it leaves the transition out."""

    def __init__(self, frame: Frame, charts: Charts, z: Array) -> None:
        change = levelled(z - frame.centre, frame.reach)
        shift, stretch = (
            jnp.tensordot(change, slopes, 1, precision="highest") for slopes in frame[-2:]
        )
        blend = Blend(frame.mode, frame.scale, frame.information, jnp.exp(stretch))
        self._frame, self._charts, self._is_fixed = frame, charts, len(z) == 0
        self._rows = charts.steps.rows, blend, (frame.offset + shift, frame.parent, frame.gain)

    def colour(self, noise: Array) -> tuple[Tree, Array]:
        """The path, and each time's log Jacobian up to a constant."""
        frame, charts = self._frame, self._charts

        def step(carry: Tree, now: Tree) -> tuple[Tree, Tree]:
            (row, blend, data), noise, factor = now
            pull, shock = self._pull(carry, *data), _times(noise, factor)
            v, stretch = blend.mode + pull + shock, None
            if not self._is_fixed:
                v, stretch = _steered(charts, carry, row, blend, pull, shock)
            draw, log_jacobian = charts.draw(carry, row, v := stored(v))
            return charts.steps.advance(carry, row, draw), (draw, log_jacobian, v, stretch)

        rows = self._rows, noise, frame.factor
        path, log_jacobians, v, stretch = scan(
            step, charts.steps.start, rows, mode="differentiable"
        )[1]
        if stretch is None:
            return path, log_jacobians
        spread = stretch * frame.scale * lax.rsqrt(1 + frame.information)
        fits = jax.vmap(resolved)(spread, v, log_jacobians)
        return path, jnp.where(fits, log_jacobians + _log_stretch(stretch), -jnp.inf)

    def whiten(self, path: Tree) -> Array:
        """The inverse of `colour`."""
        charts, steps = self._charts, self._charts.steps

        def step(_: None, now: Tree) -> tuple[None, Array]:
            (row, blend, data), carry, draw, inverse = now
            v, pull = charts.locate(carry, row, draw)[0], self._pull(carry, *data)
            shock = v - blend.mode - pull
            if not self._is_fixed:
                centre, scale = transition_at(charts, carry, row, v)
                free, alpha, variance = blend.weights(scale)
                shock = v - blend.mode - free * (centre - blend.mode) - alpha * pull
                shock *= lax.rsqrt(variance)
            return None, _times(stored(shock), inverse)

        rows = self._rows, steps.history(steps.start, steps.rows, path), path, self._frame.inverse
        return scan(step, None, rows, mode="wide")[1]

    def _pull(self, carry: Tree, offset: Array, parent: Array, gain: Matrices) -> Array:
        return offset + _times(stored(self._charts.state(carry) - parent), gain)


def levelled(change: AnyArray, reach: AnyArray) -> AnyArray:
    """Nearly `change` while that is within `reach`, and never past it."""
    return change * (1 + (change / reach) ** 4) ** -0.25


def _log_stretch(stretch: Array) -> Array:
    return jnp.log(stretch).sum(-1)


def transition_at(charts: Charts, carry: Tree, row: Row, v: Array) -> tuple[Array, Array]:
    """The centre and scale of each coordinate, given the draw `v` of the earlier sites."""
    return _site_by_site(charts, carry, row, lambda part, *form: (v[part], form))


def _steered(
    charts: Charts, carry: Tree, row: Row, blend: Blend, pull: Array, shock: Array
) -> tuple[Array, Array]:
    """The draw's coordinates, and the weights of their noise."""

    def site(part: slice, centre: Array, scale: Array) -> tuple[Array, tuple[Array, Array]]:
        own = trees.take(blend, part)
        free, alpha, variance = own.weights(scale)
        beta = jnp.sqrt(variance)
        v = own.mode + free * (centre - own.mode) + alpha * pull[part] + beta * shock[part]
        return v, (v, beta)

    return _site_by_site(charts, carry, row, site)


def _site_by_site(
    charts: Charts,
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
            chart, form = natural_chart(law), gaussian_form(law)
            assert form is not None
            scale = diagonal(form.scale) if form.correlated else form.scale
            centre, scale = (jnp.broadcast_to(a, chart.shape(law)) for a in (form.centre, scale))
            start = sum(len(pair[0]) for pair in kept)
            v, pair = place(slice(start, start + centre.size), centre.ravel(), scale.ravel())
            kept.append(pair)
            return chart.value(v.reshape(centre.shape))[0]

        charts.steps.visit(phase, carry, row, choose)
        spare = charts.size - sum(len(pair[0]) for pair in kept)
        kept += [(jnp.zeros(spare), jnp.ones(spare))] if spare else []
        return tuple(trees.join(parts) for parts in zip(*kept, strict=True))

    return charts.steps.either(row, compute)


def _product(vector: Array, matrix: Array) -> Array:
    return stored(sum(vector[i] * matrix[i] for i in range(len(vector))))


@jax.custom_vjp
def _times(vector: Array, matrices: Matrices) -> Array:
    return _product(vector, matrices.forward)


_times.defvjp(
    lambda vector, matrices: (_times(vector, matrices), matrices.back),
    lambda back, cotangent: (_product(stored(cotangent), back), None),
)
