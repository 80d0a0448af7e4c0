"""The folder of compiled code saves time, and costs nothing else."""

import gc
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from pgjax._xla import cache, compiler
from pgjax.smc.state import holding


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """As for a user who has no cache of their own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(cache._OWN_SETTINGS, "jax_persistent_cache_min_compile_time_secs", 0)
    theirs = jax.config.jax_compilation_cache_dir
    compilation_cache.set_cache_dir(None)
    compilation_cache.reset_cache()
    yield tmp_path / "pgjax"
    compilation_cache.set_cache_dir(theirs)
    compilation_cache.reset_cache()


def traces():
    """How often a new function with the same name is traced."""
    count = []

    @compiler.compiled("size")
    def system(path, size):
        count.append(None)
        return holding({"a": path.sum()}, path, np.zeros(3, int), size), None

    with cache.reusing():
        state, _ = system(np.arange(3.0), 2)
    assert state.theta["a"] == 3 and state.particles.shape == (3, 2)
    return len(count)


def test_it_is_private_and_leaves_jax_as_it_was(folder):
    before = {**jax.config.values}, gc.get_threshold()
    assert (traces(), traces()) == (1, 0)
    assert folder.stat().st_mode & 0o777 == 0o700
    assert ({**jax.config.values}, gc.get_threshold()) == before
    entries = set(folder.iterdir())
    jax.jit(lambda x: x**7)(2.0)
    assert set(folder.iterdir()) == entries


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:99] + b"x" + b[100:], lambda b: b""]
)
def test_a_damaged_entry_is_made_again(folder, damage):
    traces()
    for entry in folder.glob("*-cache"):
        entry.write_bytes(damage(entry.read_bytes()))
    assert (traces(), traces()) == (1, 0)


def test_another_cpu_has_entries_of_its_own(folder, monkeypatch):
    traces()
    monkeypatch.setattr(cache, "_processor", lambda: "other")
    assert traces() == 1


@pytest.mark.filterwarnings("error")
def test_a_shared_or_unusable_folder_is_left_alone(folder):
    folder.mkdir()
    folder.chmod(0o777)
    assert (traces(), traces()) == (1, 1) and not any(folder.iterdir())
    folder.rmdir()
    folder.touch()
    assert traces() == 1


def test_it_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 50_000)
    with cache.reusing():
        for k in range(20):
            cache.folder_in_use().put(f"entry-{k}", bytes(10_000))
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 51_000


def test_the_users_own_settings_decide(folder, tmp_path):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert (traces(), traces()) == (1, 1)
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.set_cache_dir(str(tmp_path / "theirs"))
    assert traces() == 1 and not folder.exists()


def test_a_loop_that_another_library_compiles_is_kept_and_nothing_after_it(folder):
    def step(x):
        return jax.vmap(cache.kept)(x[None]) ** 5

    before = {**jax.config.values}
    jax.jit(step)(np.float32(2))
    jax.jit(lambda x: x**6)(np.float32(2))
    assert [entry.name[:8] for entry in folder.glob("*-cache")] == ["jit_step"]
    assert {**jax.config.values} == before


SCRIPT = """
import jax, pgjax, sys
from tests import models
events = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, fun_name=None, **__: events.append(fun_name)
)
model = pgjax.models.count_regression(intercept=float(sys.argv[1]))
options = {"num_warmup": 0, "num_samples": 5, "guide": False, "progress": False}
fit = pgjax.sample(jax.random.key(0), model, models.HERD_Y, **options)
print(events.count("flat"), float(fit.states["x"].mean()))
"""


def test_a_new_process_traces_nothing_and_reads_its_own_numbers(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}

    def run(intercept, seed):
        own = env | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", SCRIPT, intercept]
        return map(float, subprocess.check_output(command, env=own).split())

    (first, mean), (second, lower) = run("0.1", "1"), run("3.0", "2")
    assert first > 0 == second and lower < mean - 0.5
