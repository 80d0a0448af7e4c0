import gc
import os
import shutil
import tempfile

import jax
import matplotlib
import numpy as np
import pytest
from hypothesis import settings

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


def pytest_configure(config):
    """Most of the time goes on compiling, so workers and their subprocesses share the results."""
    gc.set_threshold(50_000, 20, 20)  # tracing makes many objects
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.02"
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True, scope="module")
def _compiled_code_is_released():
    """Each executable maps memory, and Linux allows a process only so many maps."""
    yield
    jax.clear_caches()


@pytest.fixture
def particles(monkeypatch):
    """Exact answers come from linear models, which would otherwise never reach the particles."""
    from pgjax.adaptation.policy import Policy

    for rule in "_linear", "_partly_linear", "_independent", "_linear_state":
        monkeypatch.setattr(Policy, rule, lambda *_: None)


@pytest.fixture
def own_code(monkeypatch, request):
    """Models that compute the same share compiled code, which a test that alters pgjax must not."""
    from pgjax.model import identity, target

    def fingerprint(*given, owner, shared=identity.fingerprint):
        return f"{shared(*given, owner=owner)} {request.node.nodeid} {id(owner)}"

    monkeypatch.setattr(identity, "fingerprint", fingerprint)
    monkeypatch.setattr(target, "check_unchanged", lambda *_: None)


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Run a test in each of JAX's precisions."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param
