"""What would not fit is refused before it is built, whichever limit binds."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import pgjax
from pgjax.run import memory, store
from pgjax.run.problem import pose
from pgjax.structure.finite import lattice_of
from tests import models
from tests.run.test_long_runs import sample

V1 = "30 25 0:26 {} /sys/fs/cgroup/memory rw,nosuid shared:9 - cgroup cgroup rw,memory\n"
V2 = "31 25 0:27 {} /sys/fs/cgroup rw,nosuid - cgroup2 cgroup2 rw,nsdelegate\n"
UNLIMITED = 9223372036854771712
LAYOUTS = {
    "container, v2": ("0::/\n", V2.format("/"), {"memory.max": 5000}),
    "Slurm, v2": (
        "0::/slurm/job_7/step_0/task_0\n",
        V2.format("/"),
        {
            "slurm/memory.max": 9000,
            "slurm/job_7/memory.max": 5000,
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_8/memory.max": 10,
        },
    ),
    "Slurm, v1 beside v2": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/\n",
        V2.format("/").replace("cgroup rw", "cgroup/unified rw") + V1.format("/"),
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/other/memory.limit_in_bytes": 10,
            "memory/slurm/job_7/memory.limit_in_bytes": 5000,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED,
        },
    ),
    "a job in a container, v1": (
        "4:memory:/docker/a b/job\n",
        V1.format(r"/docker/a\040b"),
        {"memory/memory.limit_in_bytes": 9000, "memory/job/memory.limit_in_bytes": 5000},
    ),
    "a hidden ancestor, v1 with two controllers": (
        "4:cpu,memory:/pod/box\n",
        V1.format("/pod/box").replace("rw,memory", "rw,cpu,memory"),
        {"memory/memory.stat": "cache 1\nhierarchical_memory_limit 5000"},
    ),
    "outside the namespace, v2": ("0::/../x\n", V2.format("/ns"), {"memory.max": 5000}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_cgroup_binds(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    assert memory.host_memory() > 1e8
    groups, mounts, limits = LAYOUTS[layout]
    files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in limits.items()}
    for name, text in (files | {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.host_memory() == 5000
    with pytest.raises(MemoryError):
        sample()


@pytest.fixture
def gpus(monkeypatch):
    """Pretend to have `count` GPUs with so many `gigabytes` each."""

    def install(count, gigabytes):
        device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": int(gigabytes * 1e9)})
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(jax, "local_devices", lambda: [device] * count)
        monkeypatch.setattr(jax, "local_device_count", lambda: count)

    return install


@pytest.mark.parametrize("num_particles", [None, 8])
def test_all_chains_of_a_gpu_count_against_its_memory(num_particles, gpus):
    y = np.zeros(1000)
    target = pose(models.DRIFT, y).build()
    gpus(1, 1)
    with pytest.raises(MemoryError, match=r"1\.0 GB of memory on each device.*4,000 run at once"):
        sample(y=y, num_chains=4000, num_samples=1, num_particles=num_particles)
    gpus(4, 1)
    store.check_particles(target, 8, 4000)
    gpus(1, 10_000)  # more than the host has
    store.check_particles(target, 8, 10**7)


def test_the_particles_that_warm_up_chooses_count_too(gpus):
    target = pose(models.DRIFT, np.zeros(1000)).build()
    gpus(1, 1)
    store.check_particles(target, pgjax.samplers.ConditionalSMC().width(target), 100)
    with pytest.raises(MemoryError, match="lower num_chains"):
        store.check_particles(target, pgjax.samplers.ParticleMarginal().width(target), 100)


def under_a_cap():
    import resource

    sample_counts = dict(num_chains=1, num_warmup=0, num_samples=4)
    jax.numpy.ones(1).block_until_ready()
    with open("/proc/self/statm") as file:
        cap = int(file.read().split()[0]) * resource.getpagesize() + 4 * 10**9
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    assert memory.host_memory() <= 4 * 10**9

    epidemic = pgjax.models.sir(1_400_000_000, 1000, beta=0.5, gamma=0.2, rho=0.8)
    fit = sample(model=epidemic, y=[1050, 1300, 1600, 2000], **sample_counts)
    assert (fit.states["S"] + fit.states["I"] <= 1_400_000_000).all()
    epidemic = pgjax.models.sir(8_000_000_000, 1000, beta=0.5, gamma=0.2, rho=0.8)
    world = sample(model=epidemic, y=[1050, 1300, 1600, 2000], **sample_counts)
    np.testing.assert_array_equal(
        world.states["S"][..., 0] + world.states["cases"][..., 0], 7_999_999_000
    )
    for call in (
        lambda key: pgjax.simulate(key, models.DRIFT, 10**12),
        lambda key: pgjax.simulate(key, models.DRIFT, [0.0], theta={"drift": 0}, num_draws=10**11),
        lambda key: pgjax.forecast(key, epidemic, world, 10**11),
        lambda key: pgjax.particle_filter(key, epidemic, [1050], {}, num_particles=10**9),
    ):
        with pytest.raises(MemoryError, match="would take"):
            call(jax.random.key(0))
    wide = pgjax.StateSpaceModel(
        prior={},
        initial=lambda p, u: dist.Binomial(10**9, np.full(10**5, 0.5)),
        transition=lambda p, x, u: dist.Binomial(10**9, np.full(10**5, 0.5)),
        observation=lambda p, x, u: dist.Normal(x[0]),
    )
    assert lattice_of(pose(wide, [0.0, 0.0], reduce=False).build()) is None

    for options in (
        {"num_samples": 10**8},
        {"num_samples": 10**15},
        {"num_chains": 10**12},
        {"num_chains": 10**5, "num_samples": 1, "keep_paths": "summary", "y": np.zeros(10**4)},
        {"num_particles": 10**8},
    ):
        with pytest.raises(MemoryError, match="would take"):
            sample(**options)
    for options in (
        {"num_particles": 10**12},
        {"num_warmup": 10**12},
        {"num_samples": 10**12, "thinning": 10**11},
    ):
        with pytest.raises(ValueError, match="pass the limit"):
            sample(**options)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_no_check_builds_what_it_checks():
    code = "from tests.run.test_memory import under_a_cap; under_a_cap()"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
