"""Awkward distributions in whole filters and fits, against answers by enumeration or SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import pgjax
from pgjax._xla import jaxprs
from pgjax.distributions.coordinates import support_bijector
from tests.distributions.catalogue import shifted
from tests.exact import assert_chain_mean, forward_backward

KEY = jax.random.key(0)
PARTICLES = 40_000


def filtered(model, y, theta=None):
    result = pgjax.particle_filter(KEY, model, y, theta or {}, num_particles=PARTICLES)
    return result["states"]["x"].values[0], result.attrs["log_likelihood"]


def test_an_extinct_population_stays_so():
    """Each tolerance is about five standard errors."""
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Poisson(0.5),
        lambda p, x, u: dist.NegativeBinomial2(1.2 * x, 2.0),
        lambda p, x, u: dist.Poisson(x + 1.0),
    )
    y, grid = np.arange(4), np.arange(80)
    transition = stats.nbinom.pmf(grid, 2, 2 / (2 + 1.2 * grid[:, None]))
    likelihood = stats.poisson.pmf(y[:, None], grid + 1)
    exact, log_likelihood = forward_backward(stats.poisson.pmf(grid, 0.5), transition, likelihood)
    states, found = filtered(model, y)
    assert (states[:, -1] == 0).mean() == pytest.approx(exact[-1, 0], abs=0.015)
    assert found == pytest.approx(log_likelihood, abs=0.05)


def shifted_after_the_scan(y):
    def step(_, __):
        return 0.0, numpyro.sample("x", dist.Normal())

    x = scan(step, 0.0, None, length=len(y))[1]
    numpyro.sample("y", shifted(dist.Exponential(2.0), x), obs=y)


def shifted_in_a_simulator(y):
    def step(_, y):
        x = numpyro.deterministic("x", jax.random.normal(numpyro.prng_key()))
        numpyro.sample("y", shifted(dist.Exponential(2.0), x), obs=y)
        return x, None

    scan(step, 0.0, y)


@pytest.mark.parametrize("model", [shifted_after_the_scan, shifted_in_a_simulator])
def test_a_shifted_observation_bounds_the_state(model):
    """The state is Normal(2, 1) below zero. Five standard errors of its mean are 0.02."""
    states, _ = filtered(model, np.zeros(2))
    assert states.max() <= 0
    assert states.mean() == pytest.approx(stats.truncnorm.mean(-np.inf, -2, 2), abs=0.02)


def test_awkward_priors_and_a_shifted_state_in_one_fit():
    """Nothing is observed of the parameters, so each keeps its prior."""
    prior = {
        "matrix": dist.MatrixNormal(jnp.zeros((3, 3)), jnp.eye(3), jnp.eye(3)),
        "no_variance": dist.InverseGamma(2, 1),
        "no_mean": dist.InverseGamma(1, 1),
        "shifted": shifted(dist.Exponential(2.0), 50.0),
    }
    model = pgjax.StateSpaceModel(
        prior,
        lambda p, u: shifted(dist.Exponential(2.0), 1.0),
        lambda p, x, u: shifted(dist.Exponential(2.0), x),
        lambda p, x, u: dist.Normal(x, 1.0),
    )
    y = np.array([np.nan, 3.0])
    fit = pgjax.sample(KEY, model, y, num_chains=2, num_samples=2000, progress=False)
    theta = {name: fit["posterior"][name].values for name in prior}
    assert_chain_mean((theta["matrix"] ** 2).mean((2, 3)), 1.0, precision=0.05)
    for name, shape in ("no_variance", 2), ("no_mean", 1):
        assert_chain_mean(stats.invgamma.cdf(theta[name], shape), 0.5, precision=0.03)
    assert_chain_mean(theta["shifted"], 50.5, precision=0.04)
    grid = np.linspace(1, 10, 2000)
    weights = stats.gamma.pdf(grid, 2, 1, 0.5) * stats.norm.pdf(3, grid)
    last = fit["states"]["x"].values[..., -1]
    assert_chain_mean(last, np.average(grid, weights=weights), precision=0.04)


def test_a_mixture_prior_has_coordinates_for_all_its_components():
    parts = [dist.Uniform(0.0, 2.0), dist.Uniform(-1.0, 4.0)]
    bijector = support_bijector(dist.MixtureGeneral(dist.Categorical(jnp.ones(2) / 2), parts))
    np.testing.assert_allclose(bijector.transform(jnp.array([-30.0, 30.0])), [-1, 4], atol=1e-5)


@pytest.mark.parametrize("family", [dist.Multinomial, dist.DirichletMultinomial])
def test_a_state_that_splits_a_traced_total(family):
    """Five standard errors of the mean are 0.04."""

    def split(total):
        shares = jnp.array([0.6, 0.4])
        return family(total, shares) if family is dist.Multinomial else family(shares, total)

    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: split(5),
        lambda p, x, u: split(x[0]),
        lambda p, x, u: dist.Poisson(x[0] + 0.5),
    )
    y, grid = np.array([4, 1]), np.arange(6)
    law = stats.binom(grid[:, None], 0.6)
    law = law if family is dist.Multinomial else stats.betabinom(grid[:, None], 0.6, 0.4)
    transition = law.pmf(grid)
    exact, _ = forward_backward(
        transition[5], transition, stats.poisson.pmf(y[:, None], grid + 0.5)
    )
    assert filtered(model, y)[0][:, -1, 0].mean() == pytest.approx(exact[-1] @ grid, abs=0.04)


def test_a_batch_of_censored_intervals():
    """Each row says that x + noise is above 0, and that another such is between -1 and 1."""
    right = np.array([True, False])
    model = pgjax.StateSpaceModel(
        {},
        lambda p, u: dist.Normal(),
        lambda p, x, u: dist.Normal(),
        lambda p, x, u: dist.IntervalCensoredDistribution(dist.Normal(x), False, right),
    )
    target, x = model.condition(np.tile([[0.0, 0.0], [-1.0, 1.0]], (3, 1, 1))), np.arange(3.0)
    chances = (
        stats.norm.pdf(x) * stats.norm.sf(0, x) * np.diff(stats.norm.cdf([[-1], [1]], x), axis=0)
    )
    assert target.log_density({}, x) == pytest.approx(np.log(chances).sum(), rel=1e-5)


def test_a_state_that_either_stays_or_jumps_is_simulated():
    def transition(p, x, u):
        either = dist.Categorical(jnp.array([0.7, 0.3]))
        return dist.Mixture(either, [dist.Delta(x), dist.Delta(x + 1)])

    def sticky(p, x, u):
        either, parts = transition(p, x, u).mixing_distribution, [dist.Delta(x), dist.Normal(x)]
        return dist.MixtureGeneral(either, parts, support=dist.constraints.real)

    for step, has_density in (transition, True), (sticky, False):
        model = pgjax.StateSpaceModel(
            {}, lambda p, u: dist.Normal(), step, lambda p, x, u: dist.Normal(x)
        )
        layout = model.condition(np.zeros(3)).layout
        assert layout.is_simulator != has_density
        assert not layout.gaussian_size


def test_every_matrix_product_has_full_precision():
    matrix = np.tril(np.ones((6, 6), np.float32))
    model = pgjax.StateSpaceModel(
        {"a": dist.MatrixNormal(jnp.zeros((6, 6)), matrix, matrix)},
        lambda p, u: dist.LowRankMultivariateNormal(jnp.zeros(6), p["a"], jnp.ones(6)),
        lambda p, x, u: dist.Normal(p["a"] @ x),
        lambda p, x, u: dist.Normal(jax.jit(jnp.dot)(x, x)),
    )
    target = model.condition(np.zeros(3))
    theta, path = {"a": matrix}, np.zeros((3, 6), np.float32)
    state = jax.eval_shape(lambda: pgjax.init(KEY, target, theta, num_particles=4))

    def both(state):
        return pgjax.cpf_step(KEY, target, state), target.log_density(theta, path)

    equations = jaxprs.nested(jax.make_jaxpr(both)(state).eqns)
    found = [e.params["precision"] for e in equations if e.primitive.name == "dot_general"]
    assert len(found) >= 6
    assert set(found) == {(jax.lax.Precision.HIGHEST,) * 2}
