"""The backward law: which particle a given future descends from."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pgjax.numerics import trees
from pgjax.numerics.categorical import draw_one
from pgjax.numerics.trees import Tree
from pgjax.targets.feynman_kac import FeynmanKac, Steps


class Ahead(NamedTuple):
    """A step that a parent can still affect."""

    row: Tree
    exists: Array  # false past the last time


def bounded_memory(target: FeynmanKac) -> int:
    if target.model.layout.is_simulator:
        raise ValueError(
            "Backward and ancestor sampling need the transition's density, which a simulator or a "
            "long scan of sub-steps lacks. Use method='trace', or let pgjax.sample choose."
        )
    if target.memory is None:
        raise ValueError(
            "Backward and ancestor sampling need a state that forgets old draws, but this one "
            "depends on all of them, as a running sum does. Use method='trace', or draw the state "
            "itself, not its increment."
        )
    return target.memory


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
