"""Timing a call, and describing the machine that made it."""

import gc
import platform
import resource
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import jax


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    gc.collect()
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - began


def first_and_best(call: Callable[[], Any], repeats: int = 2) -> tuple[float, float]:
    """The seconds of the first call, which compiles, and of the best later one."""
    return timed(call)[1], min(timed(call)[1] for _ in range(repeats))


def footer() -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "numpyro"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    device = jax.devices()[0].device_kind
    return f"Python {platform.python_version()}, {versions}, {device}; peak memory {peak:.1f} GB"
