"""Threads, devices and hosts give the same posterior, and the iteration lowers for a GPU."""

import dataclasses
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pgjax
from pgjax import samplers
from pgjax._xla.compiler import sharded
from pgjax.adaptation.search import Mode
from pgjax.run import archive, devices, group
from pgjax.run.problem import pose
from pgjax.samplers.protocol import Start, by_chain
from pgjax.twisting.anchor import still_anchor
from tests import models
from tests.exact import assert_chain_gaussian, kalman_smoother
from tests.gpu import as_on_a_gpu


def sample(**options):
    options = {"num_chains": 5, "num_warmup": 100, "progress": False} | options
    return pgjax.sample(jax.random.key(0), models.DRIFT, models.DRIFT_Y, **options)


def assert_exact(fit):
    draws, law = np.dstack([fit.posterior["drift"], fit.states["x"]]), models.drift_posterior()
    assert_chain_gaussian(draws, law.mean, law.covariance)
    assert len(np.unique(draws[:, -1, 0])) == len(draws)


def python(code, *, before="", **environment):
    code = f"import jax\n{before}\nfrom tests.run.test_layouts import *\n{code}"
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ | environment)


def test_threads_change_no_draw(monkeypatch):
    fits = []
    for count in 1, 3:
        monkeypatch.setattr(devices, "cores", lambda count=count: count)
        fits.append(sample())
    assert_exact(fits[1])
    np.testing.assert_array_equal(fits[0].states["x"], fits[1].states["x"])


def test_many_chains_pool_a_short_warm_up():
    fit = sample(num_chains=128, num_warmup=None, num_samples=100)
    assert fit.attrs["num_warmup"] == 30
    assert_exact(fit)


@pytest.mark.parametrize("route", ["particles", pytest.param("", marks=pytest.mark.slow)])
def test_all_chains_and_thousands_of_lanes_in_one_program_as_on_a_gpu(route, request):
    if route:
        request.getfixturevalue(route)
    with as_on_a_gpu() as launches:
        fit = sample()
    assert launches.called
    assert "2048 in a pass" in fit.attrs["sampler"]
    assert_exact(fit)


def test_five_chains_on_three_devices_extend_a_checkpoint_from_one(tmp_path):
    start = sample(num_samples=200, checkpoint=tmp_path)
    code = f"assert jax.device_count() == 3; assert_exact(sample(checkpoint={str(tmp_path)!r}))"
    assert python(code, JAX_NUM_CPU_DEVICES="3").wait() == 0
    whole = sample(checkpoint=tmp_path)
    np.testing.assert_array_equal(whole.states["x"][:, :200], start.states["x"])
    assert_exact(whole)


def check_empty_arrays_under_shard_map():
    closed_over = np.zeros((0, 2), "f4"), jnp.zeros((2, 0))

    def grow(state):
        x, own, shared = state
        x = x + 1 + jax.jit(lambda own: own.sum() + (closed_over[1] @ closed_over[0]).sum())(own)
        return x + shared.sum() + closed_over[0].sum(), 2 * own, 2 * shared

    def local(x, empty):
        start = x, empty["own"], empty["shared"]
        x, own, shared = jax.lax.while_loop(lambda state: state[0].max() < 3, grow, start)
        return (x, own, empty["own"], empty["keys"]), shared[:, None] + x

    split, mesh = jax.P("chains"), devices.local_mesh()
    empty = {"own": np.zeros((6, 0), "i4"), "shared": np.zeros(0, "f4")}
    empty["keys"] = jax.random.split(jax.random.key(0), (6, 0))
    arguments = split, {"own": split, "shared": jax.P(), "keys": split}
    run = sharded(local, mesh, arguments, (split, jax.P(None, "chains")))
    (x, *others), by_row = jax.jit(run)(np.arange(6, dtype="f4"), empty)
    np.testing.assert_array_equal(x, [2, 3, 2, 3, 4, 5])
    assert [a.shape for a in others] == [(6, 0)] * 3 and by_row.shape == (0, 6)


def check_a_model_without_parameters():
    system, y = models.linear(5, 0.2, 0.5, 0.64, 1.0, 2.25), models.DRIFT_Y
    options = {"inputs": system._asdict(), "num_warmup": 100, "progress": False}
    fit, law = (
        pgjax.sample(jax.random.key(0), models.SCALAR, y, **options),
        kalman_smoother(system, y),
    )
    assert_chain_gaussian(fit.states["x"], law.mean, law.covariance)


