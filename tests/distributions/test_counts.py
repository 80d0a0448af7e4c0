"""Poisson and binomial draws against SciPy, on both sides of each switch between methods."""

import jax
import numpy as np
import pytest
from scipy import stats

from pgjax.distributions import counts
from pgjax.numerics.noise import Source
from tests.exact import Mismatch, assert_frequencies

KEYS = 400_000
RATES = [0.0, 1e-3, 0.7, 9.99, 10.0, 14.3, 250.5, 2e7]
TRIALS = [(0, 0.3), (5, 0.0), (5, 1.0), (7, 0.6), (20, 0.5), (21, 0.48), (760, 0.008), (763, 0.97)]
TRIALS += [(100, 0.11), (10**6, 3e-6), (10**6, 0.2), (4 * 10**7, 0.5)]


def assert_law(draws, law):
    """In up to 60 bins, the outer ones deep in the tails."""
    edges = np.unique(law.ppf(stats.norm.cdf(np.linspace(-4.5, 4.5, 59))))
    chances = np.diff(np.r_[0, law.cdf(edges), 1])
    assert draws.min() >= 0
    assert_frequencies(np.searchsorted(edges, draws), chances)


def many(draw):
    return np.asarray(
        jax.jit(jax.vmap(lambda key: draw(Source(key).stream())))(
            jax.random.split(jax.random.key(0), KEYS)
        )
    ).T


def check_poisson():
    for rate, draws in zip(RATES, many(lambda k: counts.poisson(k, np.array(RATES))), strict=True):
        assert_law(draws, stats.poisson(rate))


def test_poisson(dtype):
    check_poisson()


def test_binomial(dtype):
    totals, chances = map(np.array, zip(*TRIALS, strict=True))
    columns = many(lambda key: counts.binomial(key, totals, chances, 1 - chances))
    for (total, chance), draws in zip(TRIALS, columns, strict=True):
        assert_law(draws, stats.binom(total, chance))


def test_multinomial_with_a_traced_total():
    shares = np.array([0.0, 0.2, 0.5, 0.0, 0.3, 0.0])
    totals = np.repeat([[4], [10**6]], 40_000, 1)
    every = np.broadcast_to(shares, (*totals.shape, 6))
    few, most = np.asarray(counts.multinomial(jax.random.key(0), totals, every))
    cells = np.moveaxis(np.indices((5, 5, 5)), 0, -1)
    assert_frequencies(few[:, shares > 0], stats.multinomial.pmf(cells, 4, shares[shares > 0]))
    assert (most.sum(1) == 10**6).all()
    assert not most[:, shares == 0].any()
    assert_law(most[:, 2], stats.binom(10**6, 0.5))


def test_a_draw_that_is_never_rejected_fails(monkeypatch):
    monkeypatch.setattr(counts, "_falloff", lambda mean, mode: lambda j: 0 * j)
    monkeypatch.setattr(counts, "poisson", counts.poisson.__wrapped__)  # to trace it afresh
    with pytest.raises((Mismatch, AssertionError)):
        check_poisson()


def test_invalid_arguments_end_the_loop():
    key, bad = Source(jax.random.key(0)).stream(), np.array([-1.0, np.nan, np.inf])
    assert (counts.poisson(key, bad) == -1).all()
    assert (counts.binomial(key, bad, 0.5, 0.5) == -1).all()
    assert (counts.binomial(key, 50, bad, 1 - bad) == -1).all()
