"""Uniform and normal noise in bulk, from the Threefry generator that JAX itself uses."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax.numerics.fusion import one_kernel

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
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


class Source:
    """Independent blocks of noise from one key, without the cost of splitting it.

    Each call moves to a new counter while tracing, so make one inside a loop's body, never outside.
    """

    def __init__(self, key: Array) -> None:
        words = jax.random.key_data(key)
        self._words = words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)
        self._block = 0  # `split` and `fold_in` use block 0 of the same key

    def _next(self) -> np.uint32:
        self._block += 1
        return np.uint32(self._block)

    def uniform(self, shape: tuple[int, ...]) -> Array:
        """Strictly between 0 and 1."""
        size = math.prod(shape)
        return (
            _uniform(self._words, self._next(), size).reshape(shape) if size else jnp.zeros(shape)
        )

    def normal(self, shape: tuple[int, ...]) -> Array:
        flat = self.uniform((math.prod(shape),))
        return (math.sqrt(2) * lax.erf_inv(2 * flat - 1)).reshape(shape)

    def keys(self, shape: tuple[int, ...]) -> Array:
        """Keys for samplers that cannot work from noise with a fixed law."""
        words = jnp.stack(_blocks(self._words, self._next(), math.prod(shape)), axis=-1)
        return jax.random.wrap_key_data(words.reshape(*shape, 2), impl="threefry2x32")


@partial(jax.jit, static_argnums=2)
def _blocks(words: Array, block: Array, count: int) -> tuple[Array, Array]:
    return threefry(words, jnp.full(count, block), lax.iota(jnp.uint32, count))


@partial(jax.jit, static_argnums=2)
def _uniform(words: Array, block: Array, size: int) -> Array:
    if jnp.result_type(float) == jnp.float64:
        high, low = (w.astype(jnp.int64) for w in _blocks(words, block, size))
        return (((high << 20) | (low >> 12)) + 0.5) * 2.0**-52

    def both_words(words: Array, block: Array) -> Array:
        halves = _blocks(words, block, (size + 1) // 2)
        return lax.complex(*(((w >> 9).astype(jnp.int32) + 0.5) * 2.0**-23 for w in halves))

    # A kernel has one output: as two real arrays, the words would each be computed from scratch.
    pairs = one_kernel(both_words, words, block)
    return jnp.concatenate([pairs.real, pairs.imag])[:size]
