"""Loops are fused on a JAX that can do it, and give the same results on one that cannot."""

import sys

import jax
import numpy as np
import pytest

from pgjax._xla import fusion, loops

ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(autouse=True)
def first_use():
    fusion._binder.cache_clear()
    yield
    fusion._binder.cache_clear()


def is_fused():
    def total(row):
        return loops.scan(lambda total, x: (total + x, total), row[0], row[1:])[0]

    lowered = jax.jit(jax.vmap(total)).lower(ROWS)
    np.testing.assert_array_equal(lowered.compile()(ROWS), ROWS.sum(1))
    return "xla_cpu_small_call" in lowered.as_text()


def test_this_jax_fuses_loops(caplog):
    assert is_fused() == (jax.default_backend() == "cpu") and not caplog.records


@pytest.mark.parametrize("context", [jax.disable_jit, jax.ensure_compile_time_eval, jax.enable_x64])
def test_the_context_of_the_first_use_does_not_turn_fusion_off(context):
    with context(True) if context is jax.enable_x64 else context():
        assert fusion._binder() is not None


class Changed:
    def __call__(self, *args, **options):
        raise TypeError("changed")

    __setitem__ = __call__


@pytest.mark.parametrize("missing", [True, False], ids=["missing", "raises"])
@pytest.mark.parametrize(
    "name",
    [
        "jax.experimental.xla_metadata.set_xla_metadata",
        "jax.extend.core.Primitive",
        "jax.extend.core.jaxpr_as_fun",
        "jax.interpreters.batching.primitive_batchers",
        "jax.interpreters.mlir.lower_fun",
        "jax.interpreters.mlir.register_lowering",
        "jax.interpreters.partial_eval.dce_jaxpr",
        "jax.interpreters.partial_eval.dce_rules",
    ],
)
def test_a_loop_runs_unfused_without(name, missing, monkeypatch, caplog):
    import pgjax._xla.fusion_primitive as primitive

    monkeypatch.delitem(sys.modules, primitive.__name__)
    monkeypatch.delattr(primitive.__name__)
    if missing:
        monkeypatch.delattr(name)
    else:
        monkeypatch.setattr(name, Changed())
    assert not is_fused()
    assert caplog.text.count("more slowly") == 1
