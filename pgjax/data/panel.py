"""Splitting a panel, in any of the forms that people hold one, into its series."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pgjax.data.spelling import holds_dates
from pgjax.data.tables import familiar

Series = dict[Any, Any]  # by unit


def by_unit(data: Any, name: str, *, parts: bool) -> Series:
    """With `parts`, a dict holds named parts that are each a panel; otherwise it holds units."""
    data = familiar(data, name)
    if isinstance(data, xr.Dataset | xr.DataArray):
        if "unit" not in data.dims:
            raise ValueError(f"{name} has no dimension 'unit'. Rename the one that lists series.")
        units = data.get_index("unit")
        return _unique([(u, data.isel(unit=i, drop=True)) for i, u in enumerate(units)], name)
    if isinstance(data, pd.Series | pd.DataFrame):
        return _from_table(data, name)
    if isinstance(data, Mapping):
        return _from_parts(data, name) if parts else dict(data)
    first = data[:1] if hasattr(data, "__len__") else [0]
    if any(not isinstance(series, Mapping | list) and np.ndim(series) == 0 for series in first):
        raise ValueError(
            f"With panel=True, {name} must hold several series. Give a list or dict of them, or "
            "a table indexed by unit and time."
        )
    return dict(enumerate(data if isinstance(data, list | tuple) else np.asanyarray(data)))


def _from_table(table: Any, name: str) -> Series:
    if table.index.nlevels == 1 and table.ndim == 2:
        return _unique(list(table.items()), name)
    if table.index.nlevels != 2:
        raise ValueError(
            f"With panel=True, {name} needs an index of two levels. Call "
            ".set_index([unit, time]) on the table, or give one column for each unit."
        )
    first, second = table.index.levels
    # Text such as "2019/20" may name a unit, whose rows are then numbered.
    numbered = first.inferred_type == "string" and second.dtype.kind in "iufm"
    dated = holds_dates(first) and not holds_dates(second) and not numbered
    timed = str(table.index.names[0]).lower() in ("time", "date", "year", "month", "week", "day")
    level = int(timed or dated or table.index.names[1] == "unit")
    for row in np.flatnonzero(table.index.codes[level] < 0):
        raise ValueError(f"The unit of {name} is missing in row {row}. Give that row its unit.")
    groups = table.groupby(level=level, sort=False, observed=True)
    return {unit: rows.droplevel(level) for unit, rows in groups}


def _from_parts(data: Mapping[Any, Any], name: str) -> Series:
    panels = {part: by_unit(data[part], f"{name}[{part!r}]", parts=False) for part in data}
    first = next(iter(panels.values()), {})
    panels = {part: matched(p, list(first), f"{name}[{part!r}]") for part, p in panels.items()}
    return {unit: {part: panel[unit] for part, panel in panels.items()} for unit in first}


def matched(series: Series, units: list[Any], name: str) -> Series:
    """`series` for exactly these `units`: by label, or in order if it has no labels."""
    if set(series) == set(units):
        return {unit: series[unit] for unit in units}
    if list(series) == list(range(len(units))):
        return dict(zip(units, series.values(), strict=True))
    odd = next(unit for unit in [*units, *series] if (unit in series) != (unit in units))
    raise ValueError(f"Unit {odd!r} is in only one of y and {name}. Give both the same units.")


def _unique(pairs: list[tuple[Any, Any]], name: str) -> Series:
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"Two units of {name} have the same label. Give each its own.")
    return dict(pairs)
