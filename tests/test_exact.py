"""The exact answers agree with a second derivation, and the assertions can fail."""

import numpy as np
import pytest
from scipy import linalg, stats

from tests import exact, models


@pytest.mark.parametrize("method", models.METHODS)
def test_listed_sweep_leaves_the_posterior_invariant(method):
    tables = models.GUIDED_ONE_WAY
    after = exact.ListedSweep(tables, 2, method).law_from_posterior()
    np.testing.assert_allclose(after, exact.with_uniform_lineage(tables.posterior(), 2), atol=1e-12)


def test_smoother_equals_conditioning_one_large_gaussian():
    system, y = models.CUBE, models.CUBE_Y.copy()
    system = system._replace(
        slope=system.slope * np.arange(3)[:, None, None], noise=system.noise + 1
    )
    y[0, 1] = y[1] = np.nan
    lagged = np.zeros((9, 9))
    lagged[3:, :6] = linalg.block_diag(*system.slope[1:])
    spread = np.linalg.inv(np.eye(9) - lagged)
    mean = spread @ system.offset.ravel()
    covariance = spread @ linalg.block_diag(*system.state_noise) @ spread.T
    seen = ~np.isnan(y.ravel())
    loading = linalg.block_diag(*system.loading)[seen]
    total = loading @ covariance @ loading.T + linalg.block_diag(*system.noise)[seen][:, seen]
    gain = covariance @ loading.T @ np.linalg.inv(total)
    residual = y.ravel()[seen] - loading @ mean

    smoothed = exact.kalman_smoother(system, y)
    np.testing.assert_allclose(smoothed.mean, mean + gain @ residual)
    np.testing.assert_allclose(smoothed.covariance, covariance - gain @ total @ gain.T, atol=1e-12)
    expected = stats.multivariate_normal(cov=total).logpdf(residual)
    assert smoothed.log_likelihood == pytest.approx(expected)


def test_one_impossible_draw_is_a_mismatch():
    with pytest.raises(exact.Mismatch):
        exact.assert_frequencies(np.array([0, 1] * 500 + [2]), np.array([0.5, 0.5, 0.0]))


@pytest.mark.parametrize(
    "spoil",
    [lambda a: a + 0.2, lambda a: 1.2 * a, lambda a: 0 * a + a[:, :1], lambda a: a * np.nan],
    ids=["shifted", "wide", "frozen", "nan"],
)
def test_wrong_chains_are_a_mismatch(spoil):
    draws = np.random.default_rng(0).normal(size=(4, 1000, 2))
    exact.assert_chain_gaussian(draws, np.zeros(2), np.eye(2))
    with pytest.raises(exact.Mismatch):
        exact.assert_chain_gaussian(spoil(draws), np.zeros(2), np.eye(2))
