"""Continuous parameters as one unconstrained vector z."""

from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from pgjax import trees
from pgjax.distributions.coordinates import gaussian_form, support_bijector
from pgjax.distributions.validity import Law, core
from pgjax.model.sites import Site
from pgjax.model.target import ModelTarget
from pgjax.numerics.logs import add_logs
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import AnyArray

_FOLD = -300.0
_POOLED = dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.LogNormal, dist.HalfNormal


class Pooling(NamedTuple):
    """A normal likelihood for a parameter's coordinates. Any values give a one-to-one map."""

    information: AnyArray
    pull: AnyArray  # the information times the mean
    unit: AnyArray  # the usual SD, so that the map seldom stretches

    def map(self, law: Law) -> tuple[Array, Array]:
        """The shift and the factor that lead from the pooled coordinates to the usual ones."""
        centre, scale = prior_form(law) or (0.0, 1.0)
        free = 1 / (1 + self.information * scale**2)
        return free * (centre + scale**2 * self.pull), scale * jnp.sqrt(free) / self.unit


Poolings = dict[str, Pooling] | None


def prior_form(law: Law) -> tuple[Array, Array] | None:
    """The centre and scale of a prior's coordinates, for the families that hierarchies use."""
    if type(core(law)) not in _POOLED or not (form := gaussian_form(law)):
        return None
    return form.centre + jnp.zeros(law.shape()), form.scale + jnp.zeros(law.shape())


def unconstrain(
    model: ModelTarget, theta: Theta, names: Collection[str], pooling: Poolings = None
) -> Array:
    """The coordinates of the parameters in `names`, in the order that the prior draws them."""

    def coordinates(site: Site) -> Array:
        z = _coordinates(site.law, site.value)
        if not pooling or site.name not in pooling:
            return z
        shift, factor = pooling[site.name].map(site.law)
        return (z - shift) / factor

    sites = model.head(lambda name, _: theta[name])[0].latent.values()
    return trees.join([coordinates(site) for site in sites if site.name in names])


def constrain(
    model: ModelTarget, theta: Theta, names: Collection[str], z: Array, pooling: Poolings = None
) -> tuple[Theta, Array]:
    """`theta` with `names` set from `z`, and the log prior density of the result in z."""
    cursor, log_jacobians = trees.Cursor(z), []

    def choose(name: str, law: Law) -> Array:
        if name not in names:
            return theta[name]
        bijector = support_bijector(law)
        z = cursor(bijector.shape(law))
        if pooling and name in pooling:
            shift, factor = pooling[name].map(law)
            z = shift + factor * z
            log_jacobians.append(_log_stretch(factor))
        if _has_a_long_tail(law):
            folded = jnp.maximum(z, _FOLD) - 5 * jnp.log1p(jnp.maximum(_FOLD - z, 0) / 5)
            log_jacobians.append(jnp.sum(core(law).concentration * (z - folded)))
            z = folded
        value, log_jacobian = bijector.value(z)
        log_jacobians.append(log_jacobian)
        return value

    sites = model.head(choose)[0]
    values = {name: site.value for name, site in sites.latent.items()}
    return values, add_logs(sum(log_jacobians, jnp.zeros(())), sites.log_density())


def _log_stretch(factor: Array) -> Array:
    return jnp.log(factor).sum()


def _has_a_long_tail(law: Law) -> bool:
    """A vague gamma prior has much of its mass below the smallest float.

    There its log density is linear in z. So z below `_FOLD` is scored as it is, but folded one to
    one into values that floats can hold, and that are as good as zero.
    """
    return type(core(law)) is dist.Gamma and jnp.result_type(float) == jnp.float64


def _coordinates(law: Law, value: Array) -> Array:
    z = support_bijector(law).coordinates(value)
    if not _has_a_long_tail(law):
        return z
    return jnp.maximum(z, _FOLD) - 5 * jnp.expm1(jnp.maximum(_FOLD - z, 0) / 5)


def dimension(model: ModelTarget, names: Collection[str]) -> int:
    return sum(model.layout.parameters[name].size for name in names)


def positions(model: ModelTarget, names: Collection[str]) -> np.ndarray:
    """For each coordinate of all continuous parameters, whether it belongs to one in `names`."""
    each = [(name in names, model.layout.parameters[name].size) for name in model.layout.continuous]
    return np.array([flag for flag, size in each for _ in range(size)], bool)
