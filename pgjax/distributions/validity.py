"""Whether a distribution's arguments are valid, and whether a value is in its support.

NumPyro does not check either under `jit`, and its constraints leave out useful boundary values.
The support that it declares for a transformed distribution or a mixture is that of one part alone.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints, transforms

Law = Any  # a NumPyro distribution; their attributes differ too much for one static type

SUM_TOLERANCE = 1e-4
MIXTURES = dist.MixtureSameFamily, dist.MixtureGeneral
GATED = dist.ZeroInflatedProbs, dist.HurdleProbs  # zero, or else a draw from `base_dist`
CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)
_MAY_BE_INFINITE = {"logits", "gate_logits", "low", "high"}
# Where one of these is zero, so is a count.
_MAY_BE_ZERO = {
    dist.GammaPoisson: {"concentration"},
    dist.NegativeBinomial2: {"concentration"},
    dist.NegativeBinomialProbs: {"total_count"},
    dist.NegativeBinomialLogits: {"total_count"},
    dist.BetaBinomial: {"concentration1", "concentration0"},
    dist.BetaNegativeBinomial: {"concentration1", "n"},
    dist.ZeroInflatedPoisson: {"rate"},
    dist.HurdlePoisson: {"rate"},
}
_FINITE_AT_ZERO = dist.Exponential, dist.HalfNormal, dist.HalfCauchy


def core(law: Law) -> Law:
    """Strip the wrappers that only change shapes."""
    while isinstance(law, dist.Independent | dist.ExpandedDistribution):
        law = law.base_dist
    return law


def parts(law: Law) -> Iterator[Law]:
    """Yield `law` and every distribution that the user built it from."""
    yield law
    for part in _inner(law):
        yield from parts(part)


def kinds(law: Law) -> list[type]:
    """Of its parts and their transforms."""
    return [type(k) for part in parts(law) for k in (part, *links(getattr(part, "transforms", [])))]


def is_foreign(law: Law) -> bool:
    """Whether it has code of the user's own."""
    return not all(kind.__module__.startswith(("numpyro.", "pgjax.")) for kind in kinds(law))


def _inner(law: Law) -> list[Law]:
    if isinstance(law, MIXTURES):
        return [law.mixing_distribution, *components(law)]
    found = (getattr(law, name, None) for name in ("base_dist", "marginal_dist", "init_dist"))
    return [part for part in found if isinstance(part, dist.Distribution)]


def components(mixture: Law) -> list[Law]:
    """Those of one family are a single distribution, whose last batch axis runs over them."""
    if isinstance(mixture, dist.MixtureSameFamily):
        return [mixture.component_distribution]
    return list(mixture.component_distributions)


def links(chain: list[Any]) -> Iterator[Any]:
    """The simple transforms that a list of them is made of, in order."""
    for transform in chain:
        if isinstance(transform, transforms.ComposeTransform):
            yield from links(list(transform.parts))
        elif isinstance(transform, transforms.IndependentTransform):
            yield from links([transform.base_transform])
        else:
            yield transform


def is_narrowed(law: Law) -> bool:
    """Whether `law` is transformed, and may not fill the range of its last transform."""
    if getattr(type(law), "support", None) is not dist.TransformedDistribution.support:
        return False
    base = core(law.base_dist)
    if isinstance(base, (*MIXTURES, *GATED, dist.MaskedDistribution)):
        return True
    reached = base.support
    for link in links(law.transforms):
        fills = _element(reached) is link.domain and _knows_its_range(link)
        if _element(reached) is not constraints.real and not fills:
            return True
        reached = link.codomain
    return False


def _knows_its_range(link: Any) -> bool:
    """An affine map declares the wrong one if its scale is traced and negative."""
    return not isinstance(link, transforms.AffineTransform)


def _element(constraint: Any) -> Any:
    return getattr(constraint, "base_constraint", constraint)


def arguments(law: Law) -> dict[str, Array]:
    """The arguments of `law` itself that have a constraint to check."""
    if isinstance(law, dist.MultivariateNormal):
        return {"loc": jnp.asarray(law.loc), "scale_tril": jnp.asarray(law.scale_tril)}
    if isinstance(law, dist.CirculantNormal):  # the check of its row allows too little rounding
        return {"loc": jnp.asarray(law.loc), "covariance_rfft": jnp.asarray(law.covariance_rfft)}
    if isinstance(law, dist.Unit):
        return {}
    return {
        name: jnp.asarray(value)
        for name, value in law.get_args().items()
        if value is not None and not constraints.is_dependent(law.arg_constraints[name])
    }


def argument_is_valid(law: Law, name: str, value: Array) -> Array:
    """One flag for each element of the argument's batch."""
    constraint, kind = law.arg_constraints[name], type(law)
    if name == "logits" and constraint.event_dim:
        return every(value < jnp.inf, 1) & (value > -jnp.inf).any(-1)
    if name in _MAY_BE_INFINITE:
        return every(~jnp.isnan(value), constraint.event_dim)
    if name == "scale_tril":
        return (jnp.diagonal(value, axis1=-2, axis2=-1) > 0).all(-1)
    if kind is dist.DirichletMultinomial and name == "concentration":
        some = (value > 0).any(-1) | (law.total_count == 0)
        return every(satisfies(constraints.nonnegative, value), 1) & some
    if kind is dist.GammaPoisson and name == "rate":
        return (value > 0) | (law.concentration == 0)
    valid = satisfies(constraint, value)
    if issubclass(kind, dist.NegativeBinomial2) and name == "mean":
        return valid | (value == 0) | (law.concentration == 0)  # it is then recomputed as 0/0
    if kind is dist.BetaBinomial and name == "concentration0":
        return valid | ((value == 0) & ((law.concentration1 > 0) | (law.total_count == 0)))
    return valid | (value == 0) if name in _MAY_BE_ZERO.get(kind, ()) else valid


