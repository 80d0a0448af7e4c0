"""A JAX without the compiler options or the fusion primitive samples the same posterior."""

import subprocess
import sys

import jax
import pytest

from pgjax._xla import compiler


@pytest.fixture
def first_call():
    compiler._cpu_options.cache_clear()
    yield
    compiler._cpu_options.cache_clear()


def test_this_jaxlib_accepts_every_option(first_call, caplog):
    assert compiler._cpu_options() == compiler._CPU_OPTIONS and not caplog.records


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the options are for a CPU")
@pytest.mark.parametrize("name", ["xla_cpu_dropped", "xla_cpu_scheduler_type"])
def test_only_a_rejected_name_or_value_is_left_out(name, first_call, monkeypatch, caplog):
    monkeypatch.setitem(compiler._CPU_OPTIONS, name, "DROPPED")
    assert compiler.compiled()(lambda x: x + 1)(1) == 2
    assert compiler._CPU_OPTIONS.keys() - compiler._cpu_options().keys() == {name}
    assert name in caplog.text


# Each option is renamed on its way to the compiler, which rejects it as it would a dropped one.
WITHOUT_BOTH = """
import sys
import jax
from jax.interpreters import batching, partial_eval

def renaming(*args, compiler_options=None, jit=jax.jit, **rest):
    options = {f"{name}_dropped": value for name, value in (compiler_options or {}).items()}
    return jit(*args, compiler_options=options, **rest)

jax.jit = renaming
sys.modules["jax.experimental.xla_metadata"] = None
del batching.primitive_batchers, partial_eval.dce_rules

from pgjax._xla import compiler
from pgjax._xla import fusion
from tests.run.test_layouts import assert_exact, sample

assert_exact(sample())
assert_exact(sample(guide=False))
assert fusion._binder() is None and compiler._cpu_options() == {}
"""


def test_a_fit_without_the_options_and_the_primitive():
    done = subprocess.run([sys.executable, "-c", WITHOUT_BOTH], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("more slowly") == 2
