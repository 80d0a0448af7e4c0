"""A user's series and inputs, as stacked arrays with their labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import xarray as xr

from pgjax.data import arrays, calendar
from pgjax.data.clock import clock_of
from pgjax.data.labels import Labels
from pgjax.data.panel import by_unit, matched
from pgjax.data.spelling import as_times
from pgjax.data.tables import familiar
from pgjax.trees import Tree


class Observed(NamedTuple):
    """In the precision that they came in."""

    y: Tree
    inputs: Tree
    labels: Labels


def read(y: Any, inputs: Any, *, panel: bool, parts: bool = False, name: str = "y") -> Observed:
    """Tables become arrays. `parts` says what a dict holds in a panel: see `by_unit`.

    `name` is what errors call `y`.
    """
    y, inputs, labels = read_with_zones(y, inputs, panel=panel, parts=parts, name=name)
    clock = clock_of(labels.times)
    times = [clock.stored(index) for index in labels.times]
    return Observed(y, inputs, replace(labels, times=times, clock=clock))


def read_with_zones(y: Any, inputs: Any, *, panel: bool, parts: bool, name: str) -> Observed:
    """As `read`, but times keep their zone."""
    if not panel:
        return _series(y, inputs, name, "")
    series = by_unit(y, name, parts=parts)
    if not series:
        raise ValueError("y is empty. Give at least one series.")
    rows = dict.fromkeys(series)
    if inputs is not None:
        named = isinstance(inputs, Mapping) and inputs.keys().isdisjoint(series)
        rows = matched(by_unit(inputs, "inputs", parts=named), list(series), "inputs")
    series = {unit: familiar(series[unit], f"{name} of unit {unit}") for unit in series}
    rows = {unit: familiar(rows[unit], f"inputs of unit {unit}") for unit in rows}
    first = next(iter(series))
    units = [
        _series(
            like(series[unit], _names(series[first]), f"{name} of unit {unit}"),
            like(rows[unit], _names(rows[first]), f"inputs of unit {unit}"),
            name,
            f" of unit {unit}",
        )
        for unit in series
    ]
    shapes = [jax.tree.map(lambda a: a.shape[1:], unit[:2]) for unit in units]
    for unit, shape in zip(series, shapes, strict=True):
        if shape != shapes[0]:
            raise ValueError(
                f"Rows of (y, inputs) have shapes {shape} in unit {unit}, but {shapes[0]} in "
                f"unit {first}. Give every unit the same columns, with NaN for those it lacks."
            )
    y, inputs = jax.tree.map(lambda *rows: np.concatenate(rows), *(unit[:2] for unit in units))
    times = [unit.labels.times[0] for unit in units]
    names = pd.Index(list(series), tupleize_cols=False)
    return Observed(y, inputs, Labels(times, names, units[0].labels.columns))


def like(table: Any, columns: list[Any] | None, name: str) -> Any:
    """`table` with these `columns`, in this order."""
    table = familiar(table, name)
    if columns is None or (own := _names(table)) is None or own == columns:
        return table
    if sorted(map(str, own)) != sorted(map(str, columns)):
        raise ValueError(f"The columns of {name} are {own}, but must be {columns}.")
    return table.rename(columns=str)[list(map(str, columns))]


def _names(table: Any) -> list[Any] | None:
    return list(table.columns) if isinstance(table, pd.DataFrame) else None


def _series(y: Any, inputs: Any, title: str, where: str) -> Observed:
    indexes: dict[str, pd.Index] = {}
    columns: dict[str, dict[str, Any]] = {}

    def convert(value: Any, name: str, variable: str) -> Tree:
        value = familiar(value, name + where)
        if arrays.has_parts(value):
            parts = [
                convert(part, f"{name}[{i}]", f"{variable}_{i}") for i, part in enumerate(value)
            ]
            return arrays.same_tuple(value, parts)
        if isinstance(value, xr.Dataset):
            value = dict(value.data_vars)
        if isinstance(value, Mapping):
            return {part: convert(value[part], f"{name}[{part!r}]", str(part)) for part in value}
        if isinstance(value, xr.DataArray) and value.ndim:
            value = value.transpose(_time_dimension(value), ...)
            columns[variable] = {str(dim): value.get_index(dim) for dim in value.dims[1:]}
            indexes[name + where] = _time_index(value)
        elif isinstance(value, pd.Series | pd.DataFrame):
            if isinstance(value, pd.DataFrame):
                columns[variable] = {f"{variable}_dim_0": value.columns.to_flat_index()}
            indexes[name + where] = value.index
        return arrays.as_arrays(value, name + where)

    y, inputs = (
        convert(y, title, title),
        None if inputs is None else convert(inputs, "inputs", "inputs"),
    )
    length = arrays.common_length(y, inputs, where)
    observed = Observed(y, inputs, Labels([_common_times(indexes, length)], None, columns))
    if title == "y":
        arrays.check_finite(y, title + where)
    return observed


def _time_dimension(array: xr.DataArray) -> Any:
    dated = (dim for dim in array.dims if dim == "time" or array[dim].dtype.kind == "M")
    return next(dated, array.dims[0])


def _time_index(array: xr.DataArray) -> pd.Index:
    """That of the first dimension or, if it has none, the one coordinate of dates along it."""
    dim = array.dims[0]
    dated = [c for c in array.coords.values() if c.dims == (dim,) and c.dtype.kind == "M"]
    return (
        dated[0].to_index()
        if dim not in array.indexes and len(dated) == 1
        else array.get_index(dim)
    )


def _common_times(indexes: dict[str, pd.Index], length: int) -> pd.Index:
    """The one index that the data have. Plain row numbers agree with any."""
    plain = pd.RangeIndex(length)
    own = {name: _times(index, name) for name, index in indexes.items() if not index.equals(plain)}
    first, times = next(iter(own.items()), ("", plain))
    for name, other in own.items():
        # Two indexes agree on the instants or, as whole days, on the dates.
        clocks = clock_of([times, other]), clock_of([times])
        agree = ((clock.stored(times) == clock.stored(other)).all() for clock in clocks)
        if not (times.equals(other) or any(agree)):
            ours, theirs = (clocks[0].stored(index) for index in (times, other))
            row = next((i for i in range(length) if ours[i] != theirs[i]), 0)
            raise ValueError(
                f"The indexes differ in row {row}: {first} has {calendar.show(times[row])}, and "
                f"{name} has {calendar.show(other[row])}. Align them, for example with .reindex()."
            )
    return times


def _times(index: pd.Index, name: str) -> pd.Index:
    if index.nlevels > 1:
        raise ValueError(
            f"The index of {name} has {index.nlevels} levels. For several series pass "
            "panel=True; for one, make the index a single date."
        )
    times = as_times(index, f"The index of {name}")
    calendar.check_times(times, f"The index of {name}")
    return times
