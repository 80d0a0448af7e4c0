"""Several times taken as one step, so that the filter resamples only between blocks.

Under a good guide the weights barely move from one time to the next. Skipping those resamplings
costs little mixing, and saves most of the work of a step.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax import trees
from pgjax._xla.fusion import stored
from pgjax._xla.loops import scan
from pgjax.numerics.logs import add_logs
from pgjax.numerics.noise import Source
from pgjax.smc.feynman_kac import Steps
from pgjax.trees import Tree


class Blocks(Steps):
    """A draw is `size` draws of `steps`. With `size >= memory`, the memory in blocks is 1."""

    def __init__(self, steps: Steps, size: int) -> None:
        self._steps, self._size, self._memory = steps, size, steps.memory or 0
        self._length = trees.length(steps.rows)
        self.start = steps.start
        exists = jnp.arange(self._length + -self._length % size) < self._length
        self.rows = self.split(steps.rows), exists.reshape(-1, size)
        recall = steps.recall
        self.recall = recall and (lambda block: recall(jax.tree.map(lambda a: a[-1], block)))

    def split(self, path: Tree) -> Tree:
        """(T, ...) to (blocks, size, ...); the last block is filled up with copies."""

        def fold(a: Array) -> Array:
            filling = trees.repeat(a[-1], -self._length % self._size)
            blocks = -(-self._length // self._size)
            return stored(jnp.concatenate(stored([a, filling]))).reshape(
                blocks, self._size, *a.shape[1:]
            )

        return jax.tree.map(fold, path)

    def merge(self, blocks: Tree) -> Tree:
        return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[: self._length], blocks)

    def noise(self, source: Source, shape: tuple[int, ...]) -> Tree:
        return self._steps.noise(source, (*shape, self._size))

    def propose(self, carry: Tree, row: Tree, noise: Tree) -> Tree:
        def step(carry: Tree, now: Tree) -> tuple[Tree, Tree]:
            draw = self._steps.propose(carry, *now)
            return self._steps.advance(carry, now[0], draw), draw

        return scan(step, carry, (row[0], noise), mode="nested")[1]

    def advance(self, carry: Tree, row: Tree, draw: Tree) -> Tree:
        if self.recall is not None:
            return self.recall(draw)

        def step(carry: Tree, now: Tree) -> tuple[Tree, None]:
            return self._steps.advance(carry, *now), None

        return scan(step, carry, (row[0], draw), mode="nested")[0]

    def log_potential(self, carry: Tree, row: Tree, draw: Tree) -> Array:
        def step(state: tuple[Tree, Array], now: Tree) -> tuple[tuple[Tree, Array], None]:
            (carry, total), ((row, exists), draw) = state, now
            term = jnp.where(exists, self._steps.log_potential(carry, row, draw), 0.0)
            return (self._steps.advance(carry, row, draw), add_logs(total, term)), None

        return scan(step, (carry, jnp.zeros(())), (row, draw), mode="nested")[0][1]

    def log_link(self, carry: Tree, row: Tree, draw: Tree) -> Array:
        total = jnp.zeros(())
        for j in range(self._memory):
            (now, exists), value = jax.tree.map(lambda a, j=j: a[j], (row, draw))
            total += jnp.where(exists, self._steps.log_link(carry, now, value), 0.0)
            carry = self._steps.advance(carry, now, value)
        return total
