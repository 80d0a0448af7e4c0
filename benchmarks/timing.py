"""What the benchmarks share: their sizes, timing a call, and describing the machine."""

import argparse
import gc
import multiprocessing
import platform
import re
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax


def parser_with_sizes(about: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--warmup", type=int, help="by default, each sampler's own")
    parser.add_argument("--draws", type=int, default=1000, help="in each chain")
    return parser


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    gc.collect()
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - began


def first_and_best(call: Callable[[], Any], repeats: int = 2) -> tuple[float, float]:
    """The seconds of the first call, which compiles, and of the best later one."""
    return timed(call)[1], min(timed(call)[1] for _ in range(repeats))


def peak_memory() -> float:
    """Of this process or any that it started, in GB."""
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return max(resource.getrusage(who).ru_maxrss for who in whose) / 2**20


def footer() -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "numpyro"))
    listing = Path("/proc/cpuinfo")
    names = re.findall("model name.*: (.*)", listing.read_text()) if listing.exists() else []
    machine = f"{jax.devices()[0].device_kind} ({(names or [platform.machine()])[0]})"
    python = f"Python {platform.python_version()}"
    return f"\n{python}, {versions}, {machine}; peak memory {peak_memory():.1f} GB"
