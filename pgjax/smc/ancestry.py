"""The backward law: which particle a given future descends from."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pgjax import trees
from pgjax.numerics.categorical import draw_one
from pgjax.smc.feynman_kac import Steps
from pgjax.trees import Tree


class Ahead(NamedTuple):
    """A step that a parent can still affect."""

    row: Tree
    exists: Array  # false past the last time


def memory_of(steps: Any) -> int:
    if steps.memory is None:
        raise ValueError(
            "Backward and ancestor sampling need the transition's density, which a simulator or a "
            "long scan of sub-steps lacks, and a state that forgets old draws, which a running sum "
            "does not. Use method='trace', or draw the state itself, not its increment."
        )
    return steps.memory


def steps_ahead(steps: Steps, offset: int, memory: int) -> list[Ahead]:
    """For each time t, the steps at t + offset, ..., t + offset + memory - 1."""
    times = jnp.arange(trees.length(steps.rows))
    return [
        Ahead(trees.roll(steps.rows, -lead), times + lead < len(times))
        for lead in range(offset, offset + memory)
    ]


def draw_parent(
    steps: Steps,
    carries: Tree,
    log_weights: Array,
    ahead: list[Ahead],
    future: list[Tree],
    uniforms: Array,
) -> tuple[Array, Array]:
    """Draw i with probability ∝ W[i] · density(`future` | particle i); and say if one could."""

    def weigh(carry: Tree, log_weight: Array) -> Array:
        for (row, exists), draw in zip(ahead, future, strict=True):
            link = steps.log_link(carry, row, draw)
            log_weight = jnp.where(exists & (log_weight > -jnp.inf), log_weight + link, log_weight)
            carry = steps.advance(carry, row, draw)
        return log_weight

    return draw_one(jax.vmap(weigh)(carries, log_weights), uniforms)
