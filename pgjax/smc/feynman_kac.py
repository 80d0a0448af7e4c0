"""The one interface between models and kernels (Chopin and Papaspiliopoulos, 2020)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pgjax import trees
from pgjax._xla.fusion import stored
from pgjax._xla.loops import Mode, scan
from pgjax.numerics.noise import Source
from pgjax.trees import Tree

Theta = dict[str, Array]
Update = Callable[..., dict[str, Any]]


class Steps(ABC):
    """A target at one θ, written for one particle at one time.

    A particle is a *draw*. Its *carry* is all that later steps need of its history, and follows
    from its parent's carry and the draw. A *row* is what is known of one time in advance.
    """

    start: Tree  # the carry before time 0
    rows: Tree  # with leading axis T
    memory: int | None = 1  # how many later steps read a draw; None if all, or if f is unknown
    recall: Callable[[Tree], Tree] | None = None  # the carry from the draw alone, if that suffices
    restarts: Array | None = None  # (T,), whether a draw and all after it ignore the carry
    mode: Mode = "narrow"  # of the filter's loop, which changes only its speed

    @abstractmethod
    def propose(self, carry: Tree, row: Tree, noise: Tree) -> Tree:
        """A draw from the proposal M."""

    @abstractmethod
    def log_potential(self, carry: Tree, row: Tree, draw: Tree) -> Array:
        """log G, the incremental weight."""

    @abstractmethod
    def log_link(self, carry: Tree, row: Tree, draw: Tree) -> Array:
        """log M·G, less any term that does not depend on `carry`."""

    def noise(self, source: Source, shape: tuple[int, ...]) -> Tree:
        """Noise for `propose`, with leading axes `shape`: by default, keys."""
        return source.keys(shape)

    def advance(self, carry: Tree, row: Tree, draw: Tree) -> Tree:
        """The carry after `draw`: by default, that draw."""
        return draw

    def impossible(self, path: Tree) -> Array:
        """The times at which the density along `path` is zero or undefined."""
        along = self.history(path), self.rows, path
        return ~jnp.isfinite(jax.vmap(self.log_potential)(*along) + jax.vmap(self.log_link)(*along))

    def history(self, path: Tree) -> Tree:
        """The carry before each draw of `path`."""
        if self.recall is not None:
            return stored(trees.delay(self.start, jax.vmap(self.recall)(path)))

        def step(carry: Tree, now: Tree) -> tuple[Tree, Tree]:
            return self.advance(carry, *now), carry

        return scan(step, self.start, (self.rows, path), mode="differentiable")[1]


class FeynmanKac(trees.Node, ABC):
    """A posterior of paths for each θ, as proposals and potentials."""

    @abstractmethod
    def at(self, theta: Theta) -> Steps:
        """The proposals and potentials at `theta`."""

    def checked(self, theta: Theta, path: Tree | None) -> tuple[Theta, Tree]:
        """What a user gave, as arrays; an error if they do not fit."""
        return jax.tree.map(jnp.asarray, (theta, path))

    def updated(self, key: Array, update: Update, theta: Theta, path: Tree) -> Theta:
        """What a user's `update` returns. It is given the attribute `y`, if there is one."""
        return update(key, theta, path, getattr(self, "y", None))
