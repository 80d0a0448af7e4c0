"""The data behind a fit, and the times and inputs ahead of it."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import xarray as xr

from pgjax.frontends import calendar
from pgjax.frontends.forms import variants
from pgjax.frontends.functions import OBSERVATION
from pgjax.frontends.labels import Labels
from pgjax.frontends.panel import by_unit, matched
from pgjax.frontends.reading import Observed, like, read
from pgjax.inference import datasets
from pgjax.kernels.options import check_count
from pgjax.numerics import trees
from pgjax.numerics.trees import Tree


def fitted_data(fit: xr.DataTree, inputs: Any) -> Observed:
    """The data that `fit` holds. `inputs` stand in for its own."""
    labels = datasets.labels_of(fit)

    def restored(arrays: Mapping[Any, xr.DataArray], default: str) -> Tree:
        rows = {str(name): datasets.rows_of(fit, array) for name, array in arrays.items()}
        return rows[default] if list(rows) == [default] else rows or None

    y = restored(datasets.group_of(fit, "observed_data").data_vars, OBSERVATION)
    observed = Observed(y, restored(datasets.constants_of(fit), "inputs"), labels)
    if inputs is None:
        return observed
    rows, own = _inputs_like(observed, inputs)
    if list(own.lengths) != list(labels.lengths):
        raise ValueError(f"inputs has {own.lengths} rows, but the fit has {labels.lengths}.")
    return Observed(y, rows, labels)


def _inputs_like(past: Observed, inputs: Any) -> tuple[Tree, Labels]:
    """New inputs in the form of the `past` ones, and their times."""

    def shapes(tree: Tree) -> dict[str, tuple[int, ...]]:
        return {name: a.shape[1:] for name, a in trees.named(tree, "inputs").items()}

    rows, own = _read_inputs(inputs, past.labels)
    for form in variants(Observed(None, rows, own)):
        if shapes(form.inputs) == shapes(past.inputs):
            return form.inputs, own
    raise ValueError(
        f"Rows of inputs have the shapes {shapes(rows)}, but the fit's have {shapes(past.inputs)}. "
        "Give the same columns."
    )


def _read_inputs(inputs: Any, labels: Labels) -> tuple[Tree, Labels]:
    """With the units and columns that `labels` has, in its order."""
    axes = list(labels.columns.get("inputs", {}).values())
    named = list(axes[0]) if len(axes) == 1 and axes[0].dtype.kind not in "iu" else None
    if labels.units is None:
        rows, _, own = read(like(inputs, named, "inputs"), None, panel=False, name="inputs")
        return rows, own
    parts = isinstance(inputs, Mapping) and inputs.keys().isdisjoint(labels.units)
    series = matched(by_unit(inputs, "inputs", parts=parts), list(labels.units), "inputs")
    series = {unit: like(rows, named, "inputs") for unit, rows in series.items()}
    rows, _, own = read(series, None, panel=True, name="inputs")
    return rows, own


def future_of(past: Observed, horizon: Any, inputs: Any) -> tuple[Tree, Labels]:
    """The future inputs as arrays, and the future times."""
    labels, rows = past.labels, None
    given: list[Any] = [None] * len(labels.times)
    if inputs is not None:
        rows, own = _inputs_like(past, inputs)
        given = list(own.times)
    elif horizon is None:
        raise ValueError("Give a horizon: a number of steps, or the future times.")
    times = [_ahead(own, horizon, index) for own, index in zip(labels.times, given, strict=True)]
    return rows, replace(labels, times=times)


def _ahead(own: pd.Index, horizon: Any, given: pd.Index | None) -> pd.Index:
    count = len(given) if horizon is None and given is not None else horizon
    if isinstance(count, numbers.Number):
        check_count("horizon", count, 1)
        unlabelled = given is None or given.equals(pd.RangeIndex(len(given)))
        times = calendar.following(own, int(count)) if unlabelled else given[:count]  # pyright: ignore[reportOptionalSubscript, reportArgumentType]
    else:
        times = calendar.as_times(pd.Index(horizon))
        count = len(times)
        check_count("The number of future times", count, 1)
    if given is not None and len(given) != count:
        raise ValueError(
            f"The horizon is {count} steps, but inputs has {len(given)} rows. Give one row for "
            "each future time, and none for the past."
        )
    if own.dtype.kind in "iufmM":
        calendar.check_times(own.append(times), "the series followed by its future times")
    return pd.Index(times)
