"""An iteration leaves exact draws of an AR(3)'s path exact, whichever way it sweeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pgjax
from pgjax.samplers import Chain, ConditionalSMC, TwistedSMC, conditional_smc
from pgjax.smc.blocks import Blocks
from pgjax.translation.target import numpyro_target
from pgjax.twisting.twisted import TwistedSteps
from tests.exact import Mismatch, assert_gaussian
from tests.translation.scan_models import rolled
from tests.translation.test_scan_model import Y, rolled_posterior

# Blocks of four overhang the six times, and are longer than the memory of three.
PAIRED_BLOCKS = TwistedSMC(ConditionalSMC(6, "backward", "killing", 4))


def check(sampler):
    target = numpyro_target(functools.partial(rolled), (Y,), {})  # new, so that it is traced afresh
    tuning = pgjax.Anchor(jnp.zeros((6, 1)), jnp.zeros((6, 0, 1)), jnp.zeros(0)), None

    def moved(pair):
        def step(chain, key):
            return sampler.step(key, target, tuning, chain)[0], None

        chain = Chain({}, {"x": pair[1]})
        return jax.lax.scan(step, chain, jax.random.split(pair[0], 3))[0].path["x"]

    exact = rolled_posterior(Y)
    before = exact.draw(20_000)
    after = jax.lax.map(moved, (jax.random.split(jax.random.key(0), len(before)), before))
    assert (np.abs(after - before) > 1e-4).mean() > 0.5
    assert_gaussian(after, exact.mean, exact.covariance)


@pytest.fixture
def poor_guide(monkeypatch, own_code):
    """A Gaussian model's guide is exact and has even weights, which would hide most faults."""
    mean = TwistedSteps._mean
    monkeypatch.setattr(TwistedSteps, "_mean", lambda *args: 0.8 * mean(*args) + 0.2)


def test_paired_particles_in_blocks(poor_guide):
    check(PAIRED_BLOCKS)


def test_enough_particles_to_draw_noise_inside_the_loop():
    check(ConditionalSMC(160))


@pytest.mark.usefixtures("own_code")
def test_pairs_that_leave_out_the_reference_fail(poor_guide, monkeypatch):
    paired = conditional_smc.antithetic

    def without_reference(steps, noise):
        return paired(steps, jax.random.normal(jax.random.key(noise.sum().view("u4")), noise.shape))

    monkeypatch.setattr(conditional_smc, "antithetic", without_reference)
    with pytest.raises(Mismatch):
        check(PAIRED_BLOCKS)


@pytest.mark.usefixtures("own_code")
def test_blocks_that_look_one_step_ahead_fail(poor_guide, monkeypatch):
    build = Blocks.__init__

    def forgetful(self, steps, size):
        build(self, steps, size)
        self._memory = 1

    monkeypatch.setattr(Blocks, "__init__", forgetful)
    with pytest.raises(Mismatch):
        check(PAIRED_BLOCKS)
