"""What a front end hands over: a model as functions that call `numpyro.sample`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from pgjax.distributions.validity import Law
from pgjax.trees import AnyArray, Tree

Step = Callable[[Tree, Tree], tuple[Tree, Tree]]  # (carry, row) -> (carry, what to report)
Proposal = Callable[[Tree, Tree], tuple[dict[str, Law], Array | bool]]  # laws by site; use them?


class Starts(NamedTuple):
    """Where a panel's series begin, in the forms that spare each iteration a search."""

    flags: AnyArray  # (T,)
    first: AnyArray  # the rows that are flagged
    later: AnyArray  # the others
    order: AnyArray  # (T,), each row's place among `first` followed by `later`

    @classmethod
    def at(cls, flags: np.ndarray) -> "Starts":
        first, later = np.flatnonzero(flags), np.flatnonzero(~flags)
        return cls(flags, first, later, np.argsort(np.concatenate([first, later])))


class Recursion(NamedTuple):
    """A model's steps at one θ."""

    rows: Tree
    step: Step
    start: Tree = None  # the carry before time 0, unless `first` makes one from nothing
    first: Step | None = None  # time 0, if it differs from the others
    observe: Callable[[Tree, Tree], None] | None = (
        None  # further observed sites, given the new carry
    )
    proposal: Proposal | None = None
    first_proposal: Proposal | None = None
    fixed: dict[str, Array] | None = None  # parameters that are not sampled
    starts: Starts | None = None  # in a panel, `first` begins each series
    is_padding: Array | None = None  # by row: one that only fills the series up to a common length


class Program(Protocol):
    """Hashable, because it is static under `jit`; arrays belong in `data`."""

    @property
    def keep_point_masses(self) -> bool:
        """Whether a point mass counts as a draw, stored in the path."""
        ...

    @property
    def model(self) -> Any:
        """As the user gave it. Programs of different models are equal if they compute the same."""
        ...

    @property
    def reading(self) -> Any:
        """What the user's functions read when the program was made: see `model.identity`."""
        ...

    def __call__(self, data: Tree) -> Recursion:
        """Draw θ with `numpyro.sample`, and return the steps that follow from it."""
        ...

    def given(self, data: Tree) -> dict[str, Tree]:
        """For a user's update: `y`, and whatever else it may ask for by name."""
        ...

    def hides_point_masses(self, data: Tree) -> bool:
        """Whether the path would be the reported states, had point masses been kept in it."""
        ...

    def states(self, reports: Tree) -> Tree:
        """What a filter shows of the reports, whose leading axes are (time, particle)."""
        ...

    def outputs(self, data: Tree, theta: dict[str, Array], reports: Tree) -> tuple[Any, Tree]:
        """Of a whole path: the values to return with θ, and the states."""
        ...

    def every_part(self, data: Tree) -> Tree:
        """All that the user's functions make, for `reading`."""
        ...

    def describe_time(self, index: int) -> str:
        """A step of the path, in the user's terms."""
        ...


@dataclass(frozen=True)
class Derived:
    """A program that changes the steps of another, and leaves the rest to it."""

    base: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["base"], name)
