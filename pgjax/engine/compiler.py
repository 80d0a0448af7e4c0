"""Compiling the engine's outermost functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax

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
    """`jax.jit` with `static` arguments, tuned for the backend in use at the first call."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def jitted() -> Callable[..., Any]:
            options = _CPU_OPTIONS if jax.default_backend() == "cpu" else None
            return jax.jit(function, static_argnames=static, compiler_options=options)

        return functools.wraps(function)(lambda *args: jitted()(*args))

    return decorate
