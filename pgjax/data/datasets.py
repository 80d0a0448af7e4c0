"""Named arrays as labelled `xarray` groups, in the layout that ArviZ reads, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pgjax import trees
from pgjax.data.clock import Clock
from pgjax.data.labels import OBSERVATION, Labels
from pgjax.data.reading import Observed

_DIMENSIONS = ("chain", "draw", "unit", "time")
_MEMBERS = "in_series"  # for a panel, whether a unit has a row at a time


def variable_name(name: Any, dimensions: Any) -> str:
    """A `DataTree` allows neither a slash in a name nor the name of a dimension."""
    return f"{name}_" if name in dimensions else str(name).replace("/", ".")


def dataset(
    arrays: Mapping[str, Any],
    leading: Mapping[str, Any],
    labels: Labels | None = None,
    *,
    columns: bool = False,
) -> xr.Dataset:
    """The arrays have the axes `leading`, then the rows that `labels` name, then any others.

    With `columns`, those others take their names from `labels` too.
    """
    coords = {**leading, **(labels.coords if labels else {})}
    front, variables = tuple(coords), {}
    for given, array in arrays.items():
        name = variable_name(given, front)
        array = labels.spread(array, len(leading)) if labels else np.asarray(array)
        sizes = array.shape[len(front) :]
        axes = labels.columns.get(given, {}) if labels and columns else {}
        if tuple(map(len, axes.values())) != sizes:
            axes = {f"{name}_dim_{i}": np.arange(size) for i, size in enumerate(sizes)}
        axes = {variable_name(dim, _DIMENSIONS): index for dim, index in axes.items()}
        variables[name] = (*front, *axes), array
        coords |= axes
    return xr.Dataset(variables, {dim: _storable(index) for dim, index in coords.items()})


def _storable(index: Any) -> np.ndarray:
    values = np.asarray(index)
    return np.array([str(v) for v in values], str) if values.dtype == object else values


def data_groups(observed: Observed) -> dict[str, xr.Dataset]:
    y, inputs, labels = observed
    constant = {} if inputs is None else trees.named(inputs, "inputs")
    groups = {"observed_data": dataset(trees.named(y, OBSERVATION), {}, labels, columns=True)}
    if labels.clock.zone:
        zone, local = labels.clock
        groups["observed_data"].attrs.update(time_zone=zone, local_dates=int(local))
    if constant or labels.units is not None:
        groups["constant_data"] = group = dataset(constant, {}, labels, columns=True)
        if labels.units is not None:
            group[_MEMBERS] = ("unit", "time"), labels.spread(np.ones(len(labels.unit)), 0) == 1
    return groups


def tree(groups: Mapping[str, xr.Dataset], attrs: Mapping[str, Any]) -> xr.DataTree:
    children = {name: xr.DataTree(group) for name, group in groups.items()}
    return xr.DataTree(xr.Dataset(attrs=attrs), children)


def group_of(fit: Any, name: str) -> xr.Dataset:
    if not isinstance(fit, xr.DataTree) or name not in fit.children:
        kept = "; it must have kept some paths" if name == "states" else ""
        raise ValueError(f"This is no result with a group {name!r}. Pass one from pgjax{kept}.")
    return fit.children[name].to_dataset()


def labels_of(fit: xr.DataTree) -> Labels:
    """Those of the data that `fit` was made from."""
    seen = group_of(fit, "observed_data")
    times, members = seen.get_index("time"), _members(fit)
    variables = {**seen.data_vars, **constants_of(fit)}
    columns = {
        str(name): {str(d): a.get_index(d) for d in a.dims if d not in _DIMENSIONS}
        for name, a in variables.items()
    }
    clock = Clock(str(seen.attrs.get("time_zone", "")), bool(seen.attrs.get("local_dates", 0)))
    if members is None:
        return Labels([times], None, columns, clock=clock)
    units = pd.Index(seen["unit"].values)
    return Labels([times[row] for row in members], units, columns, clock=clock)


def constants_of(fit: xr.DataTree) -> dict[Any, xr.DataArray]:
    given = group_of(fit, "constant_data").data_vars if "constant_data" in fit.children else {}
    return {name: array for name, array in given.items() if name != _MEMBERS}


def rows_of(fit: xr.DataTree, array: xr.DataArray, skipped: int = 0) -> np.ndarray:
    """The inverse of `Labels.spread`, for an array that lacks each series' first rows."""
    if (members := _members(fit)) is None:
        return array.values
    members = members & (members.cumsum(1) > skipped)
    columns = group_of(fit, "observed_data").get_index("time").get_indexer(array.get_index("time"))
    return array.values[(slice(None),) * array.dims.index("unit") + (members[:, columns],)]


def _members(fit: xr.DataTree) -> np.ndarray | None:
    if "unit" not in group_of(fit, "observed_data").dims:
        return None
    return group_of(fit, "constant_data")[_MEMBERS].values.astype(bool)
