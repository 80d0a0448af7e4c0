"""`python -m benchmarks gpu` runs with few packages, and fails when it should."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import arviz as az
import numpy as np
import pytest

from benchmarks import gpu, gpu_checks, mixing, waves

pytestmark = pytest.mark.slow
ABSENT = "arviz matplotlib pytest statsmodels filelock h5netcdf tests".split()


def test_every_part_runs_without_the_optional_packages():
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT}));"
        "runpy.run_module('benchmarks', run_name='__main__')"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, "gpu", "--tiny"],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout.lower()
    assert result.stdout.count("| passed |") == len(gpu.exactness(tiny=True).rows)
    for make in gpu.PARTS.values():
        assert all(f"| {row.name} |" in result.stdout for row in make(tiny=True).rows)


def wrong():
    return lambda: ("FAILED", False)


def too_large():
    raise MemoryError


def broken():
    return lambda: 1 / 0


@pytest.mark.parametrize(
    ("required", "ready", "budget", "status", "says"),
    [
        (True, wrong, 600, 1, "| row | FAILED |"),
        (True, wrong, 0, 1, "lack of time"),
        (True, too_large, 600, 1, "does not fit"),
        (False, partial(time.sleep, 60), 2, 0, "lack of time"),
        (False, too_large, 600, 0, "does not fit"),
        (False, broken, 600, 1, "FAILED with ZeroDivisionError"),
        (False, partial(os._exit, 1), 600, 1, "FAILED with a crash"),
    ],
)
def test_only_timings_may_be_skipped(required, ready, budget, status, says, capsys):
    table = waves.Table("", "", [waves.Row("row", ready)], required)
    assert waves.run_tables([table], budget, 2) == status
    assert says in capsys.readouterr().out


def test_the_matrix_check_would_see_tf32():
    known, rng = gpu_checks.matrix_product(), np.random.default_rng(0)
    matrix = np.asarray(known.model.transition({}, np.eye(8), None).loc)
    rounded = matrix.astype(np.float16).astype(float)  # as many bits as TF32
    for used, right in (matrix, True), (rounded, False):
        _, mean, variance = gpu_checks._smoothed(np.full(8, 100.0), used, 0.05, 0.1, known.y)
        draws = rng.normal(mean, np.sqrt(variance), (4, 1000, len(mean)))
        assert gpu_checks.judge_moments(draws, known).passed == right


def test_frequencies_that_are_a_little_off_fail():
    paths = np.random.default_rng(0).choice(2, (2**16, 1), p=[0.3, 0.7])
    assert gpu_checks.judge_frequencies(paths, np.array([0.3, 0.7])).passed
    assert not gpu_checks.judge_frequencies(paths, np.array([0.32, 0.68])).passed


@pytest.mark.parametrize("phi", [-0.3, 0.0, 0.5, 0.9])
def test_ess_and_r_hat_are_those_of_arviz(phi):
    rng = np.random.default_rng(0)
    draws = np.exp([gpu.problems.simulated_ar1(rng, phi, 1.0, 1000) for _ in range(4)])
    summary = mixing.summarise({"a": draws})
    assert summary.ess[0] == pytest.approx(float(az.ess(draws)), rel=0.015)
    assert summary.r_hat == pytest.approx(float(az.rhat(draws)), abs=1e-4)
