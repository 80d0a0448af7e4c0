"""A matrix with a known pattern of zeros, applied by slices, so that a shift costs a shift."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pgjax import trees


class _Run(NamedTuple):
    """Successive rows, from each of which to the next a column either stays or moves on by one."""

    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    columns: tuple[int, ...]
    moves: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Sparse(trees.Node):
    values: list[Array]  # (rows, columns) for each run
    runs: tuple[_Run, ...]
    static = ("runs",)

    @classmethod
    def of(cls, matrix: Array, pattern: np.ndarray) -> "Sparse":
        values, top = [], 0
        for count, columns, moves in (runs := _runs(pattern)):
            rows = np.arange(count)[:, None]
            values.append(matrix[top + rows, np.array(columns, int) + rows * np.array(moves, int)])
            top += count
        return cls(values, runs)

    def times(self, other: Array, axis: int = 0) -> Array:
        """Applied to each vector along this `axis` of `other`."""
        pieces, others = [], [k for k in range(other.ndim) if k != axis]
        for (count, columns, moves), values in zip(self.runs, self.values, strict=True):
            terms: list[Any] = [
                jnp.expand_dims(values[:, k], others)
                * lax.slice_in_dim(other, column, column + (count if move else 1), axis=axis)
                for k, (column, move) in enumerate(zip(columns, moves, strict=True))
            ]
            shape = *other.shape[:axis], count, *other.shape[axis + 1 :]
            pieces.append(sum(terms[1:], terms[0]) if terms else jnp.zeros(shape))
        return jnp.concatenate(pieces or [lax.slice_in_dim(other, 0, 0, axis=axis)], axis)


def _runs(pattern: np.ndarray) -> tuple[_Run, ...]:
    runs: list[_Run] = []
    for row in pattern:
        columns = np.flatnonzero(row)
        if runs and len(columns) == len((last := runs[-1]).columns):
            moves = (columns - last.columns) / last.count
            if np.isin(moves, (0, 1)).all() and (last.count == 1 or (moves == last.moves).all()):
                runs[-1] = _Run(last.count + 1, last.columns, tuple(map(int, moves)))
                continue
        runs.append(_Run(1, tuple(map(int, columns)), (0,) * len(columns)))
    return tuple(runs)
