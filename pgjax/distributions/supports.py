"""What a distribution's support looks like: its bounds, a point inside, and any point masses."""

import functools
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.distributions import constraints

from pgjax.distributions.validity import (
    CENSORED,
    GATED,
    MIXTURES,
    Law,
    components,
    core,
    is_discrete,
    is_narrowed,
)

_BINARY = constraints.integer_interval(0, 1)


def unwrapped(law: Law) -> Law:
    """Without the wrappers that leave the support as it is."""
    law = core(law)
    return unwrapped(law.base_dist) if isinstance(law, dist.MaskedDistribution) else law


def hull(law: Law) -> Any:
    """A constraint that the whole support meets, which a declared one may not be."""
    law = unwrapped(law)
    if is_narrowed(law) and isinstance(law.transforms[-1], dist.transforms.AffineTransform):
        return constraints.real
    if isinstance(law, GATED) and is_discrete(law):
        inner = [hull(law.base_dist), constraints.integer_interval(0, 0)]
    elif isinstance(law, dist.MixtureGeneral):
        inner = [hull(component) for component in components(law)]
    elif isinstance(law, dist.MixtureSameFamily):
        return hull(law.component_distribution)
    else:
        return law.support
    if all(own is inner[0] for own in inner):
        return inner[0]
    low, high = _extreme(inner, "lower_bound"), _extreme(inner, "upper_bound")
    if is_discrete(law):
        return (
            law.support if low is None or high is None else constraints.integer_interval(low, high)
        )
    if low is None:
        return constraints.real if high is None else constraints.less_than(high)
    return constraints.greater_than(low) if high is None else constraints.interval(low, high)


def _extreme(supports: list[Any], side: str) -> Any:
    supports = [_BINARY if s is constraints.boolean else s for s in supports]
    bounds: Any = [getattr(own, side, None) for own in supports]
    if any(bound is None for bound in bounds):
        return None
    if all(isinstance(bound, int | float) for bound in bounds):  # these stay known while tracing
        return min(bounds) if side == "lower_bound" else max(bounds)
    return functools.reduce(jnp.minimum if side == "lower_bound" else jnp.maximum, bounds)


def feasible(law: Law, shape: tuple[int, ...] = ()) -> Array:
    """A value in the support, with the shape of a draw or one to which that broadcasts."""
    shape, law = shape or law.shape(), unwrapped(law)
    batch = shape[: len(shape) - law.event_dim]
    if is_narrowed(law):
        origin = feasible(law.base_dist, batch + law.base_dist.event_shape)
        value = dist.transforms.ComposeTransform(law.transforms)(origin)
    elif isinstance(law, CENSORED):
        value = feasible(law.base_dist, batch).reshape(batch + (1,) * law.event_dim)
    elif isinstance(law, dist.MixtureSameFamily):
        each = feasible(law.component_distribution, (*batch, law.mixture_size, *law.event_shape))
        value = jnp.take(each, 0, law.mixture_dim)
    elif isinstance(law, dist.MixtureGeneral):
        value = feasible(components(law)[0], shape)
    elif law.support is None or constraints.is_dependent(law.support):
        value = 0.0
    else:
        value = law.support.feasible_like(jnp.zeros(shape))
    return lax.stop_gradient(jnp.broadcast_to(jnp.asarray(value, float), shape))


def has_atoms(law: Law) -> bool:
    """Whether single values have positive probability, so that no smooth map can reach them."""
    law = unwrapped(law)
    if isinstance(law, MIXTURES):
        return any(map(has_atoms, components(law)))
    if isinstance(law, dist.TransformedDistribution):
        return has_atoms(law.base_dist)
    return isinstance(law, (dist.Delta, *GATED)) or is_discrete(law)


def has_density(law: Law) -> bool:
    """False for a mixture of point masses and a density: its `log_prob` adds unlike things."""
    law = unwrapped(law)
    if isinstance(law, dist.TransformedDistribution):
        return has_density(law.base_dist)
    return not isinstance(law, MIXTURES) or len(set(map(has_atoms, components(law)))) == 1
