"""Draws written as functions of noise, so that a sweep can make all its noise in one call."""

import copy
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from pgjax.laws import counts
from pgjax.laws.validity import Law, argument_is_valid, arguments, core
from pgjax.numerics import linalg, trees
from pgjax.numerics.categorical import cumulate
from pgjax.numerics.noise import Source, Stream

_BY_QUANTILE = (
    dist.Uniform,
    dist.Exponential,
    dist.Laplace,
    dist.Cauchy,
    dist.Logistic,
    dist.Gumbel,
    dist.HalfNormal,
    dist.HalfCauchy,
)
_GAMMA_MIXTURES = (
    dist.GammaPoisson,
    dist.NegativeBinomial2,
    dist.NegativeBinomialProbs,
    dist.NegativeBinomialLogits,
)


class Outcome(dist.Distribution):
    """What a simulator returned: it draws that value, and gives any finite one the density 1."""

    support = dist.constraints.dependent  # pyright: ignore[reportIncompatibleMethodOverride, reportAssignmentType]
    pytree_data_fields = ("v",)

    def __init__(self, value: Any) -> None:
        self.v = jnp.asarray(value)
        super().__init__(self.v.shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return jnp.zeros(jnp.shape(value))


class Noise(NamedTuple):
    """The randomness of one particle's step."""

    normal: Array
    uniform: Array
    keys: Array | None


class Demand(NamedTuple):
    """How much of each kind of noise one particle's step uses."""

    normal: int = 0
    uniform: int = 0
    keys: int = 0

    def supply(self, source: Source, shape: tuple[int, ...]) -> Noise:
        keys = source.keys((*shape, self.keys)) if self.keys else None
        return Noise(
            source.normal((*shape, self.normal)), source.uniform((*shape, self.uniform)), keys
        )


class Sampler:
    """Draws from one distribution after another. Without noise, it measures the demand."""

    def __init__(self, noise: Noise | None = None) -> None:
        self._noise, self._keys_used = noise, 0
        self._normal: Any = trees.Cursor(noise and noise.normal)
        self._uniform: Any = trees.Cursor(noise and noise.uniform)

    @property
    def demand(self) -> Demand:
        return Demand(self._normal.used, self._uniform.used, self._keys_used)

    def __call__(self, law: Law) -> Array:
        return self._draw(core(law), law.shape())

    def _draw(self, law: Law, shape: tuple[int, ...]) -> Array:
        kind = type(law)
        if kind is dist.Normal:
            return law.loc + law.scale * self._normal(shape)
        if kind is dist.MultivariateNormal:
            colour = jnp.vectorize(linalg.dot, signature="(n,n),(n)->(n)")
            return law.loc + colour(jnp.tril(law.scale_tril), self._normal(shape))
        if kind in (dist.Delta, Outcome):
            return jnp.broadcast_to(law.v, shape)
        if kind in (dist.BernoulliProbs, dist.BernoulliLogits):
            return (self._uniform(shape) < law.probs).astype(int)
        if kind in (dist.CategoricalProbs, dist.CategoricalLogits):
            return _category(jnp.asarray(law.probs, float), self._uniform(shape))
        if kind in _BY_QUANTILE:
            return law.icdf(self._uniform(shape))
        if kind in (dist.TransformedDistribution, dist.LogNormal):
            batch = shape[: len(shape) - law.event_dim]
            value = self._draw(core(law.base_dist), batch + law.base_dist.event_shape)
            for transform in law.transforms:
                value = transform(value)
            return value
        if kind is dist.Poisson:
            return counts.poisson(self._stream(), jnp.broadcast_to(law.rate, shape))
        if kind in (dist.BinomialProbs, dist.BinomialLogits):
            chance = jnp.broadcast_to(jnp.asarray(law.probs, float), shape)
            failure = 1 - chance if kind is dist.BinomialProbs else jax.nn.sigmoid(-law.logits)
            return counts.binomial(self._stream(), law.total_count, chance, failure)
        if kind in _GAMMA_MIXTURES:
            rate = self._draw(dist.Gamma(law.concentration, law.rate, validate_args=False), shape)
            return counts.poisson(self._stream(), rate)
        batch = shape[: len(shape) - law.event_dim]
        return _with_valid_arguments(law).expand(batch).sample(self.key())

    def _stream(self) -> Stream:
        return Source(self.key()).stream()

    def key(self) -> Array:
        self._keys_used += 1
        if self._noise is None or self._noise.keys is None:
            return jax.random.key(0, impl="threefry2x32")
        return self._noise.keys[self._keys_used - 1]


class DirectSampler(Sampler):
    """Takes its noise from a source as it goes."""

    def __init__(self, source: Source) -> None:
        self._source, self._normal, self._uniform = source, source.normal, source.uniform

    def _stream(self) -> Stream:
        return self._source.stream()

    def key(self) -> Array:
        return self._source.keys(())


def placeholder(law: Law) -> Array:
    """A traced value of the shape and dtype of a draw."""
    if hasattr(core(law), "v"):
        return jnp.zeros(law.shape(), jnp.result_type(core(law).v))
    return jnp.zeros(
        law.shape(), int if getattr(core(law).support, "is_discrete", False) else float
    )


def _category(probabilities: Array, uniform: Array) -> Array:
    if probabilities.shape[-1] > 16:
        add = jnp.vectorize(cumulate, signature="(n)->(n)")
        totals = add(probabilities)
        return (totals < uniform[..., None] * totals[..., -1:]).sum(-1)
    running = list(itertools.accumulate(jnp.unstack(probabilities, axis=-1)))
    level = uniform * running[-1]
    return sum((total < level for total in running[:-1]), jnp.zeros(level.shape, int))


def _with_valid_arguments(law: Law) -> Law:
    """Invalid arguments can stall a rejection sampler; the particle gets zero weight anyway."""
    law = copy.copy(law)
    for name, value in arguments(law).items():
        if name in vars(law):
            feasible = law.arg_constraints[name].feasible_like(value)
            safe = trees.select(argument_is_valid(law, name, value), value, feasible)
            setattr(law, name, safe.astype(value.dtype))
    return law
