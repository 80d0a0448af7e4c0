"""Filling a series up to one of a few lengths, so that one more row seldom compiles again.

The added rows have no observation. Their states integrate to one, which leaves the posterior of
all else as it was, provided that the model's transition can run on without data.
"""

from pgjax.model.target import ModelTarget
from pgjax.structure.finite import lattice_of
from pgjax.structure.linear import linear_state

_SHORTEST, _LENGTHS_PER_DOUBLING, _MOST_ADDED = 64, 4, 1024


def padded_length(rows: int) -> int | None:
    if rows < _SHORTEST:
        return None
    step = min(2 ** (rows.bit_length() - 1) // _LENGTHS_PER_DOUBLING, _MOST_ADDED)
    return -(-rows // step) * step


def is_harmless(target: ModelTarget, reduced: ModelTarget) -> bool:
    """A factor would count again in each row, and nonlinear dynamics may leave their support."""
    return not target.layout.has_factors and bool(lattice_of(reduced) or linear_state(reduced))
