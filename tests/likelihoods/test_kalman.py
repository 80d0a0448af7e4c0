"""The Kalman filter and its draws, against dense Gaussian conditioning and statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import linalg, stats
from statsmodels.tsa.arima_process import arma_acovf
from statsmodels.tsa.statespace.sarimax import SARIMAX
from statsmodels.tsa.statespace.structural import UnobservedComponents

import pgjax
from pgjax import trees
from pgjax.likelihoods.kalman import Kalman
from pgjax.run.problem import pose
from tests import models
from tests.exact import Mismatch, assert_gaussian

KEY, COUNT = jax.random.key(0), 4000


def integrated(model, y, inputs=None, diffuse=True, panel=False):
    """The log likelihood, and independent draws of the states."""

    @jax.jit
    def run(target):
        likelihood = Kalman(target, diffuse)
        terms, _, found = likelihood.weigh(KEY, {})
        paths = likelihood.paths(KEY, {}, trees.take(found, jnp.zeros(COUNT, int)))[0]
        return terms.sum(), jax.vmap(lambda path: target.outputs({}, path)[1])(paths)

    return jax.tree.map(np.asarray, run(pose(model, y, inputs, panel).build()))


def conditioned(system, y):
    """The mean and covariance of the whole path given `y`, and the log likelihood."""
    length, size = system.offset.shape
    links = np.eye(length * size)
    links[size:, :-size] -= linalg.block_diag(*system.slope[1:]) if length > 1 else 0
    inverse, seen = np.linalg.inv(links), ~np.isnan(y.ravel())
    mean = inverse @ system.offset.ravel()
    spread = inverse @ linalg.block_diag(*system.state_noise) @ inverse.T
    loading = linalg.block_diag(*system.loading)[seen]
    total = loading @ spread @ loading.T + linalg.block_diag(*system.noise)[np.ix_(seen, seen)]
    gain, errors = np.linalg.solve(total, loading @ spread).T, y.ravel()[seen] - loading @ mean
    posterior = spread - gain @ loading @ spread
    posterior += np.diag(np.maximum(-np.diag(posterior), 0))  # rounding of an exact state
    return mean + gain @ errors, posterior, stats.multivariate_normal(cov=total).logpdf(errors)


def random_system(length, size, seen, rank, correlated=True):
    """Every matrix changes with time, and some rows are partly or wholly missing."""
    rng = np.random.default_rng(0)
    shocks, errors = rng.normal(size=(length, size, rank)), rng.normal(size=(length, seen, seen))
    noise = errors @ errors.mT + 0.1 * np.eye(seen)
    system = models.linear(
        length,
        rng.normal(size=(length, size)),
        0.6 * rng.normal(size=(length, size, size)),
        shocks @ shocks.mT,
        rng.normal(size=(length, seen, size)),
        noise if correlated else noise * np.eye(seen),
    )
    system.state_noise[0] = 4 * np.eye(size)
    y = rng.normal(size=(length, seen))
    y[0, 0] = y[2:3] = y[3:4, 1:] = np.nan
    return system, y


@pytest.mark.parametrize(
    ("shape", "diffuse"),
    [((5, 3, 2, 3), False), ((5, 3, 2, 1), True), ((5, 2, 6, 2), False), ((1, 2, 2, 2), True)],
    ids=["full", "singular noise", "many readings", "one time"],
)
def test_matrices_that_change_with_time_and_gaps(shape, diffuse):
    system, y = random_system(*shape)
    with jax.enable_x64(shape[3] < shape[1]):
        total, draws = integrated(models.CORRELATED, y, system._asdict(), diffuse)
    *moments, exact = conditioned(system, y)
    assert total == pytest.approx(exact, abs=1e-3)
    assert_gaussian(draws, *moments)


@pytest.mark.usefixtures("own_code")
def test_a_smoother_that_leaves_out_the_noise_of_the_readings_fails(monkeypatch):
    from pgjax.likelihoods.kalman_filter import KalmanFilter

    drawn = KalmanFilter.random_noise
    monkeypatch.setattr(KalmanFilter, "random_noise", lambda *a: (drawn(*a)[0], 0.0))
    system, y = random_system(5, 3, 2, 3)
    draws = integrated(models.CORRELATED, y, system._asdict(), False)[1]
    with pytest.raises(Mismatch):
        assert_gaussian(draws, *conditioned(system, y)[:2])


def test_a_panel_of_unequal_series():
    system, y = random_system(5, 2, 2, 2, correlated=False)
    system = system._replace(state_noise=system.state_noise * np.eye(2))
    parts = [(type(system)(*(a[:n] for a in system)), y[:n] + n) for n in (4, 1, 5)]
    series, inputs = [y for _, y in parts], [own._asdict() for own, _ in parts]
    total, draws = integrated(models.INDEPENDENT, series, inputs, panel=True)
    means, covariances, totals = zip(*(conditioned(*part) for part in parts), strict=True)
    assert total == pytest.approx(sum(totals), abs=1e-3)
    assert_gaussian(draws, np.concatenate(means), linalg.block_diag(*covariances))


def arma(p, u):
    variances = arma_acovf([1, -0.7], [1, 0.4], 1)[0]
    return dist.MultivariateNormal(jnp.zeros(2), jnp.array([[variances, 0.4], [0.4, 0.16]]))


def test_an_arma_model_that_is_observed_without_noise():
    y = np.random.default_rng(0).normal(size=12)
    y[[3, 7, 8]] = np.nan
    shock = np.array([1, 0.4])
    model = pgjax.StateSpaceModel(
        {},
        arma,
        lambda p, x, u: dist.MultivariateNormal(
            jnp.array([0.7 * x[0] + x[1], 0]), np.outer(shock, shock)
        ),
        lambda p, x, u: dist.Delta(x[0]),
    )
    total, draws = integrated(model, y, diffuse=False)
    theirs = SARIMAX(y, order=(1, 0, 1)).smooth([0.7, 0.4, 1.0])
    assert total == pytest.approx(theirs.llf, abs=1e-3)
    seen = ~np.isnan(y)
    np.testing.assert_allclose(draws[:, seen, 0] - y[seen], 0, atol=1e-5)
    assert_gaussian(draws[:, 7], theirs.smoothed_state[:, 7], theirs.smoothed_state_cov[..., 7])


def test_a_quarterly_total_of_monthly_states_in_a_numpyro_scan():
    y = np.where(np.arange(9) % 3 == 2, np.arange(9.0), np.nan)

    def model(y):
        def step(months, total):
            x = numpyro.sample("x", dist.Normal(0.8 * months[0] + 0.2, 0.7))
            numpyro.sample("y", dist.Normal(x + months.sum(), 0.0), obs=total)
            return jnp.append(x, months[0]), None

        scan(step, jnp.array([1.0, -1.0]), y)

    shift = np.array([[0.8, 0, 0], [1, 0, 0], [0, 1, 0]])
    system = models.linear(9, [0.2, 0, 0], shift, np.diag([0.49, 0, 0]), [[1, 1, 1]], 0.0)
    system.offset[0] = [1.0, 1.0, -1.0]
    mean, covariance, exact = conditioned(system, y)
    total, draws = integrated(model, y)
    assert total == pytest.approx(exact, abs=1e-3)
    assert_gaussian(draws["x"], mean[::3], covariance[::3, ::3])


def test_a_start_a_hundred_million_times_wider_than_the_noise():
    rng, sds = np.random.default_rng(0), np.array([0.01, 0.002, 0.005])
    y = 3 + np.tile([1, -2, 0.5, 0.5], 10) + rng.normal(0, 0.01, 40).cumsum()
    slope = linalg.block_diag([[1, 1], [0, 1]], np.vstack([-np.ones(3), np.eye(3)[:2]]))
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Normal(jnp.zeros(5), 1e6),
        lambda p, x, u: dist.Normal(slope @ x, np.append(sds, [0, 0])),
        lambda p, x, u: dist.Normal(x[0] + x[2], 0.01),
    )
    with jax.enable_x64(True):
        total, draws = integrated(model, y)
    peer = UnobservedComponents(y, "lltrend", seasonal=4, use_exact_diffuse=True)
    theirs = peer.smooth(np.append(0.01, sds) ** 2)
    assert total == pytest.approx(theirs.llf - 5 * np.log(1e6), abs=1e-5)
    for t in (0, 6, 39):
        assert_gaussian(draws[:, t], theirs.smoothed_state[:, t], theirs.smoothed_state_cov[..., t])


@pytest.mark.parametrize(("first", "later"), [(0.0, 0.7), (0.7, 0.0)])
def test_a_known_start_and_a_transition_with_no_noise(first, later):
    y = np.array([0.2, 1.5, -0.3])
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Normal(1.0, first),
        lambda p, x, u: dist.Normal(1 - 0.8 * x, later),
        lambda p, x, u: dist.Normal(x),
    )
    system = models.linear(3, 1.0, -0.8, later**2, 1.0, 1.0)
    system.state_noise[0] = first**2
    (total, draws), (*moments, exact) = integrated(model, y), conditioned(system, y)
    assert total == pytest.approx(exact, abs=1e-4)
    assert_gaussian(draws, *moments)
