"""Checkpoints, Ctrl-C and the paths that are kept."""

import dataclasses
import io
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr

import pgjax
from pgjax.run import archive, checkpoint, store
from tests import models
from tests.exact import assert_chain_gaussian


def sample(seed=0, model=models.DRIFT, y=models.DRIFT_Y, **options):
    options = {"num_warmup": 200, "num_samples": 900, "num_chains": 2, "progress": False} | options
    return pgjax.sample(jax.random.key(seed), model, y, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def unbroken():
    return sample()


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_WRITES", 0.0)


@pytest.fixture
def folder(tmp_path, eager):
    sample(checkpoint=tmp_path / "run")
    return tmp_path / "run"


class Killed(BaseException):
    pass


def on_write(monkeypatch, number, error):
    """Raise `error` in each of these writes, with its last bytes unwritten."""
    sync, count = os.fsync, iter(range(10_000))

    def failing(file):
        if next(count) in number:
            os.ftruncate(file, os.fstat(file).st_size - 100)
            raise error
        sync(file)

    monkeypatch.setattr(archive.os, "fsync", failing)


@pytest.fixture
def no_journal(monkeypatch):
    monkeypatch.setattr(checkpoint.Journal, "_write", lambda _: None)


@pytest.mark.usefixtures("no_journal")
@pytest.mark.parametrize("write", range(13))
def test_a_run_resumes_from_before_any_write(write, tmp_path, unbroken, eager, monkeypatch):
    on_write(monkeypatch, [write], Killed())
    with pytest.raises(Killed):
        sample(checkpoint=tmp_path)
    xr.testing.assert_identical(sample(checkpoint=tmp_path), unbroken)
    assert contents(tmp_path).keys() == {"state.npz", "draws.log", "pgjax.lock"}


@pytest.mark.slow
def test_a_process_holds_its_folder_until_it_is_killed(tmp_path, unbroken):
    code = f"""if True:
        import time
        from tests.run.test_long_runs import archive, checkpoint, sample
        checkpoint.Journal._write = lambda _: None
        checkpoint.SECONDS_BETWEEN_WRITES, sync = 0.0, archive.os.fsync
        archive.os.fsync = lambda file: (time.sleep(0.3), sync(file))
        sample(checkpoint={str(tmp_path)!r})
    """

    def stored():
        state = tmp_path / "state.npz"
        return archive.read(state) if state.exists() else {}

    for reached in lambda: stored().get("run", {}).get("iteration"), lambda: stored()["draws"]:
        with subprocess.Popen([sys.executable, "-c", code]) as process:
            while not reached() and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            try:
                assert_refused(tmp_path, "in use by another run")
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
    assert 0 < archive.read(tmp_path / "state.npz")["draws"] < 900
    xr.testing.assert_identical(sample(checkpoint=tmp_path), unbroken)


def test_a_finished_run_is_extended_without_rewriting_its_draws(tmp_path, eager):
    options = {"thinning": 2, "keep_paths": 7}
    sample(num_samples=501, checkpoint=tmp_path, **options)
    before = (tmp_path / "draws.log").read_bytes()
    size = (tmp_path / "state.npz").stat().st_size
    extended, whole = sample(checkpoint=tmp_path, **options), sample(**options)
    xr.testing.assert_identical(extended.states, whole.states)
    xr.testing.assert_allclose(extended.state_summary.dataset, whole.state_summary.dataset)
    xr.testing.assert_identical(extended.sample_stats, whole.sample_stats)
    assert (tmp_path / "draws.log").read_bytes().startswith(before)
    assert (tmp_path / "state.npz").stat().st_size < size + 16


@pytest.mark.usefixtures("no_journal")
@pytest.mark.parametrize("writes", [range(10, 1000), [3], [10], [11]])
def test_a_failing_write_loses_nothing(writes, tmp_path, unbroken, eager, monkeypatch):
    on_write(monkeypatch, writes, OSError("No space left on device"))
    with pytest.warns(RuntimeWarning, match="could not be written.*No space"):
        xr.testing.assert_identical(sample(checkpoint=tmp_path), unbroken)
    monkeypatch.undo()
    assert not list(tmp_path.glob("*.partial"))
    xr.testing.assert_identical(sample(checkpoint=tmp_path), unbroken)


def assert_refused(folder, message, **options):
    before = contents(folder)
    with pytest.raises(ValueError, match=f"{message}.*untouched"):
        sample(checkpoint=folder, **options)
    assert contents(folder) == before


def test_another_run_is_refused(folder):
    prior = {"drift": dist.Normal(0.0, 1.05), "step_sd": 0.8}
    for message, options in {
        "different key": {"seed": 1},
        "different data": {"y": models.DRIFT_Y + np.eye(5)[2] / 1000},
        "different num_chains": {"num_chains": 3},
        "different guide": {"guide": False},
        "num_samples=900": {"num_samples": 100},
        "log density differs": {"model": dataclasses.replace(models.DRIFT, prior=prior)},
        "parameters or states differ": {
            "model": dataclasses.replace(models.DRIFT, prior=prior | {"spare": dist.Normal()})
        },
    }.items():
        assert_refused(folder, message, **options)


@pytest.mark.parametrize("name", ["state.npz", "draws.log"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "gone", "pickle"])
def test_a_damaged_checkpoint_is_refused(folder, name, damage):
    path = folder / name
    data = bytearray(path.read_bytes())
    data[400] ^= 1
    path.write_bytes(data if damage == "flipped" else data[: len(data) // 2])
    if damage == "gone":
        path.unlink()
    if damage == "pickle":
        np.savez(record := io.BytesIO(), header=np.array([{}], object))
        length = record.tell().to_bytes(8, "little") if name == "draws.log" else b""
        path.write_bytes(length + record.getvalue())
    assert_refused(folder, "(damaged|no state.npz)")


def test_draws_from_another_run_and_newer_formats_are_refused(folder, tmp_path):
    sample(seed=1, checkpoint=tmp_path / "other")
    shutil.copy(tmp_path / "other" / "draws.log", folder)
    assert_refused(folder, "belongs to another run")
    archive.write(folder / "state.npz", archive.read(folder / "state.npz") | {"pgjax_format": 99})
    assert_refused(folder, "format 99")


def test_a_folder_that_holds_something_else_is_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert_refused(tmp_path, "holds thesis.tex")


def test_a_foreign_state_file_is_refused(tmp_path):
    np.savez(tmp_path / "state.npz", weights=np.ones(3))
    assert_refused(tmp_path, "not pgjax's")


def test_a_second_thread_is_refused(tmp_path, unbroken, eager, monkeypatch):
    put, attempts = store.Store.put, []

    def intruded(self, start, groups):
        put(self, start, groups)
        if start == 640 and not attempts:
            attempts.append(start)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(assert_refused, tmp_path, "in use by another run").result()

    monkeypatch.setattr(store.Store, "put", intruded)
    for _ in range(2):
        xr.testing.assert_identical(sample(checkpoint=tmp_path), unbroken)
    assert attempts


def test_a_file_system_without_locks_still_holds_a_run(tmp_path, unbroken, monkeypatch):
    def unsupported(*_, **__):
        raise OSError("No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", unsupported)
    with pytest.warns(RuntimeWarning, match="cannot be locked"):
        xr.testing.assert_identical(sample(checkpoint=tmp_path), unbroken)


def test_ctrl_c_returns_the_draws_so_far(tmp_path, unbroken, monkeypatch):
    put = store.Store.put

    def interrupted(self, start, groups):
        put(self, start, groups)
        if start == 640:
            signal.default_int_handler(signal.SIGINT, None)

    monkeypatch.setattr(store.Store, "put", interrupted)
    with pytest.warns(UserWarning, match="incomplete, with 640 of 900"):
        fit = sample(checkpoint=tmp_path)
    monkeypatch.undo()
    assert not fit.attrs["complete"] and not fit.attrs["converged"]
    np.testing.assert_array_equal(fit.states["x"], unbroken.states["x"][:, :640])
    xr.testing.assert_identical(sample(checkpoint=tmp_path), unbroken)


def test_draws_that_cannot_fit_are_refused_at_once():
    with pytest.raises(MemoryError, match=r"8,0\d\d\.\d GB.*keep_paths"):
        sample(y=np.zeros(100_000), num_samples=10_000_000)


def test_a_checkpoint_of_format_1_opens_and_goes_on(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format_1") / "drift", tmp_path, dirs_exist_ok=True)
    stored = archive.read(tmp_path / "draws-000000000.npz")["groups"]
    assert_refused(tmp_path, "different key", seed=1)
    assert_refused(tmp_path, "more draws", num_samples=10)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        on_write(patch, [1], Killed())  # once its draws are copied to the log
        sample(num_samples=2000, checkpoint=tmp_path)
    fit = sample(num_samples=2000, checkpoint=tmp_path)
    assert contents(tmp_path).keys() == {"state.npz", "draws.log", "pgjax.lock"}
    xr.testing.assert_identical(sample(num_samples=2000, checkpoint=tmp_path), fit)
    np.testing.assert_array_equal(fit.states["x"][:, :20], stored["states"]["x"])
    law, draws = models.drift_posterior(), np.dstack([fit.posterior["drift"], fit.states["x"]])
    assert_chain_gaussian(draws, law.mean, law.covariance)


@pytest.mark.parametrize("keep_paths", [7, "summary"])
def test_some_paths_and_summaries_of_all(unbroken, keep_paths):
    fit, x = sample(keep_paths=keep_paths), unbroken.states["x"]
    xr.testing.assert_identical(fit.posterior, unbroken.posterior)
    xr.testing.assert_identical(fit.sample_stats, unbroken.sample_stats)
    expected = x.mean(["chain", "draw"]), x.std(["chain", "draw"])
    np.testing.assert_allclose(fit.state_summary["x"], expected, rtol=1e-4)
    if keep_paths == 7:
        xr.testing.assert_identical(fit.states["x"], x[:, ::7])
    else:
        assert "states" not in fit.children
