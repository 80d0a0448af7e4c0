"""An index as the dates or numbers that it spells. pandas parses, and nothing is guessed."""

import contextlib
import re
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from pgjax.data.clock import whole_days

# What sets a time apart from a plain label such as "t1", whether or not pandas can read it.
_TIMELIKE = re.compile(
    r"""
    ^[-+−]?[.,]?\d[-+\d.,/'%\s]*(e[-+]?\d+)?$           # digits and punctuation only
    | (?<![\da-z])(fy)?(1[5-9]|20)\d\d(?!\d) | \d{8}t\d # a year
    | \d[-./]\d\d?[-./]\d | \d:\d\d                     # a date or a time of day
    | ^-?[\d.]+\s*(days?|h|hours?|min|minutes?|seconds?)$
    | \dq\d | \d\Wq\d | ^q[1-4]\W+\d                    # a quarter and its year
    | ^(?=.*\d).*(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec)
      (r?uary|ch|il|e|y|ust|ember|ober)?(?![a-z])
    """,
    re.IGNORECASE | re.VERBOSE,
)
_DAY_AND_MONTH = re.compile(r"(?<![\d:])(\d\d?)[-./ ]+(\d\d?)[-./ ]+(\d{4})(?!\d)")
_REMEDY = (
    "Convert the times with pd.to_datetime(..., format=...) or pd.to_numeric or, to take the rows "
    "as they stand, pass .to_numpy()."
)


def as_times(index: pd.Index, name: str) -> pd.Index:
    """Timestamps, with their zone if they have one, or numbers. Plain labels stay.

    `name` is what errors call the index.
    """
    times: Any = index
    if not isinstance(times, pd.DatetimeIndex | pd.PeriodIndex):
        values = np.asarray(index)
        times = pd.Index(list(values) if values.dtype == object else values, tupleize_cols=False)
    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    elif isinstance(times, pd.IntervalIndex) and times.left.dtype.kind in "mM":
        times = times.left
    elif times.dtype.kind not in "iufmM":
        times = _from_text(times, name)
    return times.rename(index.name)


def holds_dates(index: pd.Index) -> bool:
    """Whether most labels are dates, as opposed to numbers or plain labels."""
    text = [_text(label) for label in index]
    numbers = pd.Series(pd.to_numeric(text, errors="coerce")).notna().to_numpy()
    return bool(2 * (_timelike(text) & ~numbers).sum() > len(text))


def _text(label: Any) -> str:
    if isinstance(label, bytes):
        label = label.decode()
    return "" if pd.isna(label) else str(label).strip()


def _timelike(text: list[str]) -> np.ndarray:
    return np.array([bool(_TIMELIKE.search(label)) for label in text], bool)


def _from_text(labels: pd.Index, name: str) -> pd.Index:
    text = [_text(label) for label in labels]
    timelike = _timelike(text)

    def refuse(row: Any, cause: str) -> NoReturn:
        raise ValueError(f"{name} has {text[row]!r} in row {row}, {cause}")

    if 2 * timelike.sum() <= sum(map(bool, text)):
        return labels
    for row in np.flatnonzero(~timelike):
        if not text[row]:
            raise ValueError(f"{name} is missing in row {row}. Give that row its time, or drop it.")
        refuse(row, "among dates or numbers. Drop that row, or give it its time.")

    with contextlib.suppress(ValueError):
        numbers = pd.Index(pd.to_numeric(text))
        with contextlib.suppress(ValueError):
            return pd.to_datetime(text, format="ISO8601")  # years, and dates such as 20210308
        return numbers
    # Without a unit, pandas would drop the punctuation and count nanoseconds.
    if all(re.fullmatch(r"[-\d.]+\s*[a-z][^/]*|[\d.]+(:[\d.]+){2}", label) for label in text):
        with contextlib.suppress(ValueError):
            return pd.to_timedelta(text)

    pairs = {row: m for row, label in enumerate(text) if (m := _DAY_AND_MONTH.search(label))}
    day_first, month_first = ([r for r, m in pairs.items() if int(m[i]) > 12] for i in (1, 2))
    if day_first and month_first:
        other = text[month_first[0]]
        refuse(day_first[0], f"with the day first, but {other!r} has the month first. {_REMEDY}")
    if not (day_first or month_first):
        for row in (row for row, m in pairs.items() if int(m[1]) != int(m[2])):
            refuse(row, f"and no label tells whether the day or the month comes first. {_REMEDY}")

    stamps = []
    for row, label in enumerate(text):
        try:
            stamp = _stamp(_DAY_AND_MONTH.sub(r"\2/\1/\3", label) if day_first else label)
        except (ValueError, OverflowError):
            refuse(row, f"which pandas reads as neither a date nor a number. {_REMEDY}")
        if f"{stamp.year:04}" not in label:  # pandas made up the year or its century
            refuse(row, f"which is neither a number nor a date with its year in full. {_REMEDY}")
        stamps.append(stamp)
        if (stamp.tz is None) != (stamps[0].tz is None):
            refuse(row, f"but {text[0]!r} in row 0. Give all times a UTC offset, or none.")
    return _in_one_zone(stamps)


def _stamp(label: str) -> Any:
    quarter: Any = re.search(r"\d-?q\d", label, re.IGNORECASE) and pd.Period(label)
    return quarter.to_timestamp() if quarter else pd.Timestamp(label)


def _in_one_zone(stamps: list[Any]) -> pd.Index:
    """An index has one zone, while offsets in text change with the seasons. The last one serves."""
    # From a list, pandas 2 makes nanoseconds, which reach back only to 1677.
    local = pd.DatetimeIndex(np.array([stamp.tz_localize(None).asm8 for stamp in stamps]))
    if (zone := stamps[-1].tz) is None:
        return local
    if whole_days(local):
        return local.tz_localize(zone)
    return pd.to_datetime(stamps, utc=True).tz_convert(zone)
