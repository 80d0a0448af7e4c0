"""The one interface between models and kernels (Chopin and Papaspiliopoulos, 2020)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
from jax import Array

from pgjax.numerics.fusion import stored
from pgjax.numerics.loops import scan
from pgjax.numerics.noise import Source
from pgjax.numerics.trees import Tree, delay

if TYPE_CHECKING:
    from pgjax.targets.model import ModelTarget

Theta = dict[str, Array]


class Steps(ABC):
    """A target at one θ, written for one particle at one time.

    A particle is a *draw*. Its *carry* is all that later steps need of its history, and follows
    from its parent's carry and the draw. A *row* is what is known of one time in advance.
    """

    start: Tree  # the carry before time 0
    rows: Tree  # with leading axis T
    recall: Callable[[Tree], Tree] | None  # the carry from the draw alone, if that suffices
    restarts: Array | None = None  # (T,), whether a draw and all after it ignore the carry

    @abstractmethod
    def noise(self, source: Source, shape: tuple[int, ...]) -> Tree:
        """Noise for `propose`, with leading axes `shape`."""

    @abstractmethod
    def propose(self, carry: Tree, row: Tree, noise: Tree) -> Tree:
        """A draw from the proposal M."""

    @abstractmethod
    def advance(self, carry: Tree, row: Tree, draw: Tree) -> Tree:
        """The carry after `draw`."""

    @abstractmethod
    def log_potential(self, carry: Tree, row: Tree, draw: Tree) -> Array:
        """log G, the incremental weight."""

    @abstractmethod
    def log_link(self, carry: Tree, row: Tree, draw: Tree) -> Array:
        """log M·G, less any term that does not depend on `carry`."""

    def history(self, carry: Tree, rows: Tree, draws: Tree) -> Tree:
        """The carry before each of a run of `draws`, the first being `carry`."""
        if self.recall is not None:
            return stored(delay(carry, jax.vmap(self.recall)(draws)))
        return scan(
            lambda c, row: (self.advance(c, *row), c), carry, (rows, draws), mode="differentiable"
        )[1]


class FeynmanKac(ABC):
    """The joint posterior of θ and a path, as proposals and potentials. Subclasses are pytrees."""

    @property
    def length(self) -> int:
        """T, the number of times."""
        return self.model.layout.length

    @property
    def memory(self) -> int | None:
        """How many later steps a draw affects, other than through later draws; None if all."""
        return self.model.layout.memory

    @abstractmethod
    def at(self, theta: Theta) -> Steps:
        """The proposals and potentials at `theta`."""

    @property
    @abstractmethod
    def model(self) -> "ModelTarget":
        """The joint density that these proposals and potentials multiply to."""

    def log_density(self, theta: Theta, path: Tree) -> Array:
        """log p(θ, path, y)."""
        return _log_density(self.model, *self.model.checked(theta, path))


@jax.jit
def _log_density(model: "ModelTarget", theta: Theta, path: Tree) -> Array:
    model.check_unchanged()
    return model.log_prior(theta) + model.log_terms(theta, path).sum()
