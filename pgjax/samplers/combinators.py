"""Samplers made of others (Tierney, 1994)."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax import trees
from pgjax.checks import check_count
from pgjax.model.target import ModelTarget
from pgjax.samplers.protocol import Chain, Info, Sampler, Start, Tuning, by_chain, started
from pgjax.samplers.window import Window


@dataclass(frozen=True)
class _Combination(Sampler):
    parts: Sequence[Sampler]

    def __post_init__(self) -> None:
        parts = [self.parts] if isinstance(self.parts, Sampler) else self.parts
        object.__setattr__(self, "parts", tuple(map(checked_sampler, parts)))

    @property
    def group_sizes(self) -> Sequence[int]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return [n for n in Sampler.group_sizes if all(n in p.group_sizes for p in self.parts)]

    def start(self, key: Array, target: ModelTarget, chains: Start) -> Tuning:
        return tuple(started(part, key, target, chains) for part in self.parts)

    def adapt(self, tuning: Tuning, window: Window) -> Tuning:
        each = zip(self.parts, tuning, window.statistics, strict=True)
        return tuple(part.adapt(own, window._replace(statistics=seen)) for part, own, seen in each)

    def log_density(self, target: ModelTarget, chain: Chain) -> Array:
        return (self.parts[-1] if self.parts else super()).log_density(target, chain)

    def cost(self, target: ModelTarget) -> int:
        return sum(part.cost(target) for part in self.parts)

    def width(self, target: ModelTarget) -> int:
        return max((part.width(target) for part in self.parts), default=0)

    def moves(self, target: ModelTarget) -> tuple[str, ...]:
        return tuple(name for part in self.parts for name in part.moves(target))

    def describe(self, target: ModelTarget) -> dict[str, Any]:
        """Where parts disagree, the first counts."""
        each = [part.describe(target) for part in self.parts]
        words, moves = ([own[key] for own in each if own.get(key)] for key in ("words", "moves"))
        merged = {key: value for own in reversed(each) for key, value in own.items()}
        return merged | {"words": self._joined(words), "moves": " ".join(moves)}

    def _joined(self, words: list[str]) -> str:
        return ", then ".join(words)

    def leaves(self, tuning: Tuning = None) -> Iterator[tuple[Sampler, Tuning]]:
        for part, own in zip(self.parts, tuning or [None] * len(self.parts), strict=True):
            yield from part.leaves(own)

    def replaced(self, old: Sampler, new: Sampler) -> Sampler:
        return replace(self, parts=[part.replaced(old, new) for part in self.parts])


@dataclass(frozen=True)
class Cycle(_Combination):
    """Each of `parts` in turn, with the last one's draws. Without any, the chain stays."""

    @property
    def num_draws(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.parts[-1].num_draws if self.parts else 1

    def step(
        self, key: Array, target: ModelTarget, tuning: Tuning, chain: Chain
    ) -> tuple[Chain, Info]:
        infos, keys = [], jax.random.split(key, len(self.parts))
        for number, (part, own) in enumerate(zip(self.parts, tuning, strict=True)):
            chain, info = part.step(keys[number], target, own, chain)
            infos.append(info)
        return chain, _together(target, infos)._replace(batch=infos[-1].batch if infos else None)


@dataclass(frozen=True)
class Mix(_Combination):
    """One of `parts` at random, with chances in proportion to `weights`; by default, even."""

    weights: Sequence[float] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "weights", tuple(self.weights) or (1,) * len(self.parts))
        if len(self.weights) != len(self.parts) or not min(self.weights, default=0) > 0:
            raise ValueError("Mix needs at least one sampler, and a positive weight for each.")

    def step(
        self, key: Array, target: ModelTarget, tuning: Tuning, chain: Chain
    ) -> tuple[Chain, Info]:
        key, choice = jax.random.split(key)
        pairs = zip(self.parts, tuning, strict=True)
        steps = [_shared(part, target, own) for part, own in pairs]
        idle = [_idle(step, key, chain, own) for step, own in zip(steps, tuning, strict=True)]

        def branch(number: int) -> tuple[Chain, Info]:
            moved, info = steps[number](key, chain)
            return moved, _together(target, [*idle[:number], info, *idle[number + 1 :]])

        branches = [functools.partial(branch, number) for number in range(len(steps))]
        return lax.switch(
            jax.random.categorical(choice, jnp.log(jnp.array(self.weights))), branches
        )

    def _joined(self, words: list[str]) -> str:
        return f"at random, {' or '.join(words)}"


@dataclass(frozen=True)
class Repeat(_Combination):
    """A sampler `count` times for each draw."""

    count: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("count", self.count, 1)

    def step(
        self, key: Array, target: ModelTarget, tuning: Tuning, chain: Chain
    ) -> tuple[Chain, Info]:
        once = _shared(Cycle(self.parts), target, tuning)

        def again(state: tuple[Array, Chain, Info]) -> tuple[Array, Chain, Info]:
            chain, info = once(jax.random.fold_in(key, state[0]), state[1])
            return state[0] + 1, chain, info._replace(changed=info.changed | state[2].changed)

        def unfinished(state: tuple[Array, Chain, Info]) -> Array:
            return (state[0] < self.count) & (state[2].failed_at < 0)

        start = jnp.int32(0), chain, _idle(once, key, chain, tuning)
        return lax.while_loop(unfinished, again, start)[1:]

    def cost(self, target: ModelTarget) -> int:
        return self.count * super().cost(target)

    def describe(self, target: ModelTarget) -> dict[str, Any]:
        inner = super().describe(target)
        words = f"{inner['words']}, {self.count} times for each draw"
        return inner | {"words": words, "repeats": self.count * inner.get("repeats", 1)}


def checked_sampler(sampler: Any) -> Sampler:
    if not isinstance(sampler, Sampler):
        raise TypeError(
            f"{sampler!r} is no sampler. Give an instance of a class in pgjax.samplers, or of "
            "your own subclass of pgjax.samplers.Sampler."
        )
    return sampler


def _shared(sampler: Sampler, target: ModelTarget, tuning: Tuning) -> Any:
    """A step whose shapes and whose calls share one trace."""

    def step(key: Array, chain: Chain) -> tuple[Chain, Info]:
        chain, info = sampler.step(key, target, tuning, chain)
        return chain, info._replace(accepted=_together(target, [info]).accepted, batch=None)

    return jax.jit(step)


def _idle(step: Any, key: Array, chain: Chain, tuning: Tuning) -> Info:
    """The `Info` of a `step` that is not made."""
    like = step.eval_shape(key, chain)[1]
    accepted, statistics = jax.tree.map(lambda a: jnp.full(a.shape, jnp.nan, a.dtype), like[2:4])
    return Info(trees.zeros(like.changed), jnp.int32(-1), accepted, statistics, by_chain(tuning))


def _together(target: ModelTarget, infos: list[Info]) -> Info:
    changed, failed_at, accepted = jnp.zeros(target.length, bool), jnp.int32(-1), None
    for info in infos:
        changed |= info.changed
        failed_at = jnp.where(failed_at < 0, jnp.int32(info.failed_at), failed_at)
        if info.accepted is not None:
            new = jnp.asarray(info.accepted, float)
            accepted = new if accepted is None else jnp.where(jnp.isnan(new), accepted, new)
    adapted = tuple(own for info in infos for own in info.adapted)
    return Info(changed, failed_at, accepted, tuple(info.statistics for info in infos), adapted)
