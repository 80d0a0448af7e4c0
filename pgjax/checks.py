"""Checks on static options, made before anything compiles."""

import numbers
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

LARGEST_SYSTEM = 2**30  # T·N: noise is counted, and slots indexed, in 32 bits


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"Unknown {name} {value!r}. Choose one of {', '.join(map(repr, choices))}."
        )


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")


def host_generator(key: Any) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)).tolist())


def check_key(key: Any) -> None:
    if not isinstance(key, jax.Array | np.ndarray) or jax.random.key_data(key).ndim != 1:
        raise TypeError(f"key must be one JAX key, such as jax.random.key(0), not {key!r}.")


def check_system_size(num_particles: Any, length: int) -> None:
    check_count("num_particles", num_particles, 2)
    if num_particles * length >= LARGEST_SYSTEM:
        raise ValueError(
            f"{num_particles:,} particles over {length:,} times pass the limit of "
            f"{LARGEST_SYSTEM:,} in all. Lower num_particles."
        )
