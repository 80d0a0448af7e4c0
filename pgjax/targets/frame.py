"""A frozen linear map from noise onto paths, near the one that the guide would give at any θ.

With δ the unconstrained θ less `centre`, a path's coordinates are `mode + δ·shift + w`, where

    w[t] = gain[t]·s[t-1] + (δ·persistence[t])∘w[t-1] + factor[t]·(exp(δ·stretch[t])∘ε[t]),

and s, the change in the carry, is linear in w. Any such map is exact.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pgjax.numerics import trees
from pgjax.numerics.fusion import one_kernel, stored
from pgjax.numerics.trees import AnyArray, Tree


class Frame(NamedTuple):
    """Matrices are stored as (T, from, to), so that a product runs along their rows."""

    centre: AnyArray  # (d,)
    mode: AnyArray  # (T, D)
    gain: AnyArray  # (T, S, D)
    factor: AnyArray  # (T, D, D)
    inverse: AnyArray  # of the factor
    gain_back: AnyArray  # the transposes of the gain and the factor, for the gradient
    factor_back: AnyArray
    carry: AnyArray | None  # (T, S + D, S), s[t] from s[t-1] and w[t]; None if s[t] is w[t]
    shift: AnyArray  # (d, T, D)
    stretch: AnyArray  # (d, T, D)
    persistence: AnyArray  # (d, T, D)


class Placed:
    """A frame at one z."""

    def __init__(self, frame: Frame, z: Array) -> None:
        def moved(slopes: Array) -> Array:
            return jnp.tensordot(z - frame.centre, slopes, 1, precision="highest")

        self._frame, self._mode = frame, frame.mode + moved(frame.shift)
        self._stretch, self._persistence = moved(frame.stretch), moved(frame.persistence)

    def colour(self, noise: Array) -> Array:
        return self._mode + _run(self._frame, self._persistence, jnp.exp(self._stretch) * noise)

    def log_stretch(self) -> Array:
        """Each time's log determinant, up to a constant."""
        return self._stretch.sum(1)

    def whiten(self, coordinates: Array) -> Array:
        frame = self._frame

        def step(before: tuple[Array, Array], now: Tree) -> tuple[Tree, Array]:
            w, persistence, gain, inverse, carry = now
            noise = _times(stored(w - _times(before[0], gain) - persistence * before[1]), inverse)
            return (_next(before[0], w, carry), w), noise

        rows = coordinates - self._mode, self._persistence, frame.gain, frame.inverse, frame.carry
        return _loop(step, _zeros(frame), rows) * jnp.exp(-self._stretch)


def _times(vector: Array, matrix: Array) -> Array:
    return stored(sum(vector[i] * matrix[i] for i in range(len(vector))))


def _next(s: Array, w: Array, carry: Array | None) -> Array:
    return w if carry is None else _times(stored(jnp.concatenate([s, w])), carry)


def _zeros(frame: Frame) -> tuple[Array, Array]:
    return jnp.zeros(frame.gain.shape[1]), jnp.zeros(frame.gain.shape[2])


def _loop(step: Tree, start: Tree, rows: Tree, reverse: bool = False) -> Tree:
    return one_kernel(partial(jax.lax.scan, step, reverse=reverse), start, rows)[1]


@jax.custom_vjp
def _run(frame: Frame, persistence: Array, noise: Array) -> Array:
    """w. Its gradient is written out, as one more fused loop."""

    def step(before: tuple[Array, Array], now: Tree) -> tuple[Tree, Array]:
        noise, persistence, gain, factor, carry = now
        w = stored(_times(before[0], gain) + persistence * before[1] + _times(noise, factor))
        return (_next(before[0], w, carry), w), w

    return _loop(step, _zeros(frame), (noise, persistence, frame.gain, frame.factor, frame.carry))


def _run_forward(frame: Frame, persistence: Array, noise: Array) -> tuple[Array, Tree]:
    w = _run(frame, persistence, noise)
    return w, (frame, persistence, w)


def _run_backward(saved: Tree, cotangent: Array) -> tuple[None, Array, Array]:
    frame, persistence, w = saved

    def step(after: tuple[Array, Array], now: Tree) -> tuple[Tree, Tree]:
        (on_s, on_w), (own, persistence, gain, factor, carry) = after, now
        through = jnp.zeros_like(on_s), on_s
        if carry is not None:
            through = jnp.split(stored((carry * on_s).sum(1)), [len(on_s)])
        on_w = stored(own + on_w + through[1])
        return (through[0] + _times(on_w, gain), persistence * on_w), (on_w, _times(on_w, factor))

    rows = cotangent, persistence, frame.gain_back, frame.factor_back, frame.carry
    on_w, on_noise = _loop(step, _zeros(frame), rows, reverse=True)
    return None, on_w * trees.delay(jnp.zeros_like(w[0]), w), on_noise


_run.defvjp(_run_forward, _run_backward)
