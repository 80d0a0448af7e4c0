"""Tables and series of polars and Arrow, in the forms that pandas and NumPy give them."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

_LABELLED = pd.Series | pd.DataFrame | pd.Index | xr.DataArray | xr.Dataset


def familiar(data: Any, name: str) -> Any:
    """A table becomes one of pandas, and a series its values. All else stays as it is."""
    arrow = hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")
    if arrow and not isinstance(data, _LABELLED):
        if not hasattr(data, "columns"):
            return _values(data)
        names = data.column_names if hasattr(data, "column_names") else data.columns
        data = pd.DataFrame({column: _values(data[column]) for column in names})
    if isinstance(data, pd.DataFrame) and data.columns.empty:
        raise ValueError(
            f"{name} is a table with no column. If it comes from a file, check the separator, as "
            "in pd.read_csv(..., sep=';')."
        )
    return data


def _values(series: Any) -> Any:
    if (array := np.asarray(series)).dtype.kind in "biuf":
        return array
    # Python's objects keep their time zone, which NumPy drops.
    return series.to_pylist() if hasattr(series, "to_pylist") else series.to_list()
