"""The times of a series: checking their order and spacing, and continuing them."""

import re
from typing import Any

import numpy as np
import pandas as pd

from pgjax.data.clock import is_zoned, on_the_wall

_REGULAR_SHARE = 0.75  # of the steps; a series with fewer equal ones is irregular on purpose
_JITTER = 0.05  # of a step; enough for a day of 23 or 25 hours
_YEARS = range(1000, 3000)
_COUNTERS = re.compile("year|quarter|month|week|day|hour|minute", re.IGNORECASE)
_DAY = np.timedelta64(1, "D")
_SHORTEST_NIGHT = np.timedelta64(8, "h")
_LONGEST_HOLIDAY = 21 * _DAY


def show(time: Any) -> str:
    return str(time).removesuffix(" 00:00:00")


def check_times(times: pd.Index, name: str) -> None:
    """`name` is what errors call the index."""
    check_order(times, name)
    for row in holes(times):
        raise ValueError(
            f"{name} is regular but for a hole before row {row}: {show(times[row])} follows "
            f"{show(times[row - 1])}. Each row is one step of the model, so add the missing rows "
            "as NaN, with .reindex() or .asfreq(). If the clocks changed there, give the zone "
            "with .tz_localize(). If the uneven steps are meant, pass .to_numpy()."
        )


def check_order(times: pd.Index, name: str) -> None:
    if times.dtype.kind not in "iufmM":
        return
    for row in np.flatnonzero(times.isna()):
        raise ValueError(f"{name} is missing in row {row}. Give that row its time.")
    for row in np.flatnonzero(times[1:] <= times[:-1]) + 1:
        remedy = "Convert any text to dates or numbers, and sort it with .sort_index()"
        if times[row] == times[row - 1]:
            remedy = "Merge the repeated rows or, for several series, pass panel=True"
        elif times.dtype.kind in "iu":
            remedy += " or, if these are only row numbers, call .reset_index(drop=True)"
        raise ValueError(
            f"{name} does not increase at row {row}: {show(times[row])} follows "
            f"{show(times[row - 1])}. {remedy}."
        )


def holes(times: pd.Index) -> np.ndarray:
    """The rows before which a regular calendar skips a step. `times` must increase."""
    none = np.zeros(0, int)
    if len(times) < 4 or (steps := _steps(times)) is None:
        return none
    usual = np.sort(steps)[(len(steps) - 1) // 2]
    skips = steps / usual >= 2 - 2 * _JITTER
    uneven = np.abs(steps / usual - 1) > _JITTER
    regular = uneven.sum() <= max((1 - _REGULAR_SHARE) * len(steps), 1)
    if times.dtype.kind == "M" and steps.dtype.kind == "m" and _closes(times, steps, usual):
        skips, regular = steps > _LONGEST_HOLIDAY, uneven.mean() <= 0.5
    return np.flatnonzero(skips) + 1 if regular else none


def _steps(times: Any) -> np.ndarray | None:
    """In months if the times count those. None for numbers that may be only row numbers."""
    if times.dtype.kind == "M" and (months := _months(on_the_wall(times))) is not None:
        return np.diff(months)
    if times.dtype.kind in "mM":
        return (times[1:] - times[:-1]).to_numpy()
    if times.dtype.kind not in "iuf":
        return None
    yearly = _YEARS.start <= times[0] and times[-1] < _YEARS.stop
    counted = _COUNTERS.search(str(times.name)) and times[-1] < _YEARS.stop
    return np.diff(times.to_numpy()) if yearly or counted else None


def _closes(times: pd.Index, steps: np.ndarray, usual: Any) -> bool:
    """Whether daily or finer times keep opening hours, or leave out days of the week."""
    wall = on_the_wall(times)
    days = wall.normalize()
    if abs(usual / _DAY - 1) > _JITTER:
        if usual > _DAY:
            return False
        slots = np.unique((wall - days).to_numpy() // usual)
        overnight = (days[1:] > days[:-1]) & (steps >= max(_SHORTEST_NIGHT, 2 * usual))
        if len(slots) < _DAY // usual and (overnight.any() or steps.sum() >= 2 * _DAY):
            return True
    counts = np.bincount(days.unique().day_of_week, minlength=7)
    if counts.max() > 2:
        return bool(counts.min() <= counts.max() / 4)  # a market may open on the odd Saturday
    # A week or two show no habit, so only a weekend counts, and finer times must have passed one.
    weekend = counts[5] == 0 and (0 in counts[[4, 6]] or usual < _DAY / 2)
    return bool(weekend and steps.max() > 1.5 * _DAY)


def _months(dates: Any) -> np.ndarray | None:
    """The month of each date, if all fall at one place in their months, weekends aside."""
    months = dates.to_numpy().astype("M8[M]").astype(int)
    aligned = min(np.ptp(dates.day), np.ptp(dates.days_in_month - dates.day)) <= 3
    return months if aligned and np.diff(months).all() else None


def following(times: Any, count: int) -> pd.Index | None:
    """The next `count` times, if they can be told. A trading calendar goes on over all weekdays."""
    if is_zoned(times):
        return _following_in_zone(times, count)
    if isinstance(times, pd.DatetimeIndex):
        if len(times) > 2 and (offsets := _offsets(times, count)):
            return pd.Index([times[-1] + offset for offset in offsets], name=times.name)
    elif times.dtype.kind in "iufm":
        values = times.to_numpy()
        steps = np.diff(values) if len(values) > 1 else np.ones(1, values.dtype)
        if np.allclose(steps / steps[0], 1, rtol=1e-3):
            return pd.Index(values[-1] + np.arange(1, count + 1) * steps[-1], name=times.name)
    return None


def _following_in_zone(times: Any, count: int) -> pd.Index | None:
    """Hours go on evenly over a clock change, while days keep their local time."""
    steps = np.unique(np.diff(times.tz_convert(None)))
    wall: Any = None
    if len(steps) > 1 or (steps >= _DAY).any():
        wall = following(on_the_wall(times), count)
    if wall is not None:
        return wall.tz_localize(times.tz, np.ones(count, bool), "shift_forward")
    utc: Any = following(times.tz_convert(None), count)
    return None if utc is None else utc.tz_localize("UTC").tz_convert(times.tz)


def _offsets(dates: Any, count: int) -> list[Any]:
    """From the last date to each of the next."""
    ahead, months = range(1, count + 1), _months(dates)
    inferred: Any = pd.DatetimeIndex(dates, freq="infer").freq
    if months is not None and np.ptp(np.diff(months)) == 0:
        day = 31 if dates.is_month_end.all() else int(dates.day.max())
        # pandas takes July, August and September for steps of 31 days, so this comes first.
        exact = (dates.day == np.minimum(day, dates.days_in_month)).all()
        if not exact:  # weekends and holidays moved some
            late = np.ptp(dates.days_in_month - dates.day) < np.ptp(dates.day) and day > 27
            day = 31 if late else int(np.bincount(dates.day).argmax())
        if exact or inferred is None:
            return [pd.DateOffset(months=k * int(months[1] - months[0]), day=day) for k in ahead]
    if inferred is not None:
        return [k * inferred for k in ahead]
    daily = np.median(np.diff(dates.to_numpy())) == _DAY
    return [pd.offsets.BDay(k) for k in ahead] if daily and (dates.day_of_week < 5).all() else []
