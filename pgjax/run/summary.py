"""A fit in a few lines of text."""

import numpy as np
import pandas as pd
import xarray as xr

from pgjax.data.calendar import show
from pgjax.data.datasets import group_of
from pgjax.run.health import element_names

_MOST_ROWS = 30


def summary(fit: xr.DataTree) -> pd.DataFrame:
    """Each parameter's mean, standard deviation, central 90% interval, ESS and R-hat."""
    stats, rows = group_of(fit, "sample_stats"), {}
    for name, draws in group_of(fit, "posterior").data_vars.items():
        table = draws.values.reshape(np.prod(draws.shape[:2]), -1).astype(float)
        columns = table.mean(0), table.std(0), *np.quantile(table, [0.05, 0.95], axis=0)
        names = element_names(str(name), draws.shape[2:], np.arange(table.shape[1]))
        rows.update(zip(names, np.transpose(columns), strict=True))
    moments = pd.DataFrame(list(rows.values()), list(rows), pd.Index(["mean", "sd", "5%", "95%"]))
    return moments.join(stats[["ess", "r_hat"]].to_dataframe())


def print_summary(fit: xr.DataTree) -> None:
    """Print `summary`, the acceptance rate, how well the path mixed, and the verdict."""
    stats, table = group_of(fit, "sample_stats"), summary(fit)
    lines = [f"{stats.sizes['chain']} chains of {stats.sizes['draw']} draws"]
    lines += [fit.attrs["sampler"]] if "sampler" in fit.attrs else []
    if len(table):
        formats = {"ess": "{:.0f}".format, "r_hat": "{:.3f}".format}
        number = (
            "{:.4g}".format
            if not np.any(table["mean"].abs() > 1e3 * table["sd"])
            else "{:.10g}".format
        )
        lines.append(table.to_string(formatters=formats, float_format=number, max_rows=_MOST_ROWS))  # pyright: ignore[reportCallIssue, reportArgumentType]
    if "accepted" in stats:
        lines.append(f"Acceptance of the parameter move: {stats['accepted'].values.mean():.2f}")
    ess, r_hat = stats["state_ess"].to_series(), stats["state_r_hat"].to_series()
    if ess.notna().any():
        lines.append(f"Evenly spaced states: smallest ESS {ess.min():.0f}, R-hat {r_hat.max():.3f}")
    rate = stats["update_rate"].mean("chain").to_series().dropna()
    place = rate.idxmin()
    place = f"{show(place[1])} in unit {place[0]}" if isinstance(place, tuple) else show(place)
    by_time = np.asarray(rate.groupby(level="time").mean(), float)
    parts = (f"{part.mean():.2f}" for part in np.array_split(by_time, min(len(by_time), 10)))
    lines.append(f"Update rate of the path, from start to end: {' '.join(parts)}")
    lines.append(f"Lowest update rate: {rate.min():.2f}, at {place}")
    print(*lines, _verdict(fit), sep="\n")


def _verdict(fit: xr.DataTree) -> str:
    if fit.attrs["problems"]:
        return f"Not converged. {fit.attrs['problems']}"
    if not fit.attrs["complete"]:
        return "The run is incomplete."
    return "No sign of poor mixing." if fit.attrs["converged"] else "Too few draws to judge."
