"""The Gaussian approximation of a model around an anchor path, by one backward pass.

Near the anchor, with δs the change in the parent's carry and δv that in the draw, a transition is
`residual + by_parent·δs + by_draw·δv ~ Normal(0, I)` and an observation's log density is quadratic.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax.laws.coordinates import gaussian_form, natural_chart
from pgjax.laws.validity import Law
from pgjax.numerics import trees
from pgjax.numerics.linalg import cholesky, diagonal, dot, invert_lower, positive_part
from pgjax.numerics.loops import scan
from pgjax.numerics.trees import Tree
from pgjax.targets.charts import Charts, finite
from pgjax.targets.model import Phase, Row
from pgjax.targets.sites import total_log_density


class Gaussian(NamedTuple):
    """One step of the approximate posterior, in terms of δs = s - `parent`.

    The draw is `mean + gain·δs + factor·ε`. The log likelihood of this and all later observations
    is `slope·δs - δs·curvature·δs / 2`, up to a constant.
    """

    parent: Array
    mean: Array
    gain: Array
    factor: Array  # lower triangular
    slope: Array
    curvature: Array


def approximate(
    charts: Charts, anchor: Array, damping: Array | float = 1.0, *, fuse: bool = True
) -> Gaussian:
    """Every step of the approximation. Its mean is a Newton step from `anchor`, times `damping`."""
    steps, layout = charts.steps, charts.steps.layout
    coupled = layout.memory != 1 or layout.observation_reads_parent

    def follow(carry: Tree, now: tuple[Row, Array]) -> tuple[Tree, Tree]:
        return steps.advance(carry, now[0], charts.draw(carry, *now)[0]), carry

    def absorb(future: tuple[Array, Array], now: tuple[Tree, Row, Array]) -> tuple[Tree, Gaussian]:
        (slope, curvature), (carry, row, v) = future, now
        e = _expand(charts, carry, row, v)
        # The quadratic for this observation and all later ones, in (δs, δv).
        g_v = e.g_v + dot(slope, e.carry_by_draw)
        reach = dot(e.carry_by_draw.T, curvature)
        h_vv = e.h_vv + dot(reach, e.carry_by_draw)
        h_vs = e.h_vs + dot(reach, e.carry_by_parent) if coupled else None

        # Work in the transition's own noise, where nothing cancels however small that noise is.
        scale = invert_lower(e.by_draw)
        drift, offset = -dot(scale, e.by_parent), -dot(scale, e.residual)
        precision = jnp.eye(len(v)) + dot(scale.T, dot(h_vv, scale))
        root = invert_lower(cholesky(precision[::-1, ::-1])[::-1, ::-1].T)
        factor = dot(scale, root)
        pull = dot(h_vv, drift) if h_vs is None else dot(h_vv, drift) + h_vs
        noise_gain = -dot(root, dot(factor.T, pull))
        noise_mean = dot(root, dot(factor.T, g_v - dot(h_vv, offset)))
        gain, offset = drift + dot(scale, noise_gain), offset + dot(scale, noise_mean)

        new_slope = -dot(noise_mean, e.by_parent)
        new_curvature = dot(gain.T, dot(h_vv, gain)) + dot(noise_gain.T, noise_gain)
        if h_vs is not None:
            new_slope += e.g_s + dot(slope, e.carry_by_parent) - dot(offset, h_vs)
            h_ss = e.h_ss + dot(e.carry_by_parent.T, dot(curvature, e.carry_by_parent))
            new_curvature += h_ss + dot(h_vs.T, gain) + dot(gain.T, h_vs)
        future = trees.select(row.is_first, (0.0, 0.0), (new_slope, new_curvature))
        return future, Gaussian(charts.state(carry), v + damping * offset, gain, factor, *future)

    parents = scan(follow, steps.start, (steps.rows, anchor), fuse=fuse)[1]
    size = len(charts.state(steps.start))
    nothing = jnp.zeros(size), jnp.zeros((size, size))
    return scan(absorb, nothing, (parents, steps.rows, anchor), reverse=True, fuse=fuse)[1]


class _Expansion(NamedTuple):
    residual: Array
    by_parent: Array
    by_draw: Array  # lower triangular, as a site depends on earlier sites only
    carry_by_parent: Array
    carry_by_draw: Array
    g_s: Array  # the observations' gradient,
    g_v: Array
    h_ss: Array  # and their curvature, clipped at zero
    h_vs: Array
    h_vv: Array


def _expand(charts: Charts, carry: Tree, row: Row, anchor: Array) -> _Expansion:
    steps, size = charts.steps, len(anchor)
    reads_parent = steps.layout.observation_reads_parent

    def local(s: Array, v: Array) -> tuple[Array, tuple[Array, Array]]:
        def compute(phase: Phase) -> tuple[Array, Tree, Array]:
            visit, _ = charts.visit(phase, charts.with_state(carry, s), row, v)
            cursor = trees.Cursor(v)
            residuals = [_residual(site.law, cursor) for site in visit.sites.latent.values()]
            padding = [v[cursor.used :]] if cursor.used < size else []
            observed = total_log_density(visit.sites.observed)
            return trees.join(residuals + padding), visit.carry, observed

        residual, new_carry, observed = steps.either(row, compute)
        observed += total_log_density(steps.observations(new_carry, row))
        return observed, (residual, charts.state(new_carry))

    def first_order(s: Array, v: Array) -> tuple[Tree, Tree]:
        gradient, values = jax.grad(local, (0, 1), has_aux=True)(s, v)
        return (gradient, values), (gradient, values[0])

    s = charts.state(carry)
    ((h_ss, h_vs), (by_parent, carry_by_parent)), _ = jax.jacfwd(first_order, 0, has_aux=True)(
        s, anchor
    )
    ((_, h_vv), (by_draw, carry_by_draw)), at = jax.jacfwd(first_order, 1, has_aux=True)(s, anchor)
    (g_s, g_v), residual = at

    # Where the expansion breaks down, any finite stand-in keeps the guide exact.
    if reads_parent:
        joint = positive_part(finite(-jnp.block([[h_vv, h_vs], [h_vs.T, h_ss]])))
        h_vv, h_vs, h_ss = joint[:size, :size], joint[:size, size:], joint[size:, size:]
    else:
        h_vv, h_vs, h_ss = positive_part(finite(-h_vv)), jnp.zeros_like(h_vs), jnp.zeros_like(h_ss)
    usable = jnp.isfinite(by_draw).all() & (diagonal(by_draw) > 0).all()
    by_draw = jnp.where(usable, by_draw, np.eye(size))
    by_parent = jnp.where(row.is_first, 0.0, finite(by_parent))
    linear = finite(carry_by_parent), finite(carry_by_draw), finite(g_s), finite(g_v)
    return _Expansion(finite(residual), by_parent, by_draw, *linear, h_ss, h_vs, h_vv)


def _residual(law: Law, cursor: trees.Cursor) -> Array:
    form = gaussian_form(law)
    assert form is not None
    return form.residual(cursor(natural_chart(law).shape(law)))
