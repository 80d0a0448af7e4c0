"""Distributions taken apart into arrays, and put together again from pieces of those."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import ComposeTransform, RecursiveLinearTransform

from pgjax._xla.tracing import is_traced
from pgjax.distributions.validity import Law, core

_OPTIONS = {"validate_args", "is_sparse"}


def arguments_of(law: Law) -> dict[str, tuple[Any, int]] | None:
    """Each with its number of event axes; None unless the law is its type called with these."""
    kind: Any = type(law)
    if kind is dist.MultivariateNormal:
        matrix = "covariance_matrix" if "covariance_matrix" in vars(law) else "scale_tril"
        return {"loc": (law.loc, 1), matrix: (getattr(law, matrix), 2)}
    names = inspect.signature(kind.__init__).parameters.keys() - _OPTIONS - {"self"}
    if not kind.__module__.startswith("numpyro.") or names != law.arg_constraints.keys():
        return None
    if kind is dist.NegativeBinomial2 or all(name in vars(law) for name in names):
        return {n: (getattr(law, n), law.arg_constraints[n].event_dim) for n in sorted(names)}
    return None


def taken_apart(law: Law) -> tuple[list[Array], Callable[[list[Array]], Law]]:
    """Its traced arrays, and the same law of others in their place."""
    leaves, structure = jax.tree.flatten(law)
    kept = [(None if is_traced(leaf) else [leaf]) for leaf in leaves]

    def rebuilt(arrays: list[Array]) -> Law:
        rest = iter(arrays)
        return jax.tree.unflatten(structure, [own[0] if own else next(rest) for own in kept])

    return [leaf for leaf in leaves if is_traced(leaf)], rebuilt


class Walk(NamedTuple):
    """A law of a whole path, as a function of independent innovations."""

    innovations: Law
    path: Callable[[Array], Array]
    inverse: Callable[[Array], Array]


def as_walk(law: Law) -> Walk | None:
    inner, shape = core(law), law.shape()
    if type(inner) is dist.GaussianRandomWalk:
        noise = dist.Normal(0.0, jnp.expand_dims(inner.scale, -1)).expand(shape)
        return Walk(noise, lambda e: jnp.cumsum(e, -1), lambda x: jnp.diff(x, prepend=0.0))
    if type(inner) not in (dist.TransformedDistribution, dist.GaussianStateSpace):
        return None
    transform: Any = ComposeTransform(inner.transforms)
    base, inverse = core(inner.base_dist), transform.inv
    if type(inner) is dist.GaussianStateSpace:  # it holds a copy of the matrix for each time
        given: Any = arguments_of(base)
        matrix = {name: a[..., :1, :, :] for name, (a, axes) in given.items() if axes == 2}
        base = dist.MultivariateNormal(jnp.zeros(shape[-1]), **matrix)
    elif walk := as_walk(inner.base_dist.expand(shape[: len(shape) - inner.base_dist.event_dim])):
        return Walk(
            walk.innovations, lambda e: transform(walk.path(e)), lambda x: walk.inverse(inverse(x))
        )
    elif not any(isinstance(part, RecursiveLinearTransform) for part in inner.transforms):
        return None
    return Walk(base.expand(shape[: len(shape) - base.event_dim]), transform, inverse)
