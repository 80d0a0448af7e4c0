"""Draws written as functions of noise, so that a sweep can make all its noise in one call."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax

from pgjax import trees
from pgjax.distributions import counts
from pgjax.distributions.density import log_chance_of_zero, log_density
from pgjax.distributions.supports import unwrapped
from pgjax.distributions.validity import (
    Law,
    argument_is_valid,
    arguments,
    components,
    core,
    has_valid_arguments,
    is_discrete,
)
from pgjax.numerics import linalg
from pgjax.numerics.categorical import cumulate
from pgjax.numerics.noise import Source, Stream

Shape = tuple[int, ...]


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
        self.normal: Any = trees.Cursor(noise and noise.normal)
        self.uniform: Any = trees.Cursor(noise and noise.uniform)

    @property
    def demand(self) -> Demand:
        return Demand(self.normal.used, self.uniform.used, self._keys_used)

    def __call__(self, law: Law, shape: Shape = ()) -> Array:
        """A draw of this `shape`, to which that of `law` broadcasts."""
        inner = unwrapped(law)
        draw = FAST.get(type(inner)) or _NEEDED.get(type(inner), _by_numpyro)
        with linalg.full_precision():
            return draw(self, inner, shape or law.shape())

    def stream(self) -> Stream:
        return Source(self.key()).stream()

    def key(self) -> Array:
        self._keys_used += 1
        if self._noise is None or self._noise.keys is None:
            return jax.random.key(0, impl="threefry2x32")
        return self._noise.keys[self._keys_used - 1]


class DirectSampler(Sampler):
    """Takes its noise from a source as it goes."""

    def __init__(self, source: Source) -> None:
        self._source, self.normal, self.uniform = source, source.normal, source.uniform

    def stream(self) -> Stream:
        return self._source.stream()

    def key(self) -> Array:
        return self._source.keys(())


def placeholder(law: Law) -> Array:
    """A traced value of the shape and dtype of a draw."""
    if hasattr(core(law), "v"):
        return jnp.zeros(law.shape(), jnp.result_type(core(law).v))
    return jnp.zeros(law.shape(), int if is_discrete(law) else float)


def _batch(law: Law, shape: Shape) -> Shape:
    return shape[: len(shape) - law.event_dim]


def _by_numpyro(sampler: Sampler, law: Law, shape: Shape) -> Array:
    value = _with_valid_arguments(law).expand(_batch(law, shape)).sample(sampler.key())
    if is_discrete(law) and jnp.issubdtype(value.dtype, jnp.floating):
        # A count that overflows becomes -1, which is in no support.
        return jnp.where(value < float(jnp.iinfo(jnp.result_type(int)).max), value, -1).astype(int)
    return value


def _with_valid_arguments(law: Law) -> Law:
    """Invalid arguments can stall a rejection sampler; the particle gets zero weight anyway."""
    safe = copy.copy(law)
    for name, value in arguments(law).items():
        if name in vars(law):
            feasible = law.arg_constraints[name].feasible_like(value)
            kept = trees.select(argument_is_valid(law, name, value), value, feasible)
            setattr(safe, name, kept.astype(value.dtype))
    return safe


def _normal(sampler: Sampler, law: Law, shape: Shape) -> Array:
    return law.loc + law.scale * sampler.normal(shape)


def _multivariate_normal(sampler: Sampler, law: Law, shape: Shape) -> Array:
    colour = jnp.vectorize(linalg.dot, signature="(n,n),(n)->(n)")
    return law.loc + colour(jnp.tril(law.scale_tril), sampler.normal(shape))


def _by_quantile(sampler: Sampler, law: Law, shape: Shape) -> Array:
    return law.icdf(sampler.uniform(shape))


def _bernoulli(sampler: Sampler, law: Law, shape: Shape) -> Array:
    return (sampler.uniform(shape) < law.probs).astype(int)


def _categorical(sampler: Sampler, law: Law, shape: Shape) -> Array:
    probabilities, uniform = jnp.asarray(law.probs, float), sampler.uniform(shape)
    if probabilities.shape[-1] > 16:
        add = jnp.vectorize(cumulate, signature="(n)->(n)")
        totals = add(probabilities)
        return (totals < uniform[..., None] * totals[..., -1:]).sum(-1)
    running = list(itertools.accumulate(jnp.unstack(probabilities, axis=-1)))
    level = uniform * running[-1]
    return sum((total < level for total in running[:-1]), jnp.zeros(level.shape, int))


def _point_mass(sampler: Sampler, law: Law, shape: Shape) -> Array:
    return jnp.broadcast_to(law.v, shape)


def _transformed(sampler: Sampler, law: Law, shape: Shape) -> Array:
    value = sampler(law.base_dist, _batch(law, shape) + law.base_dist.event_shape).astype(float)
    for transform in law.transforms:
        value = transform(value)
    return value


def _poisson(sampler: Sampler, law: Law, shape: Shape) -> Array:
    return counts.poisson(sampler.stream(), jnp.broadcast_to(law.rate, shape))


def _binomial(sampler: Sampler, law: Law, shape: Shape) -> Array:
    chance = jnp.broadcast_to(jnp.asarray(law.probs, float), shape)
    failure = 1 - chance if type(law) is dist.BinomialProbs else jax.nn.sigmoid(-law.logits)
    return counts.binomial(sampler.stream(), law.total_count, chance, failure)


def _gamma_poisson(sampler: Sampler, law: Law, shape: Shape) -> Array:
    rate = sampler(dist.Gamma(law.concentration, 1.0, validate_args=False), shape) / law.rate
    return counts.poisson(sampler.stream(), jnp.where(law.concentration == 0, 0.0, rate))


def _shares(sampler: Sampler, concentration: Any, shape: Shape) -> Array:
    """A Dirichlet draw up to a factor, with exactly nothing where the concentration is zero."""
    positive = (concentration > 0) & jnp.isfinite(concentration)
    logs = jax.random.loggamma(sampler.key(), jnp.where(positive, concentration, 1.0), shape)
    return jax.nn.softmax(logs, where=jnp.broadcast_to(positive, shape))


def _multinomial(sampler: Sampler, law: Law, shape: Shape) -> Array:
    shares = jnp.broadcast_to(jnp.asarray(law.probs, float), shape)
    return counts.multinomial(sampler.key(), law.total_count, shares)


def _dirichlet_multinomial(sampler: Sampler, law: Law, shape: Shape) -> Array:
    shares = _shares(sampler, law.concentration, shape)
    return counts.multinomial(sampler.key(), law.total_count, shares)


def _beta_binomial(sampler: Sampler, law: Law, shape: Shape) -> Array:
    both = jnp.stack(jnp.broadcast_arrays(law.concentration1, law.concentration0), -1)
    chances = jnp.unstack(_shares(sampler, both, (*shape, 2)), axis=-1)
    return counts.binomial(sampler.stream(), law.total_count, *chances)


def _zero_inflated(sampler: Sampler, law: Law, shape: Shape) -> Array:
    return jnp.where(sampler.uniform(shape) < law.gate, 0, sampler(law.base_dist, shape))


def _hurdle(sampler: Sampler, law: Law, shape: Shape) -> Array:
    """A positive count is drawn by rejection or, if that would take long, by inversion."""
    if not is_discrete(law):
        return _zero_inflated(sampler, law, shape)
    key, passes, level = sampler.key(), sampler.uniform(shape) >= law.gate, sampler.uniform(shape)
    at_zero = jnp.broadcast_to(log_chance_of_zero(law.base_dist), shape)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, value, below = state
        mass = below - jnp.exp(log_density(law.base_dist, count)) / jnp.expm1(at_zero)
        reached = ~(mass < level) | ((mass == below) & (count > 32))  # or rounding stops the sum
        fresh = DirectSampler(Source(key, count))(law.base_dist, shape)
        fresh = jnp.where(at_zero > -0.5, jnp.where(reached, count, 0), fresh)
        return count + 1, jnp.where(value == 0, fresh, value), mass

    # As the mean falls to zero, a positive count becomes one.
    first = jnp.where((at_zero < 0) & has_valid_arguments(law), 0, 1)
    start = jnp.ones((), int), first, jnp.zeros(shape)
    value = lax.while_loop(lambda state: (passes & (state[1] == 0)).any(), attempt, start)[1]
    return jnp.where(passes, value, 0)


def _mixture(sampler: Sampler, law: Law, shape: Shape) -> Array:
    batch = _batch(law, shape)
    if isinstance(law, dist.MixtureSameFamily):
        each = sampler(law.component_distribution, (*batch, law.mixture_size, *law.event_shape))
    else:
        each = jnp.stack([sampler(part, shape) for part in components(law)], len(batch))
    chosen = sampler(law.mixing_distribution, batch)[..., None] == jnp.arange(law.mixture_size)
    return trees.select(chosen, each, 0).sum(len(batch))


def _uncensored(sampler: Sampler, law: Law, shape: Shape) -> Array:
    """The value itself, before censoring; as an interval, it is both ends."""
    value = sampler(law.base_dist, _batch(law, shape))
    return jnp.stack([value, value], -1) if law.event_dim else value


# Exact types only: a subclass may have draws of its own.
_Draws = dict[type, Callable[[Sampler, Law, Shape], Array]]
# Here for speed alone: without its entry, a family is drawn by NumPyro.
FAST: _Draws = {
    dist.Normal: _normal,
    dist.MultivariateNormal: _multivariate_normal,
    dist.LogNormal: _transformed,
    dist.BernoulliProbs: _bernoulli,
    dist.BernoulliLogits: _bernoulli,
    dist.CategoricalProbs: _categorical,
    dist.CategoricalLogits: _categorical,
    dist.BinomialProbs: _binomial,
    dist.BinomialLogits: _binomial,
    dist.Uniform: _by_quantile,
    dist.Exponential: _by_quantile,
    dist.Laplace: _by_quantile,
    dist.Cauchy: _by_quantile,
    dist.Logistic: _by_quantile,
    dist.Gumbel: _by_quantile,
    dist.HalfNormal: _by_quantile,
    dist.HalfCauchy: _by_quantile,
}
# NumPyro's draws fail for these at a boundary, a large rate or a traced total, or do so for a part.
_NEEDED: _Draws = {
    dist.Delta: _point_mass,
    Outcome: _point_mass,
    dist.Poisson: _poisson,
    dist.GammaPoisson: _gamma_poisson,
    dist.NegativeBinomial2: _gamma_poisson,
    dist.NegativeBinomialProbs: _gamma_poisson,
    dist.NegativeBinomialLogits: _gamma_poisson,
    dist.BetaBinomial: _beta_binomial,
    dist.MultinomialProbs: _multinomial,
    dist.MultinomialLogits: _multinomial,
    dist.DirichletMultinomial: _dirichlet_multinomial,
    dist.ZeroInflatedPoisson: _zero_inflated,
    dist.ZeroInflatedProbs: _zero_inflated,
    dist.ZeroInflatedLogits: _zero_inflated,
    dist.HurdlePoisson: _hurdle,
    dist.HurdleProbs: _hurdle,
    dist.HurdleLogits: _hurdle,
    dist.MixtureSameFamily: _mixture,
    dist.MixtureGeneral: _mixture,
    dist.TransformedDistribution: _transformed,
    dist.LeftCensoredDistribution: _uncensored,
    dist.RightCensoredDistribution: _uncensored,
    dist.IntervalCensoredDistribution: _uncensored,
}
