"""Unconstrained coordinates for a continuous distribution, and its Gaussian form in them."""

import contextlib
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints, transforms

from pgjax.distributions.density import standardise
from pgjax.distributions.draws import placeholder
from pgjax.distributions.supports import feasible, has_atoms, hull, unwrapped
from pgjax.distributions.validity import Law, core, is_narrowed

_ONE_TO_ONE = (
    transforms.AffineTransform,
    transforms.ExpTransform,
    transforms.SigmoidTransform,
    transforms.SoftplusTransform,
)
_QUARTILE_GAP = 1.349  # of a standard normal


class Bijector(NamedTuple):
    """A smooth one-to-one map from real coordinates onto a support."""

    transform: Any

    @property
    def is_identity(self) -> bool:
        return isinstance(self.transform, transforms.IdentityTransform)

    def shape(self, law: Law) -> tuple[int, ...]:
        return tuple(self.transform.inverse_shape(law.shape()))

    def value(self, coordinates: Array) -> tuple[Array, Array]:
        """The value and the log Jacobian, minus infinity if rounding put it on the boundary."""
        value = self.transform(coordinates)
        if self.is_identity:
            return value, jnp.zeros(())
        inside = jnp.isfinite(self.transform.inv(value)).all()
        return value, jnp.where(inside, self.log_jacobian(coordinates, value), -jnp.inf)

    def coordinates(self, value: Array) -> Array:
        return self.transform.inv(jnp.asarray(value, float))

    def log_jacobian(self, coordinates: Array, value: Array) -> Array:
        return jnp.sum(self.transform.log_abs_det_jacobian(coordinates, value))


def support_bijector(law: Law) -> Bijector:
    """Raises NotImplementedError if the support has none, as a sphere does not."""
    law = unwrapped(law)
    if is_narrowed(law):
        base = support_bijector(law.base_dist).transform
        # Every link then sums its log Jacobian over the same axes.
        if (extra := law.base_dist.event_dim - base.codomain.event_dim) > 0:
            base = transforms.IndependentTransform(base, extra)
        return Bijector(transforms.ComposeTransform([base, *law.transforms]))
    return hull_bijector(law)


def hull_bijector(law: Law) -> Bijector:
    """Onto a set that holds the support, and that does not move with a transform's arguments."""
    support = hull(law)
    if support is constraints.real_vector:
        support = constraints.real
    return Bijector(transforms.biject_to(support))


def natural_bijector(law: Law) -> Bijector:
    """Like `support_bijector`, but a transformed Gaussian is charted by its own transforms."""
    if _is_transformed(core(law)):
        return Bijector(transforms.ComposeTransform(core(law).transforms))
    return support_bijector(law)


class GaussianForm(NamedTuple):
    centre: Array
    scale: Array  # elementwise, or a Cholesky factor if `correlated`
    correlated: bool = False

    def standardised(self, gap: Array) -> Array:
        scale = jnp.asarray(self.scale, float)
        return standardise(scale, gap) if self.correlated else gap * (1 / scale)

    def spread(self) -> Array:
        return jnp.linalg.norm(self.scale, axis=-1) if self.correlated else self.scale


def gaussian_form(law: Law) -> GaussianForm | None:
    """A Gaussian near `law` in its natural bijector, or None if nothing is known of its shape."""
    law = core(law)
    if has_atoms(law):
        return None
    if _is_transformed(law):
        return gaussian_form(law.base_dist)
    if isinstance(law, dist.MultivariateNormal | dist.MultivariateStudentT):
        return GaussianForm(jnp.asarray(law.loc), jnp.asarray(law.scale_tril), correlated=True)
    if law.support is constraints.real and hasattr(law, "loc") and hasattr(law, "scale"):
        return GaussianForm(jnp.asarray(law.loc), jnp.asarray(law.scale))
    if law.event_shape or constraints.is_dependent(law.support):
        return None
    bijector = support_bijector(law)
    if is_narrowed(law):  # its bijector is that of its base, followed by its transforms
        return gaussian_form(law.base_dist)
    if isinstance(law, dist.InverseGamma):  # it may have no moments
        shape = jnp.asarray(law.concentration, float)
        centre, scale = jnp.broadcast_arrays(jnp.log(law.rate / shape), shape**-0.5)
        return GaussianForm(centre, scale)
    # Some of NumPyro's quantile functions import TensorFlow Probability.
    with contextlib.suppress(NotImplementedError, ImportError):
        if not isinstance(law, dist.Gamma | dist.Beta):
            low, centre, high = (bijector.coordinates(law.icdf(q)) for q in (0.25, 0.5, 0.75))
            return GaussianForm(centre, jnp.abs(high - low) / _QUARTILE_GAP)
    # With plain numbers as arguments, an infinite moment is a division by zero.
    with contextlib.suppress(NotImplementedError, ArithmeticError):
        mean, sd = jnp.broadcast_arrays(jnp.asarray(law.mean, float), jnp.sqrt(law.variance))
        centre, scale = jax.jvp(bijector.coordinates, (mean,), (sd,))
        centre = jnp.where(jnp.isfinite(centre), centre, 0.0)
        return GaussianForm(centre, jnp.where(jnp.isfinite(scale), jnp.abs(scale), 1.0))
    return None


def _is_transformed(law: Law) -> bool:
    return (
        type(law) in (dist.TransformedDistribution, dist.LogNormal)
        and hull(law.base_dist) in (constraints.real, constraints.real_vector)
        and all(type(transform) in _ONE_TO_ONE for transform in law.transforms)
    )


def arbitrary(_: str, law: Law) -> Array:
    """A value of `law` at which nothing special happens."""
    if not jnp.issubdtype(placeholder(law).dtype, jnp.floating):
        return placeholder(law)
    try:
        bijector = support_bijector(law)
    except NotImplementedError:
        return feasible(law)
    shape = bijector.shape(law)
    return bijector.transform(0.3 * jnp.cos(jnp.arange(math.prod(shape))).reshape(shape))