def has_valid_arguments(law: Law) -> Array:
    """Flags that broadcast to the batch shape."""
    batch, valid = law.batch_shape, jnp.asarray(True)
    for name, value in arguments(law).items():
        flags = argument_is_valid(law, name, value)
        # Some constraints leave event axes of their argument, such as the rows of a matrix.
        valid &= _within(batch, every(flags, flags.ndim - len(batch)))
    for part in _inner(law):
        # Components and reinterpreted dimensions sit to the right of the outer batch.
        flags, extra = has_valid_arguments(part), len(part.batch_shape) - len(batch)
        if isinstance(law, dist.MixtureSameFamily):
            extra = int(part is law.component_distribution)
        valid &= _within(batch, every(flags, min(flags.ndim, extra)))
    return valid


def _within(batch: tuple[int, ...], flags: Array) -> Array:
    fits = all(own in (1, size) for own, size in zip(flags.shape[::-1], batch[::-1], strict=False))
    return flags if fits and flags.ndim <= len(batch) else flags.all()


def satisfies(constraint: Any, value: Array) -> Array:
    """`constraint(value)` for finite values, with room for rounding in a sum to one."""
    if constraint is None or constraints.is_dependent(constraint):
        return jnp.isfinite(value)
    if _element(constraint) is not constraint:
        flags = satisfies(constraint.base_constraint, value)
        return every(flags, constraint.reinterpreted_batch_ndims)
    if constraint is constraints.simplex:
        return (value >= 0).all(-1) & (jnp.abs(value.sum(-1) - 1) <= SUM_TOLERANCE)
    finite = every(jnp.isfinite(value), constraint.event_dim)
    if constraint is constraints.real:
        return finite
    if constraint is constraints.nonnegative_integer:
        return finite & is_count(value)
    if isinstance(constraint, constraints.multinomial):
        finite &= every(is_count(value), 1)
    return finite & constraint(value)


def is_count(value: Array) -> Array:
    return (value >= 0) & (jnp.floor(value) == value)


def in_support(law: Law, value: Array) -> Array:
    """One flag for each element of the batch."""
    value = jnp.broadcast_to(value, jnp.broadcast_shapes(jnp.shape(value), law.shape()))
    rank, law = value.ndim - law.event_dim, core(law)

    def by_batch(flags: Array) -> Array:
        return every(flags, flags.ndim - rank)

    if isinstance(law, dist.MaskedDistribution):
        return by_batch(in_support(law.base_dist, value))
    if isinstance(law, CENSORED):  # of a draw, which is the value before censoring
        return by_batch(in_support(law.base_dist, value[..., 0] if law.event_dim else value))
    if isinstance(law, GATED):
        return by_batch((value == 0) | in_support(law.base_dist, value))
    if isinstance(law, dist.MixtureSameFamily):
        each = jnp.expand_dims(value, law.mixture_dim)
        return by_batch(in_support(law.component_distribution, each).any(-1))
    if isinstance(law, dist.MixtureGeneral):
        return by_batch(jnp.stack([in_support(c, value) for c in components(law)]).any(0))
    if isinstance(law, dist.GaussianCopula):
        return by_batch(in_support(law.marginal_dist, value))
    if isinstance(law, dist.FoldedDistribution):
        return by_batch(
            (value > 0) & (in_support(law.base_dist, jnp.stack([value, -value])).any(0))
        )
    if not is_narrowed(law):
        return by_batch(satisfies(law.support, value))
    inside, base = jnp.asarray(True), core(law.base_dist)
    for link in reversed(list(links(law.transforms))):
        if _knows_its_range(link):
            inside &= by_batch(satisfies(link.codomain, value))
        value = link.inv(value)
    if type(base) in _FINITE_AT_ZERO:  # a small draw is lost in a large shift
        return inside & by_batch(satisfies(constraints.nonnegative, value))
    return inside & by_batch(in_support(law.base_dist, on_lattice(base, value)))


def on_lattice(law: Law, value: Array) -> Array:
    """If `law` is discrete, `value` without the rounding that a transform and its inverse left."""
    if not is_discrete(law):
        return value
    whole = jnp.round(value)
    return jnp.where(jnp.abs(value - whole) < 1e-3, whole, value)


def is_discrete(law: Law) -> bool:
    if isinstance(law := core(law), MIXTURES):
        return all(map(is_discrete, components(law)))
    return not constraints.is_dependent(law.support) and getattr(law.support, "is_discrete", False)


def can_draw(law: Law, value: Array) -> Array:
    """Whether `value` is a proper draw from `law`: a cheap stand-in for a positive density."""
    law = core(law)
    return has_valid_arguments(law).all() & in_support(law, value).all()


def every(flags: Array, axes: int) -> Array:
    """Reduce the last `axes` axes with "and"."""
    return flags.all(tuple(range(-axes, 0))) if axes > 0 else flags
