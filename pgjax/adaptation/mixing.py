"""How well θ mixed in a window of warm-up."""

import numpy as np
from numpyro.diagnostics import effective_sample_size

from pgjax.samplers.window import Window


def draws_per_effective(window: Window) -> float:
    """For the slowest coordinate of z."""
    with np.errstate(all="ignore"):
        ess = effective_sample_size(window.z) if window.z.size else np.nan
        return float(np.nan_to_num(len(window.draws) / ess, nan=1.0).max())


def is_skewed(window: Window) -> bool:
    """A sign of a curved ridge, whose ends a proposal takes longer to learn."""
    z = window.draws - window.draws.mean(0)
    return bool((np.abs((z**3).mean(0)) > 0.8 * z.std(0) ** 3).any())
