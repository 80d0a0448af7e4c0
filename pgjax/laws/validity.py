"""Whether a distribution's arguments are valid, and whether a value is in its support.

NumPyro does not check either under `jit`, and its constraints leave out useful boundary values.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

Law = Any  # a NumPyro distribution; their attributes differ too much for one static type

SUM_TOLERANCE = 1e-4
_MAY_BE_INFINITE = {"logits", "gate_logits", "low", "high"}
_MAY_BE_ZERO = {"total_count"}


def core(law: Law) -> Law:
    """Strip the wrappers that only change shapes."""
    while isinstance(law, dist.Independent | dist.ExpandedDistribution):
        law = law.base_dist
    return law


def parts(law: Law) -> Iterator[Law]:
    """Yield `law` and every distribution that the user built it from."""
    yield law
    if isinstance(law, dist.MixtureSameFamily):
        inner = [law.mixing_distribution, law.component_distribution]
    elif isinstance(law, dist.MixtureGeneral):
        inner = [law.mixing_distribution, *law.component_distributions]
    else:
        inner = [getattr(law, "base_dist", None)]
    for part in inner:
        if isinstance(part, dist.Distribution):
            yield from parts(part)


def arguments(law: Law) -> dict[str, Array]:
    """The arguments of `law` itself that have a constraint to check."""
    if isinstance(law, dist.MultivariateNormal):
        return {"loc": jnp.asarray(law.loc), "scale_tril": jnp.asarray(law.scale_tril)}
    if isinstance(law, dist.Unit):
        return {}
    return {
        name: jnp.asarray(value)
        for name, value in law.get_args().items()
        if value is not None and not constraints.is_dependent(law.arg_constraints[name])
    }


def argument_is_valid(law: Law, name: str, value: Array) -> Array:
    """One flag for each element of the argument's batch."""
    constraint = law.arg_constraints[name]
    if name in _MAY_BE_INFINITE:
        return every(~jnp.isnan(value), constraint.event_dim)
    if name == "scale_tril":
        return (jnp.diagonal(value, axis1=-2, axis2=-1) > 0).all(-1)
    valid = satisfies(constraint, value)
    return valid | (value == 0) if name in _MAY_BE_ZERO else valid


def has_valid_arguments(law: Law) -> Array:
    """Flags that broadcast to the batch shape."""
    valid = jnp.asarray(True)
    for part in parts(law):
        for name, value in arguments(part).items():
            flags = argument_is_valid(part, name, value)
            # Components and reinterpreted dimensions sit to the right of the outer batch.
            valid &= every(flags, min(flags.ndim, len(part.batch_shape) - len(law.batch_shape)))
    return valid


def satisfies(constraint: Any, value: Array) -> Array:
    """`constraint(value)` for finite values, with room for rounding in a sum to one."""
    if constraint is constraints.simplex:
        return (value >= 0).all(-1) & (jnp.abs(value.sum(-1) - 1) <= SUM_TOLERANCE)
    finite = every(jnp.isfinite(value), constraint.event_dim)
    if constraint is constraints.real or constraint is constraints.real_vector:
        return finite
    if constraint is constraints.nonnegative_integer:
        return finite & is_count(value)
    return finite & constraint(value)


def is_count(value: Array) -> Array:
    return (value >= 0) & (jnp.floor(value) == value)


def in_support(law: Law, value: Array) -> Array:
    if law.support is None or constraints.is_dependent(law.support):
        return every(jnp.isfinite(value), law.event_dim)
    return satisfies(law.support, value)


def can_draw(law: Law, value: Array) -> Array:
    """Whether `value` is a proper draw from `law`: a cheap stand-in for a positive density."""
    law = core(law)
    return has_valid_arguments(law).all() & in_support(law, value).all()


def every(flags: Array, axes: int) -> Array:
    """Reduce the last `axes` axes with "and"."""
    return flags.all(tuple(range(-axes, 0))) if axes > 0 else flags
