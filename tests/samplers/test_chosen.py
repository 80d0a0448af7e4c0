"""`sampler=` runs what the user picked or combined, and nothing else."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.infer import MCMC

import pgjax
from pgjax import samplers
from pgjax.samplers import ConditionalSMC, Cycle, Hamiltonian, Mix, Repeat
from tests import models
from tests.exact import assert_chain_gaussian
from tests.test_docs import ROOT, code_in

KEY = jax.random.key(0)


def sample(sampler, model=models.DRIFT, **options):
    return pgjax.sample(KEY, model, models.DRIFT_Y, sampler=sampler, progress=False, **options)


def assert_exact(drift, x):
    law = models.drift_posterior()
    assert_chain_gaussian(np.dstack([drift, x]), law.mean, law.covariance)


@pytest.mark.parametrize(
    ("sampler", "attrs"),
    [
        (
            Repeat(Mix([Hamiltonian(), ConditionalSMC(5, "ancestor")], [1, 2]), 6),
            {"method": "ancestor", "num_particles": 5, "repeats": 6, "moves": "hamiltonian"},
        ),
        pytest.param(samplers.TwistedSMC(), {"guide": 1}, marks=pytest.mark.slow),
        pytest.param(samplers.ParticleMarginal(20), {"num_particles": 20}, marks=pytest.mark.slow),
        pytest.param(samplers.TransportHamiltonian(), {"method": "joint"}, marks=pytest.mark.slow),
    ],
    ids=["combined", "twisted", "marginal", "transport"],
)
def test_a_given_sampler_runs(sampler, attrs):
    fit = sample(sampler)
    assert attrs.items() <= fit.attrs.items() and "you chose it" in fit.attrs["sampler"]
    assert_exact(fit.posterior["drift"], fit.states["x"])


def test_a_users_own_sampler_adapts_and_resumes(tmp_path, capsys):
    (code,), names = code_in(ROOT / "docs" / "architecture.md"), {"__name__": __name__}
    exec(code[: code.index("fit =")], names)
    sample(names["sampler"], num_samples=100, checkpoint=tmp_path)
    fit = sample(names["sampler"], num_samples=4000, checkpoint=tmp_path)
    xr.testing.assert_identical(fit, sample(names["sampler"], num_samples=4000))
    assert_exact(fit.posterior["drift"], fit.states["x"])
    assert abs(fit.sample_stats["accepted"].mean() - 0.44) < 0.05
    pgjax.print_summary(fit)
    sentence = "Ran RandomWalk, then an unguided sweep of 16 particles, because you chose it."
    assert sentence in capsys.readouterr().out
    with pytest.raises(ValueError, match="different sampler"):
        sample(Cycle([Hamiltonian(), ConditionalSMC()]), checkpoint=tmp_path)


@pytest.mark.slow
def test_a_given_sampler_runs_under_mcmc():
    kernel = pgjax.ParticleGibbs(models.DRIFT, sampler=Cycle([Hamiltonian(), ConditionalSMC()]))
    mcmc = MCMC(kernel, num_warmup=300, num_samples=2000, num_chains=4, chain_method="vectorized")
    mcmc.run(KEY, models.DRIFT_Y)
    assert_exact(*(mcmc.get_samples(True)[name] for name in ("drift", "x")))


SIMULATED = pgjax.StateSpaceModel(
    {"drift": dist.Normal()},
    lambda p, u: dist.Normal(),
    lambda p, x, u: x + p["drift"] + jax.random.normal(numpyro.prng_key()),
    lambda p, x, u: dist.Normal(x),
)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sample(ConditionalSMC()), r"never moves \['drift'\]"),
        (lambda: sample(ConditionalSMC), "no sampler"),
        (lambda: sample(Hamiltonian(), num_particles=8), "its own num_particles"),
        (lambda: sample(Hamiltonian(names=["drfit"])), "drfit"),
        (lambda: sample(samplers.Enumeration()), "discrete state"),
        (
            lambda: sample(Cycle([Hamiltonian(), ConditionalSMC(8, "trace")]), SIMULATED),
            "simulator",
        ),
        (lambda: Mix([Hamiltonian()], [0]), "positive weight"),
        (lambda: ConditionalSMC(1), "num_particles"),
    ],
)
def test_a_sampler_that_cannot_be_exact_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
