"""Plots of states, forecasts, residuals and update rates. They need the `plots` extra."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from scipy import stats

from pgjax.data.datasets import group_of

_LEVELS = (0.9, 0.5)
_MOST_PANELS, _MOST_LAGS, _BINS = 6, 36, 10
_LEGEND = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 4, "frameon": False}
_HISTORY = 4  # horizons of data before a forecast


def plot_states(
    fit: xr.DataTree,
    name: str | None = None,
    *,
    transform: Callable[[Any], Any] | None = None,
    unit: Any = None,
    ax: Any = None,
) -> Any:
    """Draw each state's median and its 50% and 90% bands, over the data. Returns the axes.

    Args:
        fit: a result of `sample`, `simulate` or `particle_filter`.
        name: one part of the state. By default, up to six parts and coordinates get a panel each.
        transform: takes the draws to another scale, as `np.exp` does a log rate.
        unit: the series of a panel to show; by default the first.
        ax: the axes to draw in, one for each panel.
    """
    states = _of_unit(group_of(fit, "states"), unit)
    if transform is not None:
        states = states.map(lambda draws: draws.copy(data=np.asarray(transform(draws.values))))
    curves = _curves(states, name)
    data = _curves(_of_unit(group_of(fit, "observed_data"), unit)) if "observed_data" in fit else {}
    axes = _axes(ax, len(curves))
    for axis, (label, draws) in zip(axes, curves.items(), strict=False):
        median = _bands(axis, draws, label)
        if data:
            title, series = max(data.items(), key=lambda item: _fit_of(median, item[1]))
            # A state on another scale, such as a log variance, gets the data on a second axis.
            own = axis if _fit_of(median, series) > 0 and not _is_flag(draws) else axis.twinx()
            _points(own, series)
            if own is not axis:
                own.set_ylabel(title, color="0.4", parse_math=False)
                axis.set_zorder(own.get_zorder() + 1)
                axis.patch.set_visible(False)
    axes[0].legend(**_LEGEND)
    return axes[0] if len(axes) == 1 else axes


def plot_components(fit: xr.DataTree, *, unit: Any = None, ax: Any = None) -> Any:
    """Draw the data and then each component of a `models.structural` fit. Returns the axes."""
    states = _of_unit(group_of(fit, "states"), unit)
    names = [str(name) for name in states.data_vars]
    terms = [
        n for n in names if states[n].ndim == 3 and not any(n.startswith(f"{m}_") for m in names)
    ]
    if not terms:
        raise ValueError(
            "The fit has no component that is one number at each time. Use plot_states."
        )
    axes = _axes(ax, len(terms) + 1, most=len(terms) + 1)
    title, series = next(iter(_curves(_of_unit(group_of(fit, "observed_data"), unit)).items()))
    _points(axes[0], series)
    axes[0].set_ylabel(title, parse_math=False)
    for axis, name in zip(axes[1:], terms, strict=False):
        _bands(axis, states[name], name)
    return axes


def plot_forecast(
    forecast: xr.DataTree,
    name: str | None = None,
    *,
    history: int | None = None,
    unit: Any = None,
    ax: Any = None,
) -> Any:
    """Draw the bands of a `forecast` after its last `history` observations. Returns the axes."""
    curves = _curves(_of_unit(group_of(forecast, "predictions"), unit), name)
    data = _curves(_of_unit(group_of(forecast, "observed_data"), unit), name)
    axes = _axes(ax, len(curves))
    for axis, (label, draws) in zip(axes, curves.items(), strict=False):
        _bands(axis, draws, label)
        series = data.get(label, next(iter(data.values())))
        _points(axis, series.tail(time=history or max(_HISTORY * draws.sizes["time"], 40)))
    axes[0].legend(**_LEGEND)
    return axes[0] if len(axes) == 1 else axes


def plot_residuals(
    residuals: xr.Dataset, name: str | None = None, *, unit: Any = None, ax: Any = None
) -> Any:
    """Draw the standardized errors, their autocorrelation and the histogram of the PIT.

    The shaded bands hold 95% of what a right model gives. Returns the three axes.

    Args:
        residuals: the result of `residuals`.
        name: one column or part of y; by default the first.
        unit: the series of a panel to show; by default the first.
        ax: three axes to draw in.
    """
    if not (isinstance(residuals, xr.Dataset) and {"pit", "standardized"} <= residuals.keys()):
        raise ValueError("This is no result of pgjax.residuals. Pass one.")
    own = _of_unit(residuals, unit)
    extra = [dim for dim in own["pit"].dims if dim != "time"]
    own = (
        own.isel(dict.fromkeys(extra, 0))
        if name is None
        else own.sel({dim: name for dim in extra[:1]})
    )
    errors, pit = own["standardized"], own["pit"].dropna("time").values
    course, lagged, histogram = axes = _axes(ax, 3, sharex=False)
    shade = {"color": "C0", "alpha": 0.15, "linewidth": 0}
    course.axhspan(-1.96, 1.96, **shade)
    _points(course, errors)
    course.set_ylabel("standardized error")
    lags = np.arange(1, max(min(len(pit) // 4, _MOST_LAGS), 1) + 1)
    series = errors.to_series()
    lagged.axhspan(-1.96 / np.sqrt(len(pit)), 1.96 / np.sqrt(len(pit)), **shade)
    lagged.vlines(lags, 0, [series.autocorr(lag) for lag in lags], "0.35")
    lagged.set(xlabel="lag", ylabel="autocorrelation")
    histogram.axhspan(*stats.binom.interval(0.95, len(pit), 1 / _BINS), **shade)
    histogram.hist(pit, np.linspace(0, 1, _BINS + 1), histtype="step", color="0.35")
    histogram.set(xlabel="PIT", ylabel="count")
    return axes


def plot_update_rate(fit: xr.DataTree, *, unit: Any = None, ax: Any = None) -> Any:
    """Draw each chain's share of sweeps that changed the path at each time. Returns the axes."""
    rate = _of_unit(group_of(fit, "sample_stats")[["update_rate"]], unit)["update_rate"]
    axis = _axes(ax, 1)[0]
    axis.plot(_times(rate), rate.transpose("time", ...), color="C0", alpha=0.5, linewidth=0.8)
    axis.set(ylim=(0, 1), ylabel="update rate")
    return axis


