"""Uniform and normal noise in bulk, from the Threefry generator that JAX itself uses."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax._xla.fusion import one_kernel, stored

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_BLOCKS_PER_PART = 64
_KEY_PARITY = np.uint32(0x1BD11BDA)


def threefry(words: Array, high: Array, low: Array) -> tuple[Array, Array]:
    """Threefry-2x32 (Salmon et al., 2011), unrolled: JAX's CPU version is a slower loop."""
    schedule = words[0], words[1], words[0] ^ words[1] ^ _KEY_PARITY
    a, b = high + schedule[0], low + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = lax.add(a, b)
            left = lax.shift_left(b, np.uint32(bits))
            b = lax.bitwise_xor(a, left | lax.shift_right_logical(b, np.uint32(32 - bits)))
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + np.uint32(group))
    return a, b


class Stream(NamedTuple):
    """One block of a `Source`, for a loop that cannot know how much it will need."""

    words: Array
    block: Array

    def pairs(self, number: Array | int, shape: tuple[int, ...]) -> list[Array]:
        """Two arrays of uniforms, independent for each `number`."""
        count = math.prod(shape)
        return [u.reshape(shape) for u in _uniform_pairs(*self, count, 2 * count * number)]


class Source:
    """Independent blocks of noise from one key, without the cost of splitting it.

    Each call moves to a new counter while tracing, so make one inside a loop's body, never outside.
    """

    def __init__(self, key: Array, part: Array | int = 0) -> None:
        """Sources with the same key and different `part`s, below 2**26, are independent."""
        words = jax.random.key_data(key)
        self._words = words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)
        self._part, self._block = part, 0  # `split` and `fold_in` use block 0 of the same key

    def _next(self) -> Array:
        self._block += 1
        assert self._block < _BLOCKS_PER_PART
        return jnp.uint32(self._part) * _BLOCKS_PER_PART + self._block

    def uniform(self, shape: tuple[int, ...]) -> Array:
        """Strictly between 0 and 1."""
        return _bulk(self._words, self._next(), math.prod(shape), False).reshape(shape)

    def normal(self, shape: tuple[int, ...]) -> Array:
        return _bulk(self._words, self._next(), math.prod(shape), True).reshape(shape)

    def stream(self) -> "Stream":
        return Stream(self._words, self._next())

    def keys(self, shape: tuple[int, ...]) -> Array:
        """Keys for samplers that cannot work from noise with a fixed law."""
        words = jnp.stack(stored(_blocks(self._words, self._next(), math.prod(shape))), axis=-1)
        return jax.random.wrap_key_data(words.reshape(*shape, 2), impl="threefry2x32")


@partial(jax.jit, static_argnums=2)
def _blocks(words: Array, block: Array, count: int, first: Array | int = 0) -> tuple[Array, Array]:
    return threefry(words, jnp.full(count, block), jnp.uint32(first) + lax.iota(jnp.uint32, count))


@partial(jax.jit, static_argnums=(2, 3))
def _bulk(words: Array, block: Array, size: int, normal: bool) -> Array:
    def pairs(words: Array, block: Array) -> Array:
        first, second = _uniform_pairs(words, block, (size + 1) // 2)
        return _box_muller(first, second) if normal else lax.complex(first, second)

    if size == 0:
        return jnp.zeros(0)
    # A kernel has one output: as two real arrays, the halves would each be computed from scratch.
    both = stored(one_kernel(pairs, words, block))
    return stored(jnp.concatenate(stored([both.real, both.imag])))[:size]


def _uniform_pairs(words: Array, block: Array, count: int, first: Array | int = 0) -> list[Array]:
    if jnp.result_type(float) == jnp.float32:
        return [
            ((w >> 9).astype(jnp.int32) + 0.5) * 2.0**-23
            for w in _blocks(words, block, count, first)
        ]
    high, low = (w.astype(jnp.int64) for w in _blocks(words, block, 2 * count, first))
    return jnp.split((((high << 20) | (low >> 12)) + 0.5) * 2.0**-52, 2)


def _box_muller(first: Array, second: Array) -> Array:
    """Two independent normals, as one complex number.

    Within a quarter turn, Taylor series reach full precision much faster than `sin` and `cos`.
    """
    half = (second - 0.5) * math.pi
    sine = cosine = jnp.zeros_like(half)
    for k in reversed(range(7 if half.dtype == jnp.float32 else 12)):
        sine = 1 / math.factorial(2 * k + 1) - sine * (half * half)
        cosine = 1 / math.factorial(2 * k) - cosine * (half * half)
    sine, radius = sine * half, jnp.sqrt(-2 * jnp.log(first))
    return lax.complex(radius * (cosine - sine) * (cosine + sine), radius * 2 * sine * cosine)
