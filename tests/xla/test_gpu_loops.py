"""A loop that is written out for a GPU's threads gives what the plain loop gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu

from benchmarks import gpu_checks, gpu_operations
from pgjax._xla import gpu_loops, jaxprs, scalars, threads
from pgjax._xla.fusion import one_kernel
from pgjax.numerics.categorical import cumulate
from tests.gpu import as_on_a_gpu

RNG = np.random.default_rng(0)
TABLES = RNG.normal(size=(3, 2, 4, 3, 4)).astype("f4")  # two axes of lanes, then time
INDICES = RNG.integers(-1, 5, (2, 4, 3), np.int32)
BODIES = {
    "moves": lambda a, i: jnp.concatenate([a.T[::-1, 1:], jnp.tile(a[:2, :1], (2, 2))[::2]]),
    "pieces": lambda a, i: jnp.stack([*jnp.unstack(a), jnp.pad(jnp.split(a[0], 2)[1], (1, 1))]),
    "reductions": lambda a, i: (a.sum(0), a.max(1), a.min(), a.prod(), (a > 0).any(0)),
    "rows": lambda a, i: (a[i[0]], a[i], a[:, i], a[i, i[::-1]]),
    "batched rows": lambda a, i: jax.vmap(lambda row, k: row[k])(a, i),
    "window": lambda a, i: lax.dynamic_slice(a, (i[0], i[1]), (2, 3)),
    "products": lambda a, i: (a @ a.T, jnp.einsum("ij,ik->ikj", a, a), a[0] @ a[1]),
    "branches": lambda a, i: lax.switch(i[0], [jnp.sin, jnp.exp, jax.nn.relu], a),
    "selects": lambda a, i: (jnp.clip(a, -0.5, jnp.arange(4.0)), lax.select_n(i > 1, i, -i)),
    "inner loop": lambda a, i: lax.scan(lambda c, r: (0.5 * c + r, c), a[0], a, reverse=True),
    "inner kernel": lambda a, i: jax.vmap(lambda r: one_kernel(jnp.tanh, r))(a),
    "nothing": lambda a, i: (a[:0], i[0] > 0),
}


def looped(body, wrap=one_kernel, reverse=False):
    def loop(tables, indices):
        def step(carry, row):
            return (0.5 * carry[0] + row[0], ~carry[1]), (body(carry[0] + row[0], row[1]), carry[1])

        return lax.scan(step, (tables[0], indices[0] > 0), (tables, indices), reverse=reverse)

    return jax.jit(jax.vmap(jax.vmap(lambda *given: wrap(loop, *given)), (0, None)))


def assert_as_plain(body, reverse=False, wrap=one_kernel):
    found = looped(body, wrap, reverse)(TABLES, INDICES)
    right = looped(body, lambda loop, *given: loop(*given), reverse)(TABLES, INDICES)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 1e-5, 1e-5), found, right)


@pytest.mark.parametrize("name", BODIES)
def test_operations_on_arrays(name):
    with as_on_a_gpu() as launches:
        assert_as_plain(BODIES[name])
    assert launches.call_count == 1


def test_operations_on_numbers_and_a_wrong_one(dtype, monkeypatch):
    types = "bool", "int32", "uint32", np.dtype(dtype).name
    with as_on_a_gpu() as launches:
        assert not gpu_operations.mismatches(types)
        monkeypatch.setitem(scalars.OPERATIONS, "log1p", lambda x: lax.log(1 + x))
        assert len(gpu_operations.mismatches(types[-1:])) == 1
    assert launches.call_count == 5


@pytest.mark.parametrize(
    "body",
    [
        lambda a, i: jnp.sort(a),
        lambda a, i: i // 2,
        lambda a, i: jnp.sin(a[0, 0] + jnp.arange(9e3)),
    ],
    ids=["unknown", "integer division", "large"],
)
def test_other_loops_run_as_they_were_written(body):
    with as_on_a_gpu() as launches:
        assert_as_plain(body)
    assert not launches.called


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="it has no interpreter for Mosaic GPU")
@pytest.mark.parametrize("reverse", [False, True])
def test_the_kernel_itself_in_jaxs_interpreter(reverse):
    def interpreted(loop, *given):
        def launch(equation, values):
            if jaxprs.is_scan(equation):
                operands = [jaxprs.read(values, atom) for atom in equation.invars]
                return threads.threaded(
                    equation, scalars.Scalars(equation.params["jaxpr"]), operands
                )

        graph = jaxprs.trace(loop, *given)
        return graph.result(jaxprs.run(graph.equations, graph.bound(*given), launch))

    with mosaic_gpu.force_gpu_interpret_mode():
        assert_as_plain(BODIES["nothing"], reverse, interpreted)


def test_the_kernel_lowers_for_cuda():
    with as_on_a_gpu(threads.threaded):
        traced = looped(BODIES["branches"]).trace(TABLES, INDICES)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text and "stablehlo.while" not in text


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU can run the kernel")
def test_a_device_that_cannot_run_kernels_is_reported(caplog):
    assert gpu_loops.launcher.__wrapped__() is None and "more slowly" in caplog.text


def test_sums_in_parallel_never_fall_and_are_flat_across_zeros():
    with as_on_a_gpu():
        for size in 5, 17, 64, 65, 1024, 5000:
            weights = np.exp(RNG.normal(0, 6, (200, size))) * (RNG.random((200, size)) > 0.5)
            totals = np.asarray(jax.jit(jax.vmap(cumulate))(weights.astype("f4")))
            np.testing.assert_allclose(totals, weights.cumsum(1), rtol=1e-5)
            steps = np.diff(totals, prepend=0)
            assert (steps >= 0).all() and (steps[weights == 0] == 0).all()


@pytest.mark.parametrize(
    ("resampling", "size", "kernels"), [("killing", 4, 2), ("systematic", 80, 0)]
)
def test_the_sweep_has_the_enumerated_law(resampling, size, kernels):
    with as_on_a_gpu() as launches:
        assert gpu_checks.kernel("backward", resampling, size, 2048).passed
    assert launches.call_count == kernels
