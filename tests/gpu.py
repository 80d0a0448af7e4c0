"""Running what a GPU would run, on a CPU."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from pgjax._xla import gpu_loops, jaxprs


def written_out(scan, body, operands):
    """The steps of a kernel's thread, in an ordinary loop."""
    constants, start, rows = jaxprs.scan_operands(scan, operands)

    def step(carry, row):
        made = iter(
            body([x for a in (*constants, *carry, *row) for x in jnp.ravel(a)], jnp.asarray)
        )
        results = [
            jnp.array([next(made) for _ in range(a.size)], a.dtype).reshape(a.shape)
            for a in scan.params["jaxpr"].out_avals
        ]
        return results[: len(start)], results[len(start) :]

    last, stacked = lax.scan(step, start, rows, scan.params["length"], scan.params["reverse"])
    return last + stacked


@contextlib.contextmanager
def as_on_a_gpu(launch=written_out):
    """Yields a mock that counts the loops given to `launch`."""
    from pgjax._xla import fusion_primitive  # some tests run where it cannot be imported

    def lower(rule):
        jax.clear_caches()
        mlir.register_lowering(fusion_primitive._one_kernel, mlir.lower_fun(rule), platform="cpu")

    counted = mock.Mock(side_effect=launch)
    with (
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(gpu_loops, "launcher", lambda: counted),
    ):
        lower(fusion_primitive._on_gpu)
        try:
            yield counted
        finally:
            lower(fusion_primitive._on_cpu)
