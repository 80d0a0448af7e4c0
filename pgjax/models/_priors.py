"""What the ready models' priors share."""

from typing import Any

import numpy as np

from pgjax.frontends.data import as_arrays


def replaced(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(given.keys() - defaults.keys()):
        raise TypeError(f"This model has no parameter {unknown[0]!r}. It has {list(defaults)}.")
    return defaults | given


def centre_and_spread(y: Any) -> tuple[float, float]:
    """Of the values in `y`, so that a default prior suits data in any unit."""
    values = np.asarray(as_arrays(y, "y"), float)
    values = values[np.isfinite(values)]
    if len(values) < 2 or values.std() == 0:
        raise ValueError("y sets the scale of the default priors, so it needs values that differ.")
    return float(values.mean()), float(values.std())
