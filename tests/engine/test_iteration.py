"""An iteration leaves exact draws of an AR(3)'s path exact, whichever way it sweeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pgjax
from pgjax.engine.iteration import iterate
from pgjax.engine.plan import Chain, Plan, Sweep, Tuning
from pgjax.frontends.scan_model import scan_target
from pgjax.moves.hamiltonian import Metric
from pgjax.targets.blocks import Blocks
from pgjax.targets.guided import GuidedSteps
from pgjax.targets.mirrored import Mirrored
from tests.exact import Mismatch, assert_gaussian
from tests.frontends.scan_models import rolled
from tests.frontends.test_scan_model import Y, rolled_posterior

# Blocks of four overhang the six times, and are longer than the memory of three.
PAIRED_BLOCKS = Plan("backward", None, Sweep(6, "killing", 4))


def check(plan):
    target = scan_target(functools.partial(rolled), (Y,), {})  # new, so that it is traced afresh
    tuning = Tuning(pgjax.Anchor(jnp.zeros((6, 1)), jnp.zeros((6, 0, 1)), jnp.zeros(0)))

    def moved(pair):
        def step(chain, key):
            return iterate(key, target, plan, tuning, chain, False)[0], None

        chain = Chain({}, {"x": pair[1]}, Metric(*jnp.zeros(4)))
        return jax.lax.scan(step, chain, jax.random.split(pair[0], 3))[0].path["x"]

    exact = rolled_posterior(Y)
    before = exact.draw(20_000)
    after = jax.lax.map(moved, (jax.random.split(jax.random.key(0), len(before)), before))
    assert (np.abs(after - before) > 1e-4).mean() > 0.5
    assert_gaussian(after, exact.mean, exact.covariance)


@pytest.fixture
def poor_guide(monkeypatch):
    """A Gaussian model's guide is exact and has even weights, which would hide most faults."""
    mean = GuidedSteps._mean
    monkeypatch.setattr(GuidedSteps, "_mean", lambda *args: 0.8 * mean(*args) + 0.2)


def test_paired_particles_in_blocks(poor_guide):
    check(PAIRED_BLOCKS)


def test_enough_particles_to_draw_noise_inside_the_loop():
    check(Plan("backward", Sweep(160, "multinomial")))


def test_pairs_that_leave_out_the_reference_fail(poor_guide, monkeypatch):
    def without_reference(self, source, shape):
        half = self._steps.noise(source, (shape[0], shape[1] // 2))
        return jnp.concatenate([half, -half], axis=1)

    monkeypatch.setattr(Mirrored, "noise", without_reference)
    with pytest.raises(Mismatch):
        check(PAIRED_BLOCKS)


def test_blocks_that_look_one_step_ahead_fail(poor_guide, monkeypatch):
    build = Blocks.__init__
    monkeypatch.setattr(
        Blocks, "__init__", lambda self, steps, size, _: build(self, steps, size, 1)
    )
    with pytest.raises(Mismatch):
        check(PAIRED_BLOCKS)