def test_empty_arrays_and_a_model_without_parameters_on_three_devices():
    code = "check_empty_arrays_under_shard_map(); check_a_model_without_parameters()"
    assert python(code, JAX_NUM_CPU_DEVICES="3").wait() == 0


def two_hosts(code):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = "coordinator_bind_address={0!r}, heartbeat_timeout_seconds=10"
    start = "jax.distributed.initialize({0!r}, 2, {1}, " + options + ")"
    return [python(code, before=start.format(address, rank)) for rank in range(2)]


@pytest.mark.slow
def test_two_hosts_resume_after_one_is_killed(tmp_path):
    call = f"sample(checkpoint={str(tmp_path)!r}, num_samples={{}})"
    hosts, state = two_hosts(call.format(10**6)), tmp_path / "state.npz"
    try:
        while not (state.exists() and archive.read(state)["draws"]) and hosts[0].poll() is None:
            time.sleep(0.05)
        hosts[1].kill()
        assert hosts[0].wait(120) != 0 and hosts[1].wait() == -signal.SIGKILL
        stored = archive.read(tmp_path / "state.npz")["draws"]
        call = call.format(stored + 1000)
        hosts = two_hosts(f"assert_exact({call})")
        assert [host.wait(120) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    resumed = sample(checkpoint=tmp_path, num_samples=stored + 1000)
    unbroken = sample(num_samples=stored + 1000)
    assert stored > 0
    np.testing.assert_allclose(
        resumed.states["x"][:, :100], unbroken.states["x"][:, :100], atol=1e-3
    )
    assert_exact(resumed)


COUNTS = [1, 3, 8, 5]


TWISTED = samplers.TwistedSMC(samplers.ConditionalSMC(8, stride=2), num_tries=32)
BOTH = [samplers.Hamiltonian(), samplers.Mix([TWISTED, samplers.ConditionalSMC()])]


@pytest.mark.parametrize(
    ("model", "parts"),
    [
        (pgjax.models.stochastic_volatility(), BOTH),
        (pgjax.models.sir(50, steps=2), [samplers.ParticleMarginal(64)]),
        (pgjax.models.markov_switching_ar(COUNTS, order=1), [samplers.Enumeration(num_tries=32)]),
        (pgjax.models.stochastic_volatility(), [samplers.TransportHamiltonian()]),
        (
            pgjax.models.stochastic_volatility(),
            [samplers.TwistedMarginal(num_tries=2048, num_draws=3)],
        ),
    ],
    ids=["guided and plain", "marginal", "enumeration", "joint", "batch"],
)
@pytest.mark.usefixtures("own_code")
def test_the_iteration_lowers_for_cuda_without_callbacks(model, parts, monkeypatch):
    target, sampler = pose(dataclasses.replace(model), COUNTS).build(), samplers.Cycle(parts)
    theta = target.layout.blank_theta()
    z = np.zeros(len(pgjax.unconstrained(target, theta)), "f4")
    state = jax.tree.map(lambda a: np.stack([a] * 1024), (theta, target.blank_path(), z))
    modes = [Mode(z, np.eye(len(z)), None, 0.0, theta)]
    start = Start(*state, 1 + z, modes, still_anchor(np.zeros((4, 1), "f4"), z))
    tuning = sampler.start(jax.random.key(0), dataclasses.replace(model).condition(COUNTS), start)
    tuning, chains = jax.device_put(tuning), (samplers.Chain(*state[:2]), by_chain(tuning))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def chunk(key, chains, schedule):
        ids = np.arange(1024, dtype=np.int32)
        made = group.run_group(key, ids, target, tuning, chains, schedule, sampler, 3)
        return jax.tree.leaves(made)

    leaves, structure = jax.tree.flatten(chains)
    flat = jax.jit(lambda key, leaves, schedule: chunk(key, structure.unflatten(leaves), schedule))
    exported = jax.export.export(flat, platforms=["cuda"])(
        jax.random.key(0), leaves, np.ones(5, "i4")
    )
    text = "\n".join(line for line in exported.mlir_module().splitlines() if "#loc" not in line[:4])
    assert "stablehlo.while" in text
    assert not any(word in text for word in ("callback", "xla_cpu", "lapack", "infeed", "outfeed"))
