"""Starting values for θ, from a dict or from an earlier fit."""

from typing import Any

import numpy as np
import xarray as xr

from pgjax.data.datasets import group_of, variable_name
from pgjax.model.layout import Layout


def starting_values(init: Any, layout: Layout, num_chains: int) -> list[dict[str, np.ndarray]]:
    """One dict for all chains, or one for each: the last draws of an earlier fit.

    A parameter that the fit lacks, or has in another shape, starts from its prior.
    """
    if not isinstance(init, xr.DataTree):
        init = {} if init is None else init
        layout.checked_parameters(init, "init")
        return [{name: np.asarray(value) for name, value in init.items()}]
    posterior = group_of(init, "posterior")
    draws = parameter_draws(posterior, {name: p.shape for name, p in layout.parameters.items()})
    if layout.parameters and not draws:
        raise ValueError(
            f"The fit in init has none of the parameters {list(layout.parameters)} in their "
            "shapes. Give a fit of this model, or a dict of values."
        )
    chains, count = (posterior.sizes[dim] for dim in ("chain", "draw"))
    if count == 0:
        raise ValueError("The fit in init has no draws. Give another, or a dict of values.")
    chain, turn = np.arange(num_chains) % chains, np.arange(num_chains) // chains
    draw = count - 1 - turn * (count // (2 * turn.max() + 1))
    return [{n: a[c, d] for n, a in draws.items()} for c, d in zip(chain, draw, strict=True)]


def parameter_draws(
    posterior: xr.Dataset, shapes: dict[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    """Those parameters that `posterior` holds in these shapes, with leading axes (chain, draw)."""
    stored = {name: posterior.get(variable_name(name, ("chain", "draw"))) for name in shapes}
    return {n: a.values for n, a in stored.items() if a is not None and a.shape[2:] == shapes[n]}
