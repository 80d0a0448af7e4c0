"""What a sampler is, what it moves and what it reports."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from pgjax.model.target import ModelTarget
from pgjax.samplers.window import Window
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import AnyArray, Tree

Tuning = Tree


class Chain(NamedTuple):
    theta: Theta
    path: Tree


class Start(NamedTuple):
    """The chains as warm-up hands them to a sampler. z is the unconstrained θ."""

    theta: Theta  # these three have a first axis of chains
    path: Tree
    z: AnyArray
    scale: AnyArray  # a first guess of the posterior's, for each coordinate of z
    modes: Sequence[Any] = ()  # of the posterior, each with a `centre` and a covariance's `factor`
    anchor: Any = None
    signal: Any = None  # the anchor and spread of a Kalman filter's guide
    learnt: dict[type, Tuning] = {}  # noqa: RUF012  # by the samplers that ran before


class ByChain(NamedTuple):
    """Marks a part of a tuning that each chain has for itself, and that `step` may adapt.

    Outside `step` it has a first axis of chains.
    """

    value: Tree


class Batch(NamedTuple):
    """Successive draws from one step. Each field has a first axis of draws."""

    draws: Chain
    accepted: AnyArray
    renewed: AnyArray  # whether the whole path is new


class Info(NamedTuple):
    changed: AnyArray = False  # (T,), whether the path was renewed
    failed_at: AnyArray = -1  # the first time at which the step was unavailable
    accepted: AnyArray = None  # whether θ moved, if it could
    statistics: Tree = None  # floats, for `adapt` to find in its window
    adapted: tuple[ByChain, ...] = ()  # each such part of the tuning, as warm-up should keep it
    batch: Batch | None = None  # from a sampler with several `num_draws`


class Sampler(ABC):
    """It is static under `jit`, so make it a frozen dataclass. Its tuning is a pytree of arrays."""

    # How many chains are worth vectorising together on a CPU.
    group_sizes: Sequence[int] = range(1, 9)
    num_draws: int = 1  # from each step

    def start(self, key: Array, target: ModelTarget, chains: Start) -> Tuning:
        """The first tuning."""
        return None

    @abstractmethod
    def step(
        self, key: Array, target: ModelTarget, tuning: Tuning, chain: Chain
    ) -> tuple[Chain, Info]:
        """A move of one chain that leaves the posterior invariant, whatever the tuning."""

    def adapt(self, tuning: Tuning, window: Window) -> Tuning:
        """The tuning after a window of warm-up."""
        return tuning

    def log_density(self, target: ModelTarget, chain: Chain) -> Array:
        """What is reported of a draw."""
        return target.log_reported(chain.theta, target.log_terms(*chain))

    def cost(self, target: ModelTarget) -> int:
        """Roughly that of a whole step, in passes of one particle over the series."""
        return 1

    def width(self, target: ModelTarget) -> int:
        """The most particles that a step holds at once."""
        return 1

    def moves(self, target: ModelTarget) -> tuple[str, ...]:
        """The parameters that a step can change. Raises if it cannot run on `target`."""
        return tuple(target.layout.parameters)

    def describe(self, target: ModelTarget) -> dict[str, Any]:
        """`words` for a sentence, a `remedy` for slow mixing, a `shortcut` for a long run, and any
        of a fit's attributes."""
        return {"words": type(self).__name__}

    def leaves(self, tuning: Tuning = None) -> Iterator[tuple["Sampler", Tuning]]:
        """The samplers that this one is made of, each with its tuning."""
        yield self, tuning

    def replaced(self, old: "Sampler", new: "Sampler") -> "Sampler":
        return new if self == old else self


def started(sampler: Sampler, key: Array, target: ModelTarget, chains: Start) -> Tuning:
    """A sampler takes over the tuning of an earlier one of its kind."""
    kind = type(sampler)
    return chains.learnt[kind] if kind in chains.learnt else sampler.start(key, target, chains)


def by_chain(tuning: Tuning) -> tuple[ByChain, ...]:
    return tuple(filter(_is_by_chain, jax.tree.leaves(tuning, _is_by_chain)))


def with_own(tuning: Tuning, own: Sequence[ByChain]) -> Tuning:
    """`tuning`, with these in the place of its parts that are `ByChain`."""
    new = iter(own)
    return jax.tree.map(lambda a: next(new) if _is_by_chain(a) else a, tuning, is_leaf=_is_by_chain)


def _is_by_chain(node: Any) -> bool:
    return isinstance(node, ByChain)
