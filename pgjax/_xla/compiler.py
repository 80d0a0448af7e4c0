"""Compiling the outermost functions."""

import functools
import inspect
import logging
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pgjax._xla import jaxprs
from pgjax._xla.exports import remembered
from pgjax._xla.machine import on_cpu
from pgjax.trees import Tree

KEPT = 24  # compiled functions, of which a fit has four to ten
_lock = threading.Lock()
# These apply to one function at a time, never to the process.
_CPU_OPTIONS = {
    # The first splits short sums into slow windows, and the second short loops among threads.
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
    "xla_backend_optimization_level": 2,  # level 3 unrolls short loops instead of vectorising them
    # Except for matrix products, library calls cost more than these small sums.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # Chains already fill the cores, so running one chain's operations side by side only costs.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,
}


def compiled(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit` with `static` arguments, tuned for the backend. Only the latest are kept."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        names = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            given = dict(zip(names, args, strict=True))
            fixed = {name: given.pop(name) for name in static}
            leaves, structure = jax.tree.flatten(given)
            types = tuple(
                (leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else type(leaf)
                for leaf in leaves
            )
            use = function, (*fixed.items(),), structure, types, jax.config.read("jax_enable_x64")
            with _lock:
                if not (slot := _slot(use)):
                    slot.append(_jitted(function, fixed, given))
            return slot[0](given)

        return call

    return decorate


@functools.lru_cache(maxsize=KEPT)
def _slot(use: Any) -> list[Callable[..., Any]]:
    """JAX keeps compiled code as long as its function lives, so each `use` has one of its own."""
    return []


def _jitted(function: Callable[..., Any], fixed: dict[str, Any], given: Tree) -> Callable[..., Any]:
    def bound(given: Tree) -> Tree:
        return function(**given, **fixed)

    bound.__name__ = function.__name__
    if not on_cpu():
        return jax.jit(bound)
    name = function.__module__, function.__name__, [*fixed.items()]
    return jax.jit(remembered(bound, name, (given,)), compiler_options=_cpu_options())


@functools.cache
def _cpu_options() -> dict[str, Any]:
    """Those that this jaxlib accepts. They change only the speed, and any release may drop one."""
    if _accepts(_CPU_OPTIONS):
        return _CPU_OPTIONS
    kept = {name: value for name, value in _CPU_OPTIONS.items() if _accepts({name: value})}
    message = "This jaxlib rejects the compiler options %s, so pgjax may run more slowly."
    logging.getLogger(__name__).warning(message, sorted(_CPU_OPTIONS.keys() - kept))
    return kept


def _accepts(options: dict[str, Any]) -> bool:
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except Exception:  # nothing else can be wrong with an empty function
        return False
    return True


def sharded(
    function: Callable[..., Tree], mesh: Any, arguments: Tree, results: Tree
) -> Callable[..., Tree]:
    """`jax.shard_map`, with each empty argument or closed-over constant made anew on the device.

    JAX 0.11.2 crashes when an empty array enters a `shard_map`, but first drops what is not read.
    """

    def local(*args: Tree) -> Tree:
        graph = jaxprs.trace(function, *args)
        given = {v: a if jnp.size(a) else jnp.zeros_like(a) for v, a in graph.bound(*args).items()}
        return graph.result(jaxprs.run(graph.equations, given))

    return jax.shard_map(local, mesh=mesh, in_specs=arguments, out_specs=results, check_vma=False)