def _of_unit(group: Any, unit: Any) -> Any:
    if "unit" not in group.dims:
        if unit is not None:
            raise ValueError("The result is no panel. Leave out `unit`.")
        return group
    series = group.isel(unit=0) if unit is None else group.sel(unit=unit)
    return series.dropna("time", how="all")


def _curves(group: Any, name: str | None = None) -> dict[str, xr.DataArray]:
    """Each scalar series in `group`, by its label."""
    if name is not None and name not in group.data_vars:
        raise ValueError(f"There is no variable {name!r}. Choose one of {list(group.data_vars)}.")
    curves = {}
    for variable in group.data_vars if name is None else [name]:
        array = group[variable]
        extra = [dim for dim in array.dims if dim not in ("chain", "draw", "time")]
        for place in np.ndindex(*(array.sizes[dim] for dim in extra)):
            curve = array.isel(dict(zip(extra, place, strict=True)))
            index = ", ".join(str(curve[dim].item()) for dim in extra)
            curves[f"{variable}[{index}]" if extra else str(variable)] = curve
    return curves


def _axes(given: Any, count: int, sharex: bool = True, most: int = _MOST_PANELS) -> list[Any]:
    if given is not None:
        return list(np.ravel(given))
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: install pgjax with its `plots` extra.") from error
    count = min(count, most)
    size = 9, 1.4 + 1.8 * count
    grid = pyplot.subplots(count, sharex=sharex, squeeze=False, figsize=size, layout="constrained")
    return list(grid[1].ravel())


def _times(series: xr.DataArray) -> np.ndarray:
    times = series["time"].values
    return times if times.dtype.kind in "iufM" else np.char.replace(times.astype(str), "$", r"\$")


def _is_flag(draws: xr.DataArray) -> bool:
    return bool(((draws == 0) | (draws == 1) | draws.isnull()).all())


def _bands(axis: Any, draws: xr.DataArray, label: str) -> xr.DataArray:
    times, table = _times(draws), draws.values.reshape(-1, draws.sizes["time"]).astype(float)
    quantile = np.nanquantile if np.isnan(table).any() else np.quantile
    # The median of a regime is all or nothing, and its mean is its probability.
    is_flag = _is_flag(draws)
    for level in () if is_flag else _LEVELS:
        low, high = quantile(table, [(1 - level) / 2, (1 + level) / 2], axis=0)
        if len(times) == 1:
            axis.vlines(times, low, high, "C0", linewidth=8, alpha=0.3, label=f"{level:.0%} band")
        else:
            shade = {"color": "C0", "alpha": 0.65 - level / 2, "linewidth": 0}
            axis.fill_between(times, low, high, label=f"{level:.0%} band", **shade)
    centre = np.nanmean(table, axis=0) if is_flag else quantile(table, 0.5, axis=0)
    style = {"color": "C0", "marker": "o" if len(times) == 1 else None}
    axis.plot(times, centre, label="probability" if is_flag else "median", **style)
    axis.set_ylabel(label, parse_math=False)
    return xr.DataArray(centre, {"time": draws["time"].values})


def _points(axis: Any, series: xr.DataArray) -> None:
    size = 4 if len(series) < 300 else 2
    axis.plot(_times(series), series, ".", color="0.35", markersize=size, zorder=1, label="data")


def _fit_of(curve: xr.DataArray, series: xr.DataArray) -> float:
    """Positive if `curve` is on the scale of `series`, and follows it."""
    return float(series.var() - ((series - curve) ** 2).mean()) / float(series.var() + 1e-300)
