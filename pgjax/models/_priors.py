"""What the ready models' priors share."""

from typing import Any

import jax
import numpy as np

from pgjax.components import Scale
from pgjax.data.arrays import as_arrays

_ROUNDING = 1e-12  # of a value: what sums and differences may leave of an error in 64 bits


def replaced(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(given.keys() - defaults.keys()):
        raise TypeError(f"This model has no parameter {unknown[0]!r}. It has {list(defaults)}.")
    return defaults | given


def centre_and_spread(y: Any) -> tuple[float, float]:
    """Of the values in `y`, so that a default prior suits data in any unit."""
    given = np.concatenate([np.ravel(part) for part in jax.tree.leaves(as_arrays(y, "y"))])
    rounding = (
        max(4 * float(np.finfo(given.dtype).eps), _ROUNDING) if given.dtype.kind == "f" else 0
    )
    values = given[np.isfinite(given)].astype(float)
    if len(values) < 2 or np.ptp(values) <= rounding * np.abs(values).max():
        raise ValueError(
            "y is flat, up to rounding. It sets the scale of the default priors, so it needs "
            "values that differ. If its last digits are meant, subtract its mean."
        )
    return float(values.mean()), float(values.std())


def scale_of(y: Any) -> Scale:
    centre, spread = centre_and_spread(y)
    values = np.ravel(as_arrays(y, "y")).astype(float)
    steps = np.diff(values[np.isfinite(values)])
    return Scale(centre, spread, float(np.sqrt(np.mean(steps**2))), 10 * spread)
