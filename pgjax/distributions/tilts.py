"""Proposals for one number: its own law, with the mean moved and the variance shrunk.

Tilting by λ multiplies a density by exp(λx). That keeps its family and its support, and moves its
mean by about λ times the variance.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax

from pgjax._xla.fusion import stored
from pgjax.distributions import counts
from pgjax.distributions.density import LOG_ROOT_TWO_PI
from pgjax.distributions.validity import Law, core
from pgjax.numerics.logs import finite

_LARGEST = 2.0  # change in the log of a mean or of odds; a guide is not to be trusted further
_SMALL = 5.0  # a count with a mean below this is drawn by inversion
_SHARPEST = 0.25  # curvature that may narrow it, so that its tail stays within reach
_FEWEST_FLOATS = 100  # in the SD of a normal law that is tilted
_NARROWEST = 1.5  # SD of a rounded law, so that a short series gives the mass of each count


class Tilted(NamedTuple):
    mean: Array
    draw: Any  # from a uniform, or else from a function that gives a `Sampler`
    log_ratio: Callable[[Array], Array]  # of the model's density over this one


def _bounded(tilt: Array) -> Array:
    return jnp.clip(finite(tilt), -_LARGEST, _LARGEST)


def _normal_score(uniform: Array) -> Array:
    return math.sqrt(2) * lax.erf_inv(2 * uniform - 1)


def _rounded(mean: Array, variance: Array, skew: Array, shrink: Array, log_mass: Any) -> Tilted:
    """A skewed normal law, rounded to a count. Unlike a tilt it can be narrow, and needs no loop.

    `skew` is the third cumulant over the variance, and `log_mass` is the model's.
    """
    sd, bend = jnp.maximum(jnp.sqrt(variance * shrink), _NARROWEST), skew * shrink**2 / 6
    whole = jnp.floor(mean)  # apart from the rest, which it would round away
    sd, bend, rest = stored((sd, bend, mean - whole + 0.5 - bend))

    def draw(uniform: Array, _: Any) -> Array:
        score = _normal_score(uniform)
        return whole + jnp.floor(rest + score * (sd + bend * score))

    def log_ratio(x: Array) -> Array:
        low = x - whole - rest
        slopes = [jnp.sqrt(sd**2 + 4 * bend * edge) for edge in (low, low + 1)]
        width = 2 / (slopes[0] + slopes[1])  # of the scores that lead to x
        square, h = (2 * low / (sd + slopes[0]) + width / 2) ** 2, width**2
        series = 1 + h * ((square - 1) / 24 + h * (square * (square - 6) + 3) / 1920)
        return log_mass(x) - (jnp.log(width * series) - square / 2 - LOG_ROOT_TWO_PI)

    return Tilted(mean, draw, log_ratio)


def _inverted(mean: Array, variance: Array, shrink: Array, log_zero: Array, growth: Any) -> Tilted:
    """A law with a small mean, times a normal curve there. Its ratio is that of the law itself."""
    curvature = stored(jnp.minimum(finite((1 / shrink - 1) / variance), _SHARPEST))
    first, step = stored((jnp.exp(curvature * (mean - 0.5)), jnp.exp(-curvature)))
    count = 22 if mean.dtype == jnp.float32 else 34  # the rest is below a uniform's resolution
    factors = list(itertools.accumulate([first, *[step] * count], lax.mul))
    totals = counts.running_totals(lambda k: growth(k) * factors[k], count)
    return Tilted(
        mean,
        lambda uniform, _: counts.inverted(uniform, totals).astype(float),
        lambda x: log_zero + jnp.log(totals[-1]) + curvature * x * (x / 2 - mean),
    )


def _either(is_small: Array, small: Tilted, large: Tilted) -> Tilted:
    return Tilted(
        small.mean,
        lambda *noise: stored(jnp.where(is_small, small.draw(*noise), large.draw(*noise))),
        lambda x: jnp.where(is_small, small.log_ratio(x), large.log_ratio(x)),
    )


# Each family holds the arguments of one element. Without `shrink`, nothing is drawn.


class Binomial(NamedTuple):
    total: Array
    success: Array
    failure: Array

    def moments(self) -> tuple[Array, Array]:
        return (mean := self.total * self.success), mean * self.failure

    def tilted(self, tilt: Array, shrink: Array | None) -> Tilted:
        growth = stored(jnp.exp(tilt := _bounded(tilt)))
        total, share = self.total, 1 / (self.failure + self.success * growth)
        success, failure = stored((self.success * growth * share, self.failure * share))
        log_sum = jnp.log1p(self.success * (growth - 1))
        mean, variance = total * success, total * success * failure
        plain = Tilted(mean, None, lambda x: total * log_sum - tilt * x)
        if shrink is None:
            return plain
        rarer = jnp.minimum(success, failure)
        odds, log_zero = stored(rarer / (1 - rarer)), total * jnp.log1p(-rarer)
        own = _inverted(
            total * rarer, variance, shrink, log_zero, lambda k: odds * jnp.maximum(total - k, 0)
        )

        def flipped(x: Array) -> Array:
            return jnp.where(success <= failure, x, total - x)

        small = Tilted(
            mean,
            lambda *noise: flipped(own.draw(*noise)),
            lambda x: plain.log_ratio(x) + own.log_ratio(flipped(x)),
        )
        large = _rounded(
            mean, variance, failure - success, shrink, lambda x: counts.log_binomial(x, *self)
        )
        return _either(total * rarer < _SMALL, small, large)


class Poisson(NamedTuple):
    rate: Array

    def moments(self) -> tuple[Array, Array]:
        return self.rate, self.rate

    def tilted(self, tilt: Array, shrink: Array | None) -> Tilted:
        rate = stored(self.rate * jnp.exp(tilt := _bounded(tilt)))
        plain = Tilted(rate, None, lambda x: rate - self.rate - tilt * x)
        if shrink is None:
            return plain
        own = _inverted(rate, rate, shrink, -rate, lambda k: rate)
        small = own._replace(log_ratio=lambda x: plain.log_ratio(x) + own.log_ratio(x))
        large = _rounded(
            rate, rate, jnp.ones(()), shrink, lambda x: counts.log_poisson(x, self.rate)
        )
        return _either(rate < _SMALL, small, large)


class NegativeBinomial(NamedTuple):
    concentration: Array
    odds: Array

    def moments(self) -> tuple[Array, Array]:
        return (mean := self.concentration * self.odds), mean * (1 + self.odds)

    def tilted(self, tilt: Array, shrink: Array | None) -> Tilted:
        more = self.odds * jnp.expm1(change := _bounded(tilt * (1 + self.odds)))
        slope, odds = jnp.log1p(more / (1 + self.odds)), self.odds + more
        law = dist.GammaPoisson(self.concentration, 1 / odds, validate_args=False)
        return Tilted(
            self.concentration * odds,
            lambda _, sampler: sampler()(law).astype(float),
            lambda x: (self.concentration + x) * slope - change * x,
        )


class Gamma(NamedTuple):
    concentration: Array
    rate: Array

    def moments(self) -> tuple[Array, Array]:
        return (mean := self.concentration / self.rate), mean / self.rate

    def tilted(self, tilt: Array, shrink: Array | None) -> Tilted:
        more = self.rate * jnp.expm1(-(change := _bounded(tilt / self.rate)))
        law = dist.Gamma(self.concentration, self.rate + more, validate_args=False)
        return Tilted(
            self.concentration / (self.rate + more),
            lambda _, sampler: sampler()(law),
            lambda x: self.concentration * change + more * x,
        )


class Normal(NamedTuple):
    loc: Array
    scale: Array

    def moments(self) -> tuple[Array, Array]:
        return self.loc, self.scale**2

    def tilted(self, tilt: Array, shrink: Array | None) -> Tilted:
        shift, root = finite(self.scale * tilt), jnp.sqrt(1.0 if shrink is None else shrink)
        # Noise that rounds away could not be weighed, so it is left as the model has it.
        resolved = self.scale * root > _FEWEST_FLOATS * jnp.finfo(shift.dtype).eps * (
            1 + abs(self.loc)
        )
        shift, root = jnp.where(resolved, shift, 0), jnp.where(resolved, root, 1)

        def draw(uniform: Array, _: Any) -> Array:
            return self.loc + self.scale * (shift + root * _normal_score(uniform))

        def log_ratio(x: Array) -> Array:
            noise = finite((x - self.loc) / self.scale)
            return (((noise - shift) / root) ** 2 - noise**2) / 2 + jnp.log(root)

        return Tilted(self.loc + self.scale * shift, draw, log_ratio)


Family = Binomial | Poisson | NegativeBinomial | Gamma | Normal
_NEGATIVE_BINOMIALS = (
    dist.GammaPoisson,
    dist.NegativeBinomial2,
    dist.NegativeBinomialProbs,
    dist.NegativeBinomialLogits,
)
MULTINOMIALS = dist.MultinomialProbs, dist.MultinomialLogits
COUNTS = dist.BinomialProbs, dist.BinomialLogits, dist.Poisson, *_NEGATIVE_BINOMIALS, *MULTINOMIALS


def family_of(law: Law) -> Family | None:
    """With an element for each of `law`. That of a log-normal law is of its logarithm."""
    inner: Any = core(law)
    kind = type(inner)  # a subclass may be another law
    if kind in (dist.BinomialProbs, dist.BinomialLogits, dist.BernoulliProbs, dist.BernoulliLogits):
        has_logits = "logits" in inner.arg_constraints
        failure = jax.nn.sigmoid(-inner.logits) if has_logits else 1 - inner.probs
        family = Binomial(getattr(inner, "total_count", 1), inner.probs, failure)  # pyright: ignore[reportArgumentType]
    elif kind is dist.Poisson:
        family = Poisson(inner.rate)
    elif kind in _NEGATIVE_BINOMIALS:
        odds = jnp.where(inner.concentration == 0, 0.0, 1 / jnp.asarray(inner.rate, float))
        family = NegativeBinomial(inner.concentration, odds)
    elif kind is dist.Gamma:
        family = Gamma(inner.concentration, inner.rate)
    elif kind in (dist.Normal, dist.LogNormal):
        family = Normal(inner.loc, inner.scale)
    else:
        return None
    return jax.tree.map(lambda a: jnp.broadcast_to(jnp.asarray(a, float), law.shape()), family)
