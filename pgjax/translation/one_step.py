"""The record of a program's step, for programs that rewrite it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers

from pgjax import trees
from pgjax._xla import jaxprs
from pgjax._xla.tracing import is_traced
from pgjax.model.inspection import layout_of
from pgjax.model.sites import Sites
from pgjax.smc.feynman_kac import Theta
from pgjax.translation.recording import Entry, Hole, Record, Recorder


class OneStep(Record):
    """Raises a `ValueError` if the step simulates, or has sub-steps."""

    def __init__(self, program: Any, shapes: tuple[Any, ...]) -> None:
        self.layout = layout = layout_of(program, list(shapes))

        def run(hole: Hole, data: list[Array], theta: Theta) -> Any:
            recursion = Sites(lambda name, _: theta[name]).run(program, data)
            given = jax.tree.map(hole, (layout.carry, trees.row_shapes(recursion.rows)))
            sites = Recorder(hole)
            new, report = sites.run(recursion.step, *given)
            start, new = (jax.tree.map(_typed, c, layout.carry) for c in (recursion.start, new))
            return *given, new, report, *sites.entries(), start, recursion.rows

        super().__init__(run, list(shapes), layout.blank_theta())
        self.carry, self.row, self.new, self.report, *sites, self.start, self.rows = self.found
        self.latent: list[Entry] = sites[0]
        self.observed: list[Entry] = sites[1]

    def head(self, program: Any, data: list[Array]) -> tuple[Any, jaxprs.Environment]:
        """Draws θ, and gives the program's recursion and the values of the inputs."""
        with handlers.trace() as sites:
            recursion = program(data)
        shapes = self.layout.parameters
        theta = {name: jnp.asarray(sites[name]["value"], p.dtype) for name, p in shapes.items()}
        return recursion, self.bound(data, theta)


def _typed(value: Any, like: Any) -> Any:
    """The very same array where it can be, which shows that a draw is the state."""
    return (
        value if is_traced(value) and value.dtype == like.dtype else jnp.asarray(value, like.dtype)
    )


@functools.lru_cache(maxsize=32)
def one_step(program: Any, shapes: tuple[Any, ...], precision: Any) -> OneStep:
    return OneStep(program, shapes)
