import itertools
import os
import subprocess
import sys

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, HMCGibbs, Predictive
from scipy import stats

import pgjax
from tests import models
from tests.exact import assert_chain_gaussian, assert_chain_mean, kalman_smoother
from tests.translation import scan_models
from tests.translation.test_scan_model import Y, rolled_posterior

KEY = jax.random.key(0)


def run(kernel, *args, extra_fields=(), **options):
    defaults = {"num_warmup": 300, "num_samples": 1000, "num_chains": 4, "progress_bar": False}
    mcmc = MCMC(kernel, **(defaults | {"chain_method": "sequential"} | options))
    mcmc.run(KEY, *args, extra_fields=extra_fields)
    return mcmc


def draws_of(model, *args, **options):
    return run(pgjax.ParticleGibbs(model), *args, **options).get_samples(group_by_chain=True)


def assert_inside_posterior(draws):
    """`inside` is a drift model whose first state has the mean `drift`."""
    system = models.linear(len(Y), 0.0, [[1, 0], [1, 0.5]], np.diag([0, 0.64]), [[0, 1]], 1.5**2)
    system.state_noise[0] = [[1, 1], [1, 1.64]]
    whole, kept = kalman_smoother(system, Y), np.r_[0, 1 : 2 * len(Y) : 2]
    joint = np.dstack([draws["drift"], draws["x"]])
    assert_chain_gaussian(joint, whole.mean[kept], whole.covariance[np.ix_(kept, kept)])


@pytest.fixture(scope="module")
def mcmc():
    kernel = pgjax.ParticleGibbs(scan_models.inside)
    return run(kernel, Y, num_samples=2000, thinning=2, extra_fields=("accept_prob",))


def test_an_ar1_and_its_deterministic_sites(mcmc):
    draws = mcmc.get_samples(group_by_chain=True)
    assert_inside_posterior(draws)
    scalar, path = (4, 1000), (4, 1000, len(Y))
    shapes = {"drift": scalar, "twice": scalar, "last": scalar, "x": path, "mean": path}
    assert {name: a.shape for name, a in draws.items()} == shapes
    np.testing.assert_array_equal(draws["last"], draws["x"][..., -1])
    np.testing.assert_array_equal(draws["twice"], 2 * draws["drift"])
    assert len(np.unique(draws["x"][:, 0, 0])) == 4


def test_numpyros_and_arvizs_tools_read_it(mcmc, capsys):
    mcmc.print_summary()
    printed = capsys.readouterr().out
    assert "drift" in printed and "twice" not in printed and "divergences: 0" in printed
    assert mcmc.get_extra_fields()["accept_prob"].mean() > 0.5
    predicted = Predictive(scan_models.inside, mcmc.get_samples(), return_sites=["mean"])(KEY, Y)
    np.testing.assert_allclose(predicted["mean"], mcmc.get_samples()["x"])
    converted = az.from_numpyro(mcmc)
    assert converted.posterior["x"].shape == (4, 1000, len(Y))
    np.testing.assert_allclose(converted.observed_data["y"], Y, rtol=1e-6)


def test_resuming_goes_on_from_the_last_state(mcmc):
    resumed = MCMC(
        mcmc.sampler,
        num_warmup=0,
        num_samples=1000,
        num_chains=4,
        progress_bar=False,
        chain_method="vectorized",
    )
    resumed.post_warmup_state = mcmc.last_state
    resumed.run(jax.random.key(1), Y)
    np.testing.assert_array_equal(resumed.last_state.i, mcmc.last_state.i + 1000)
    assert_inside_posterior(resumed.get_samples(group_by_chain=True))


def test_parallel_chains():
    code = """if True:
        import jax
        from tests.run.test_numpyro_kernel import *
        assert jax.local_device_count() == 4
        assert_inside_posterior(draws_of(scan_models.inside, Y, chain_method="parallel"))
    """
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, check=True
    )


def test_an_ar3_with_a_rolled_carry():
    exact = rolled_posterior(Y)
    assert_chain_gaussian(draws_of(scan_models.rolled, Y)["x"], exact.mean, exact.covariance)


def test_a_running_sum_through_sample(particles):
    fit = pgjax.sample(KEY, scan_models.running_sum, list(Y), progress=False)
    exact = kalman_smoother(models.linear(len(Y), 0.0, 1.0, 0.49, 1.0, 1.0), Y)
    assert fit.attrs["method"] == "backward"  # the sum is drawn in place of its innovation
    assert_chain_gaussian(fit.states["level"], exact.mean, exact.covariance)


def test_observations_after_the_scan():
    draws = draws_of(scan_models.afterwards, Y, chain_method="vectorized")
    system = models.linear(len(Y), 0.0, np.diag([1, 0.8]), np.diag([0, 1.0]), [[1, 1]], 1.0)
    system.state_noise[0] = np.diag([0.25, 4.0])
    whole, kept = kalman_smoother(system, Y), np.r_[0, 1 : 2 * len(Y) : 2]
    joint = np.dstack([draws["shift"], draws["path"]])
    assert_chain_gaussian(joint, whole.mean[kept], whole.covariance[np.ix_(kept, kept)])


