"""Censored observations against SciPy: in batches, far in the tails and past a support's ends."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import pgjax
from pgjax.distributions.density import log_density
from tests.distributions.catalogue import shifted

INF = np.inf
POINTS = np.array([-INF, -9.0, 0.0, 0.5, 3.0, 12.0, INF])
BASES = {
    "normal": (lambda: dist.Normal(1.0, 1.0), stats.norm(1)),
    "logistic": (lambda: dist.Logistic(0.0, 0.5), stats.logistic(0, 0.5)),
    "exponential": (lambda: dist.Exponential(2.0), stats.expon(0, 0.5)),
    "weibull": (lambda: dist.Weibull(2.0, 2.0), stats.weibull_min(2, 0, 2)),
    "gamma": (lambda: dist.Gamma(2.0, 3.0), stats.gamma(2, 0, 1 / 3)),
    "log normal": (lambda: dist.LogNormal(0.0, 0.3), stats.lognorm(0.3)),
    "uniform": (lambda: dist.Uniform(0.2, 4.0), stats.uniform(0.2, 3.8)),
    "shifted": (lambda: shifted(dist.Exponential(2.0), 0.2), stats.expon(0.2, 0.5)),
    "poisson": (lambda: dist.Poisson(1.0), stats.poisson(1)),
}


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("name", BASES)
def test_each_kind_of_censoring(name):
    build, exact = BASES[name]
    low, high = (POINTS[i] for i in np.triu_indices(len(POINTS), 1))
    yes = np.ones(len(POINTS), bool)
    left, right = np.array([[0, 1, 0, 1], [0, 0, 1, 1]], bool)[..., None]

    @jax.jit
    def scores(points, intervals):
        return (
            log_density(dist.LeftCensoredDistribution(build(), yes), points),
            log_density(dist.RightCensoredDistribution(build(), yes), points),
            log_density(dist.IntervalCensoredDistribution(build(), left, right), intervals),
            log_density(dist.RightCensoredDistribution(build(), False), 3.0),
            log_density(dist.IntervalCensoredDistribution(build(), False, False), np.full(2, 3.0)),
        )

    cdf, sf = exact.cdf, exact.sf
    between = np.where(cdf(high) < sf(low), cdf(high) - cdf(low), sf(low) - sf(high))
    point = exact.pmf(3) if name == "poisson" else exact.pdf(3)
    intervals = [between, cdf(high), sf(low), cdf(low) + sf(high)]
    expected = cdf(POINTS), sf(POINTS), intervals, point, point
    for ours, chance in zip(scores(POINTS, np.c_[low, high]), expected, strict=True):
        assert ours.shape == np.shape(chance)
        np.testing.assert_allclose(ours, np.log(chance), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("flags", [(False, True), (False, False)])
def test_an_open_interval_has_the_gradient_of_its_tail(flags):
    def ours(mean):
        law = dist.IntervalCensoredDistribution(dist.Normal(mean), *flags)
        return log_density(law, np.array([0.0, INF]))

    expected = stats.norm.pdf(0.4) / stats.norm.cdf(0.4)
    assert jax.jit(jax.grad(ours))(0.4) == pytest.approx(expected, rel=1e-4)


def test_an_open_interval_is_data():
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Normal(),
        lambda p, x, u: dist.Normal(),
        lambda p, x, u: dist.IntervalCensoredDistribution(dist.Normal(x), False, True),
    )
    found = model.condition([[0.0, np.inf]]).log_density({}, [1.0])
    np.testing.assert_allclose(found, stats.norm.logpdf(1) + stats.norm.logcdf(1), rtol=1e-5)
