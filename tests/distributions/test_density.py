"""Laws are built under `jit`, as in a model: built eagerly, NumPyro rejects boundary values."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions.transforms import AffineTransform as Affine
from numpyro.distributions.transforms import ExpTransform as Exp
from scipy import special, stats

from pgjax.distributions.density import LargePoisson, log_density
from pgjax.distributions.draws import DirectSampler
from pgjax.distributions.validity import can_draw
from pgjax.numerics.noise import Source
from tests.distributions.catalogue import quickly, shifted

INF, NAN = np.inf, np.nan
REALS = np.array([-2.5, -0.1, 0.3, 0.9, 4.0])
COUNTS = np.array([-1, 0, 1, 2, 2.5, 5, 6])
COVARIANCE = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])


def scored(build, argument, value, present=None):
    argument = np.asarray(argument, float)
    return np.asarray(jax.jit(lambda a, v: log_density(build(a), v, present))(argument, value))


def zero_inflated(a, counts):
    return np.log(a * (counts == 0) + (1 - a) * stats.poisson.pmf(counts, 2))


def mixture(a):
    components = dist.Normal(jnp.array([-1.0, 2.0]), 1.0)
    return dist.MixtureSameFamily(dist.Categorical(jnp.array([a, 1 - a])), components)


def mixture_density(a, x):
    return np.log(a * stats.norm.pdf(x, -1) + (1 - a) * stats.norm.pdf(x, 2))


# Each entry: the law and SciPy's log density for an argument between 0 and 1, and values to try.
FAMILIES = {
    "normal": (lambda a: dist.Normal(1, a), lambda a, x: stats.norm.logpdf(x, 1, a), REALS),
    "student": (lambda a: dist.StudentT(3, 0, a), lambda a, x: stats.t.logpdf(x, 3, 0, a), REALS),
    "gamma": (lambda a: dist.Gamma(2, a), lambda a, x: stats.gamma.logpdf(x, 2, 0, 1 / a), REALS),
    "beta": (lambda a: dist.Beta(a, 2), lambda a, x: stats.beta.logpdf(x, a, 2), REALS),
    "half normal": (dist.HalfNormal, lambda a, x: stats.halfnorm.logpdf(x, 0, a), REALS),
    "log normal": (lambda a: dist.LogNormal(0, a), lambda a, x: stats.lognorm.logpdf(x, a), REALS),
    "uniform": (
        lambda a: dist.Uniform(-a, 1),
        lambda a, x: stats.uniform.logpdf(x, -a, 1 + a),
        REALS[[0, 2, 3, 4]],
    ),
    "mixture": (mixture, mixture_density, REALS),
    "poisson": (dist.Poisson, lambda a, k: stats.poisson.logpmf(k, a), COUNTS),
    "bernoulli": (dist.Bernoulli, lambda a, k: stats.bernoulli.logpmf(k, a), COUNTS),
    "binomial": (lambda a: dist.Binomial(5, a), lambda a, k: stats.binom.logpmf(k, 5, a), COUNTS),
    "binomial logits": (
        lambda a: dist.Binomial(5, logits=a),
        lambda a, k: stats.binom.logpmf(k, 5, special.expit(a)),
        COUNTS,
    ),
    "geometric": (dist.Geometric, lambda a, k: stats.geom.logpmf(k + 1, a), COUNTS),
    "geometric logits": (
        lambda a: dist.Geometric(logits=a),
        lambda a, k: stats.geom.logpmf(k + 1, special.expit(a)),
        COUNTS,
    ),
    "negative binomial": (
        lambda a: dist.NegativeBinomialProbs(3, a),
        lambda a, k: stats.nbinom.logpmf(k, 3, 1 - a),
        COUNTS,
    ),
    "negative binomial by mean": (
        lambda a: dist.NegativeBinomial2(a, 3),
        lambda a, k: stats.nbinom.logpmf(k, 3, 3 / (3 + a)),
        COUNTS,
    ),
    "categorical": (
        lambda a: dist.Categorical(jnp.array([1 - a, a])),
        lambda a, k: stats.bernoulli.logpmf(k, a),
        COUNTS,
    ),
    "categorical logits": (
        lambda a: dist.Categorical(logits=jnp.array([3, 3 + a])),
        lambda a, k: stats.bernoulli.logpmf(k, special.expit(a)),
        COUNTS,
    ),
    "zero inflated": (lambda a: dist.ZeroInflatedPoisson(a, 2.0), zero_inflated, COUNTS),
}


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("name", FAMILIES)
def test_matches_scipy_inside_and_outside_the_support(name):
    build, expected, values = FAMILIES[name]
    ours = jax.jit(lambda a, v: log_density(build(a), v))

    @given(st.floats(0.02, 0.98))
    def check(argument):
        np.testing.assert_allclose(
            ours(argument, values), expected(argument, values), rtol=1e-4, atol=1e-4
        )

    check()


# Each entry: the law, an argument that makes one value certain, that value, and another.
BOUNDARIES = {
    "probability 0": (dist.Bernoulli, 0, 0, 1),
    "probability 1": (dist.Bernoulli, 1, 1, 0),
    "logit -inf": (lambda a: dist.Bernoulli(logits=a), -INF, 0, 1),
    "logit inf": (lambda a: dist.Binomial(3, logits=a), INF, 3, 2),
    "binomial probability 1": (lambda a: dist.Binomial(3, a), 1, 3, 2),
    "no trials": (lambda a: dist.Binomial(a, 0.4), 0, 0, 1),
    "rate 0": (dist.Poisson, 0, 0, 1),
    "geometric probability 1": (dist.Geometric, 1, 0, 1),
    "negative binomial count 0": (lambda a: dist.NegativeBinomialProbs(a, 0.4), 0, 0, 1),
    "negative binomial mean 0": (lambda a: dist.NegativeBinomial2(a, 3.0), 0, 0, 1),
    "category of probability 0": (dist.Categorical, [0, 1], 1, 0),
    "category of logit -inf": (lambda a: dist.Categorical(logits=a), [-INF, 2], 1, 0),
    "multinomial probability 0": (lambda a: dist.Multinomial(2, a), [0, 1], [0, 2], [1, 1]),
    "multinomial logit -inf": (lambda a: dist.Multinomial(2, logits=a), [-INF, 0], [0, 2], [1, 1]),
    "gate 1": (lambda a: dist.ZeroInflatedPoisson(a, 2.0), 1, 0, 1),
    "negative binomial probability 0": (lambda a: dist.NegativeBinomialProbs(3, a), 0, 0, 1),
    "negative binomial logit -inf": (lambda a: dist.NegativeBinomialLogits(3, a), -INF, 0, 1),
    "no parents": (lambda a: dist.NegativeBinomial2(1.2 * a, 2 * a), 0, 0, 1),
    "gamma-Poisson concentration 0": (dist.GammaPoisson, 0, 0, 1),
    "gamma-Poisson rate inf": (lambda a: dist.GammaPoisson(2.0, a), INF, 0, 1),
    "beta-binomial mean 0": (lambda a: dist.BetaBinomial(a, 2.0, 3), 0, 0, 1),
    "beta-binomial mean 1": (lambda a: dist.BetaBinomial(2.0, a, 3), 0, 3, 2),
    "beta-binomial of none": (lambda a: dist.BetaBinomial(a, a, a), 0, 0, 1),
    "beta negative binomial count 0": (lambda a: dist.BetaNegativeBinomial(2.0, 3.0, a), 0, 0, 1),
    "beta negative binomial mean 0": (lambda a: dist.BetaNegativeBinomial(a, 3.0, 2.0), 0, 0, 1),
    "urn with no colour": (lambda a: dist.DirichletMultinomial(a, 2), [0, 1], [0, 2], [1, 1]),
    "multinomial of none": (lambda a: dist.Multinomial(a, jnp.ones(2) / 2), 0, [0, 0], [1, 0]),
    "inflated rate 0": (lambda a: dist.ZeroInflatedPoisson(0.3, a), 0, 0, 1),
    "inflated mean 0": (lambda a: dist.ZeroInflatedNegativeBinomial2(a, 2.0, gate=0.3), 0, 0, 1),
    "inflated past the support": (
        lambda a: dist.ZeroInflatedProbs(dist.DiscreteUniform(1, 3), a),
        1,
        0,
        1,
    ),
    "hurdle gate 1": (lambda a: dist.HurdlePoisson(a, 2.0), 1, 0, 1),
    "hurdle rate 0": (lambda a: dist.HurdlePoisson(a, a), 0, 1, 2),
    "hurdle mean 0": (lambda a: dist.HurdleNegativeBinomial2(1 - a, a, 2.0), 0, 0, 1),
    "hurdle before a density": (lambda a: dist.HurdleProbs(dist.Gamma(2.0), a), 1, 0, 1),
    "mixture of means 0": (
        lambda a: dist.Mixture(dist.Categorical(jnp.ones(2) / 2), dist.NegativeBinomial2(a, 2.0)),
        [0, 0],
        0,
        1,
    ),
    "shifted rate 0": (lambda a: shifted(dist.Poisson(a), 2.0), 0, 2, 3),
    "point mass": (dist.Delta, 1.5, 1.5, 1.501),
}


@pytest.mark.parametrize("name", BOUNDARIES)
def test_boundary_arguments_are_exact(name):
    build, argument, *values = BOUNDARIES[name]
    np.testing.assert_allclose(scored(build, argument, np.array(values)), [0, -INF], atol=1e-5)


@pytest.mark.parametrize("name", BOUNDARIES)
def test_boundary_arguments_draw_the_certain_value(name):
    build, argument, certain, _ = BOUNDARIES[name]

    def draw(a):
        law = build(a)
        values = DirectSampler(Source(jax.random.key(0)))(law, (200, *law.shape()))
        return values, can_draw(law, values)

    values, proper = quickly(draw, np.asarray(argument, float))
    assert proper
    assert (values == np.array(certain)).all()


def either(*parts, **keywords):
    return dist.MixtureGeneral(dist.Categorical(jnp.array([0.25, 0.75])), parts, **keywords)


def chained(law, *links):
    return dist.TransformedDistribution(law, list(links))


# Each entry: a law whose support is not the one that it declares, and its density.
TRUE_SUPPORTS = {
    "shifted": (lambda a: shifted(dist.Exponential(2.0), a), stats.expon(0.5, 0.5).pdf),
    "mirrored": (
        lambda a: chained(dist.Gamma(2.0), Affine(0.0, -a, dist.constraints.positive)),
        lambda x: stats.gamma.pdf(-x, 2, 0, 0.5),
    ),
    "stretched": (lambda a: shifted(dist.Beta(2.0, 3.0), -a, 2.0), stats.beta(2, 3, -0.5, 2).pdf),
    "two links": (lambda a: shifted(dist.LogNormal(), a), stats.lognorm(1, 0.5).pdf),
    "composed": (
        lambda a: chained(dist.Normal(), dist.transforms.ComposeTransform([Exp(), Affine(a, 1.0)])),
        stats.lognorm(1, 0.5).pdf,
    ),
    "inverse": (lambda a: shifted(dist.InverseGamma(2.0), a), stats.invgamma(2, 0.5).pdf),
    "exponentiated": (lambda a: chained(dist.Exponential(a), Exp()), stats.pareto(0.5).pdf),
    "truncated": (
        lambda a: shifted(dist.TruncatedNormal(low=a), 0.0),
        stats.truncnorm(0.5, INF).pdf,
    ),
    "counts": (
        lambda a: shifted(dist.Poisson(a), -2.5),
        lambda x: stats.poisson.pmf(x + 2.5, 0.5),
    ),
    "folded": (
        lambda a: dist.FoldedDistribution(dist.Uniform(-a, 1.0)),
        lambda x: ((x > 0) & (x < 1)) / 1.5 + ((x > 0) & (x < 0.5)) / 1.5,
    ),
    "two intervals": (
        lambda a: either(dist.Uniform(0.0, a), dist.Uniform(3.0, 5.0)),
        lambda x: stats.uniform.pdf(x, 0, 0.5) / 4 + stats.uniform.pdf(x, 3, 2) * 0.75,
    ),
    "mixed shifts": (
        lambda a: either(shifted(dist.Exponential(), a), shifted(dist.Exponential(), 0.0)),
        lambda x: stats.expon.pdf(x, 0.5) / 4 + stats.expon.pdf(x) * 0.75,
    ),
    "spike and slab": (
        lambda a: either(dist.Delta(-5 * a), dist.Normal(), support=dist.constraints.real),
        lambda x: np.where(x == -2.5, 0.25, 0.75 * stats.norm.pdf(x)),
    ),
}


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("name", TRUE_SUPPORTS)
def test_the_true_support_counts_and_not_the_declared_one(name):
    build, density = TRUE_SUPPORTS[name]
    expected = np.log(density(REALS))
    np.testing.assert_allclose(scored(build, 0.5, REALS), expected, rtol=1e-4, atol=1e-5)


def test_a_gap_under_a_shifted_law_leaves_the_gradient_alone():
    value = np.array([4.0, NAN])

    def ours(a):
        return log_density(shifted(dist.LogNormal(), a), value, ~np.isnan(value)).sum()

    assert jax.jit(jax.grad(ours))(3.0) == pytest.approx(1.0)  # (1 + log z) / z at z = 1


INVALID = {
    "negative rate": (dist.Poisson, -3, 0),
    "overflowed rate": (dist.Poisson, INF, 1),
    "negative scale": (lambda a: dist.Normal(0, a), -1, 0.0),
    "overflowed mean": (dist.Normal, INF, 0.0),
    "overflowed value": (dist.Laplace, 0, INF),
    "probability above 1": (dist.Bernoulli, 1.5, 1),
    "negative count": (lambda a: dist.Binomial(a, 0.5), -2, 0),
    "sum below 1": (dist.Categorical, [0.5, 0.3], 0),
    "negative probability": (dist.Categorical, [1.5, -0.5], 0),
    "no possible category": (lambda a: dist.Categorical(logits=a), [-INF, -INF], 0),
    "half a count": (lambda a: dist.Multinomial(3, a), [0.5, 0.5], [1.5, 1.5]),
    "negative mean": (lambda a: dist.NegativeBinomial2(a, 2.0), -1, 0),
    "negative concentration": (lambda a: dist.Gamma(a, 1), -0.5, 1.0),
    "inside a wrapper": (lambda a: dist.Poisson(a).to_event(1), [1, -3], [0, 0]),
    "mixture weights": (mixture, 1.5, 0.0),
    "indefinite covariance": (
        lambda a: dist.MultivariateNormal(jnp.zeros(2), a),
        [[1, 2], [2, 1]],
        [0.0, 0.0],
    ),
    "value off the simplex": (dist.Dirichlet, [2, 2], [0.5, 0.7]),
}


@pytest.mark.parametrize("name", INVALID)
def test_invalid_arguments_and_values_have_zero_density(name):
    build, argument, value = INVALID[name]
    assert scored(build, argument, np.array(value)).sum() == -INF


@pytest.mark.parametrize("present", [[1, 1, 1], [1, 0, 1], [0, 1, 0], [0, 0, 0]])
def test_multivariate_normal_is_marginalised(present):
    present, mean = np.array(present, bool), np.array([0.5, -1.0, 0.0])
    value = np.where(present, REALS[:3], NAN)
    ours = scored(lambda a: dist.MultivariateNormal(a, COVARIANCE), mean, value, present)
    expected = 0.0
    if present.any():
        marginal = stats.multivariate_normal(mean[present], COVARIANCE[np.ix_(present, present)])
        expected = marginal.logpdf(value[present])
    np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("family", [dist.Normal, dist.Poisson, dist.Gamma, dist.LogNormal])
def test_a_missing_element_changes_neither_value_nor_gradient(family):
    value = np.array([2.0, NAN])
    ours = jax.value_and_grad(lambda a: log_density(family(a), value, ~np.isnan(value)).sum())
    expected = jax.value_and_grad(lambda a: family(a).log_prob(2.0))
    np.testing.assert_allclose(jax.jit(ours)(1.5), jax.jit(expected)(1.5), rtol=1e-5)


def test_large_counts_in_double_precision():
    with jax.enable_x64(True):
        ours = scored(dist.Poisson, 4e7, np.array(40_001_000))
    assert ours == pytest.approx(stats.poisson.logpmf(40_001_000, 4e7), abs=1e-5)


def test_large_counts_are_scored_accurately_in_32_bits():
    counts = np.array([0, 3, 1001, 5000, 180_000, 16_000_000])[:, None]
    rates = (counts + np.array([0.0, 0.5, 3.0]) * np.sqrt(counts)).astype(np.float32)
    found = jax.jit(lambda rates: log_density(LargePoisson(rates), counts))(rates)
    np.testing.assert_allclose(found, stats.poisson.logpmf(counts, rates.astype(float)), atol=3e-3)


@pytest.mark.parametrize("size", [1e7, 1e12, 1e18, 1e30])
def test_a_law_with_a_huge_shape_is_its_limit(size, dtype):
    """A far try would otherwise find a mode in the rounding."""
    counts, poisson = np.arange(0, 40, 3), stats.poisson(9.0).logpmf
    pairs = [
        (dist.NegativeBinomial2(9.0, size), poisson),
        (dist.NegativeBinomialLogits(size, np.log(9 / size)), poisson),
        (dist.StudentT(size, 20.0, 6.0), stats.norm(20, 6).logpdf),
        (dist.BetaBinomial(0.3 * size, 0.7 * size, 40), stats.binom(40, 0.3).logpmf),
    ]
    for law, limit in pairs:
        np.testing.assert_allclose(log_density(law, counts), limit(counts), atol=2e-3)


@pytest.mark.parametrize("shape", [0.01, 3.0, 99.0, 101.0, 5000.0])
def test_those_laws_on_both_sides_of_the_series(shape, dtype):
    counts, tolerance = np.arange(0, 400, 7), 3e3 * np.finfo(dtype).eps + 1e-10
    law = stats.nbinom(shape, shape / (shape + 30)).logpmf(counts)
    found = log_density(dist.NegativeBinomial2(30.0, shape), counts)
    np.testing.assert_allclose(found, law, tolerance, tolerance)
    found = log_density(dist.StudentT(2 * shape, 100.0, 50.0), counts)
    np.testing.assert_allclose(found, stats.t(2 * shape, 100, 50).logpdf(counts), 0, tolerance)