def test_a_hidden_markov_model():
    likelihood = stats.norm.pdf(Y[:, None], scan_models.MEANS)
    table = models.finite(scan_models.MATRIX[0], scan_models.MATRIX, likelihood).posterior()
    paths = np.array(list(itertools.product(range(2), repeat=len(Y))))
    expected = np.einsum("p,ps,pt->st", table.ravel(), paths, paths)
    regimes = np.asarray(draws_of(scan_models.hidden_markov, Y)["regime"])
    assert_chain_mean(regimes[..., None] * regimes[..., None, :], expected, precision=0.02)


def with_nuts(name, *marks):
    return pytest.param(getattr(scan_models, name), id=name, marks=marks)


@pytest.mark.parametrize(
    "model",
    [
        with_nuts("conditioned", pytest.mark.slow),
        with_nuts("plates_masks_and_factors"),
        *(
            with_nuts(name, pytest.mark.slow)
            for name in "shifted_lags summed_factor reparameterised volatility predators".split()
        ),
    ],
)
def test_agreement_with_nuts(model):
    options = {"chain_method": "vectorized", "num_warmup": 1000, "num_samples": 3000}
    ours = draws_of(model, Y, **options)
    theirs = run(NUTS(model, target_accept_prob=0.95), Y, **options).get_samples(True)
    assert jax.tree.map(np.shape, ours) == jax.tree.map(np.shape, theirs)
    for name, draws in theirs.items():
        scores = [(a - draws.mean((0, 1))) / draws.std((0, 1)) for a in (ours[name], draws)]
        assert_chain_mean(scores[0] - scores[1], 0.0, precision=0.06)
        assert_chain_mean(np.abs(scores[0]) - np.abs(scores[1]), 0.0, precision=0.05)


def test_a_state_space_model():
    mcmc = run(
        pgjax.ParticleGibbs(models.DRIFT, guide=False), models.DRIFT_Y, chain_method="vectorized"
    )
    draws, exact = mcmc.get_samples(group_by_chain=True), models.drift_posterior()
    assert_chain_gaussian(np.dstack([draws["drift"], draws["x"]]), exact.mean, exact.covariance)
    assert az.from_numpyro(mcmc).posterior["x"].shape == (4, 1000, 5)


def test_the_path_update_serves_hmc_gibbs():
    gibbs_fn = pgjax.path_update(scan_models.inside, Y, num_particles=8)
    kernel = HMCGibbs(NUTS(scan_models.inside), gibbs_fn, gibbs_sites=["x"])
    draws = run(kernel, Y, num_chains=1, num_samples=8000).get_samples()
    assert_inside_posterior({name: a.reshape(4, -1, *a.shape[1:]) for name, a in draws.items()})


def test_an_unavailable_sweep_cannot_pass_for_a_draw():
    def model(y):
        count = numpyro.sample("count", dist.Normal())

        def step(x, y_t):
            x = numpyro.sample("x", dist.Bernoulli(0.5))
            numpyro.sample("y", dist.Normal(x, jnp.where(count > 5, -1.0, 1.0)), obs=y_t)
            return x, None

        scan(step, 0, y)

    def sometimes_impossible(key, theta, path, y):
        return {"count": 10.0 * jax.random.bernoulli(key, 0.2)}

    kernel = pgjax.ParticleGibbs(model, update=sometimes_impossible)
    mcmc = run(kernel, Y, num_warmup=0, num_samples=100, num_chains=1)
    draws, flagged = mcmc.get_samples(), mcmc.get_extra_fields()["diverging"]
    assert 5 < flagged.sum() < 40
    np.testing.assert_array_equal(np.isnan(draws["count"]), flagged)
    np.testing.assert_array_equal((draws["x"] < 0).all(1), flagged)


def test_data_that_need_64_bits_are_refused():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        draws_of(scan_models.inside, 4e6 + 0.01 * Y)


@pytest.mark.slow
def test_pilots_that_end_in_different_modes_are_reported_and_each_starts_a_chain():
    model = pgjax.StateSpaceModel(
        {"a": dist.Normal(0.0, 3.0)},
        lambda p, u: dist.Normal(0.0, 0.1),
        lambda p, x, u: dist.Normal(0.0, 0.1),
        lambda p, x, u: dist.Normal(jnp.abs(p["a"]) + x, 0.1),
    )
    mcmc = MCMC(
        pgjax.ParticleGibbs(model, guide=False),
        num_warmup=200,
        num_samples=5,
        num_chains=4,
        chain_method="sequential",
        progress_bar=False,
    )
    positive = set()
    with pytest.warns(pgjax.MixingWarning, match="Pilot chains"):
        for seed in range(4):
            mcmc.run(jax.random.key(seed), np.full(10, 3.0))
            positive.add(int((mcmc.get_samples(True)["a"][:, -1] > 0).sum()))
    assert len(positive) == 1 and positive < {1, 2, 3}, "each run has a chain from each pilot"
