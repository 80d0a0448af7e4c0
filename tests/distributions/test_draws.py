import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from pgjax.distributions.draws import Sampler
from pgjax.numerics.noise import Source
from tests.exact import assert_continuous_law, assert_frequencies, assert_gaussian

COUNT = 20_000


def drawn(build):
    """Independent draws from each of the laws that `build` returns, by one sampler."""

    def draw(sampler):
        return [sampler(law) for law in build()]

    @jax.jit
    def many(key):
        measure = Sampler()
        draw(measure)
        noise = measure.demand.supply(Source(key), (COUNT,))
        return jax.vmap(lambda row: draw(Sampler(row)))(noise)

    return jax.device_get(many(jax.random.key(0)))


CONTINUOUS = {
    "normal": (lambda: dist.Normal(1, 2), stats.norm(1, 2)),
    "uniform": (lambda: dist.Uniform(-1, 3), stats.uniform(-1, 4)),
    "exponential": (lambda: dist.Exponential(2), stats.expon(0, 0.5)),
    "laplace": (lambda: dist.Laplace(1, 2), stats.laplace(1, 2)),
    "cauchy": (lambda: dist.Cauchy(1, 2), stats.cauchy(1, 2)),
    "logistic": (lambda: dist.Logistic(1, 2), stats.logistic(1, 2)),
    "gumbel": (lambda: dist.Gumbel(1, 2), stats.gumbel_r(1, 2)),
    "half normal": (lambda: dist.HalfNormal(2), stats.halfnorm(0, 2)),
    "half cauchy": (lambda: dist.HalfCauchy(2), stats.halfcauchy(0, 2)),
    "log normal": (lambda: dist.LogNormal(1, 0.5), stats.lognorm(0.5, 0, np.e)),
    "gamma": (lambda: dist.Gamma(2.0, 4.0), stats.gamma(2, 0, 0.25)),
}
MANY = np.arange(20) % 3 / 19
DISCRETE = {
    "bernoulli": (lambda: dist.Bernoulli(0.3), [0.7, 0.3]),
    "certain": (lambda: dist.Bernoulli(logits=jnp.array(jnp.inf)), [0, 1]),
    "zeros at the ends": (lambda: dist.Categorical(jnp.array([0, 0.4, 0.6, 0])), [0, 0.4, 0.6, 0]),
    "logits": (lambda: dist.Categorical(logits=jnp.arange(3.0)), special.softmax([0, 1, 2])),
    "many categories": (lambda: dist.Categorical(jnp.asarray(MANY)), MANY),
    "binomial": (lambda: dist.Binomial(4, 0.3), stats.binom.pmf(range(5), 4, 0.3)),
}


@pytest.fixture(scope="module")
def draws():
    families = CONTINUOUS | DISCRETE
    columns = drawn(lambda: [build() for build, _ in families.values()])
    return dict(zip(families, columns, strict=True))


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_law(draws, name):
    assert_continuous_law(draws[name], CONTINUOUS[name][1].cdf)


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_law(draws, name):
    assert_frequencies(draws[name], np.array(DISCRETE[name][1], float))


def test_successive_draws_share_no_noise(draws):
    scores = [stats.norm.ppf(law.cdf(draws[name])) for name, (_, law) in CONTINUOUS.items()]
    assert_gaussian(np.column_stack(scores), np.zeros(len(scores)), np.eye(len(scores)))


def test_multivariate_normal():
    mean, covariance = np.array([1.0, -2.0]), np.array([[2.0, -0.9], [-0.9, 0.7]])
    (values,) = drawn(lambda: [dist.MultivariateNormal(mean, covariance).expand((2,))])
    assert_gaussian(values, np.tile(mean, 2), np.kron(np.eye(2), covariance))


def test_elements_of_a_batch_share_no_noise():
    shift = dist.transforms.AffineTransform(jnp.zeros(2), 1.0)
    normal, logs, shifted, gamma = drawn(
        lambda: [
            dist.Normal().expand((2,)).to_event(1),
            dist.LogNormal().expand((2,)),
            dist.TransformedDistribution(dist.Normal().expand((2,)), shift),
            dist.Gamma(2.0).expand((2,)),
        ]
    )
    scores = [normal, np.log(logs), shifted, stats.norm.ppf(stats.gamma.cdf(gamma, 2))]
    assert_gaussian(np.hstack(scores), np.zeros(8), np.eye(8))


def test_invalid_arguments_do_not_stall_or_spoil_the_valid_ones():
    (counts,) = drawn(lambda: [dist.Poisson(jnp.array([-3.0, np.nan, np.inf, 2.0]) + 0)])
    assert_frequencies(counts[:, 3], stats.poisson.pmf(range(20), 2))


def test_a_hurdle_ends_however_rare_a_positive_count_is():
    rates = np.array([1e-9, 0.3, 3.0, -1.0])
    (counts,) = drawn(lambda: [dist.HurdlePoisson(0.25, jnp.asarray(rates) + 0)])
    for column, rate in zip(counts.T, rates[:3], strict=False):
        positive = stats.poisson.pmf(range(1, 20), rate) / -np.expm1(-rate)
        assert_frequencies(column, np.r_[0.25, 0.75 * positive])
