"""The times of a series: reading them, checking their order and spacing, and continuing them."""

import contextlib
import re
from typing import Any

import numpy as np
import pandas as pd

_REGULAR_SHARE = 0.75  # of the steps; a series with fewer equal ones is irregular on purpose
_YEARS = range(1000, 3000)
_COUNTERS = re.compile("year|quarter|month|week", re.IGNORECASE)


def as_times(index: pd.Index) -> pd.Index:
    """Dates in any form as plain timestamps, which netCDF can hold. Other labels stay."""
    times: Any = index
    if times.inferred_type in ("string", "date", "datetime"):
        with contextlib.suppress(ValueError):
            times = pd.to_datetime(times, format="ISO8601")
    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    if getattr(times, "tz", None) is not None:
        # Local clocks repeat an hour each autumn, so only whole days keep them.
        daily = (times == times.normalize()).all()
        times = times.tz_localize(None) if daily else times.tz_convert(None)
    return pd.Index(np.asarray(times), name=index.name)


def show(time: Any) -> str:
    return str(time).removesuffix(" 00:00:00")


def check_times(times: pd.Index, name: str) -> None:
    if times.dtype.kind not in "iufmM":
        return
    values = times.to_numpy()
    for row in np.flatnonzero(times.isna()):
        raise ValueError(f"The index of {name} is missing in row {row}. Give that row its time.")
    for row in np.flatnonzero(values[1:] <= values[:-1]) + 1:
        remedy = "Sort it with .sort_index()"
        if values[row] == values[row - 1]:
            remedy = "Merge the repeated rows or, for several series, pass panel=True"
        elif times.dtype.kind in "iu":
            remedy += " or, if these are only row numbers, call .reset_index(drop=True)"
        raise ValueError(
            f"The index of {name} does not increase at row {row}: {show(times[row])} follows "
            f"{show(times[row - 1])}. {remedy}."
        )
    steps = _calendar_steps(times)
    if steps is None or (steps % steps.min()).any():
        return
    holes = np.flatnonzero(steps > steps.min()) + 1
    if 0 < len(holes) <= max((1 - _REGULAR_SHARE) * len(steps), 1):
        row = holes[0]
        raise ValueError(
            f"The index of {name} is regular but for a hole before row {row}: "
            f"{show(times[row])} follows {show(times[row - 1])}. Each row is one step of the "
            "model, so add the missing rows as NaN, with .reindex() or .asfreq(). If the uneven "
            "steps are meant, pass .to_numpy()."
        )


def _calendar_steps(times: pd.Index) -> np.ndarray | None:
    """The steps in years, months or weeks, if the times count those and are enough to tell."""
    if len(times) < 4:
        return None
    if times.dtype.kind == "M":
        months, days = _months(times), np.diff(times.to_numpy().astype("M8[D]").astype(int))
        if months is not None:
            return np.diff(months)
        return days if days.all() and not (days % 7).any() else None
    values = times.to_numpy()
    if times.dtype.kind == "m" or (values % 1).any():
        return None
    yearly = int(values[0]) in _YEARS and int(values[-1]) in _YEARS
    counted = _COUNTERS.search(str(times.name)) and values[-1] < _YEARS.stop
    return np.diff(values.astype(int)) if yearly or counted else None


def _months(dates: Any) -> np.ndarray | None:
    """The month of each date, if all fall at one place in their months, weekends aside."""
    months = dates.to_numpy().astype("M8[M]").astype(int)
    aligned = min(np.ptp(dates.day), np.ptp(dates.days_in_month - dates.day)) <= 3
    return months if aligned and np.diff(months).all() else None


def following(times: pd.Index, count: int) -> pd.Index:
    """The next `count` times. A trading calendar goes on over all weekdays."""
    ahead = np.arange(1, count + 1)
    if isinstance(times, pd.DatetimeIndex):
        if (frequency := _frequency(times)) is not None:
            return pd.Index([times[-1] + int(k) * frequency for k in ahead], name=times.name)
    elif times.dtype.kind in "iufm":
        values = times.to_numpy()
        steps = np.diff(values) if len(values) > 1 else np.ones(1, values.dtype)
        if np.allclose(steps / steps[0], 1, rtol=1e-3):
            return pd.Index(values[-1] + ahead * steps[-1], name=times.name)
    raise ValueError(
        "The series' times are not evenly spaced, so pgjax cannot tell which come next. "
        "Give the future times themselves as the horizon."
    )


def _frequency(dates: Any) -> Any:
    if len(dates) < 3:
        return None
    if (inferred := pd.DatetimeIndex(dates, freq="infer").freq) is not None:
        return inferred
    months = _months(dates)
    if months is not None and np.ptp(np.diff(months)) == 0:
        return pd.DateOffset(months=int(months[1] - months[0]))
    daily = np.median(np.diff(dates.to_numpy())) == np.timedelta64(1, "D")
    return pd.offsets.BDay() if daily and (dates.day_of_week < 5).all() else None
