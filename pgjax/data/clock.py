"""Time zones. A result's times have none, as netCDF needs, so a `Clock` says how they lost it."""

import datetime
from typing import Any, NamedTuple

import pandas as pd


class Clock(NamedTuple):
    zone: str = ""  # of the data; empty if they had none
    local: bool = False  # whether times are dates in that zone, as opposed to UTC

    def stored(self, times: Any) -> pd.Index:
        """`times` as a result holds them."""
        if not is_zoned(times):
            return times
        if not self.local:
            return times.tz_convert(None)
        if whole_days(times):
            return on_the_wall(times).normalize()
        return on_the_wall(times.tz_convert(self.zone or "UTC"))

    def restored(self, times: Any) -> pd.Index:
        """Stored `times` in their zone. Dates need none."""
        if self.local or not self.zone or not isinstance(times, pd.DatetimeIndex):
            return times
        return times.tz_localize("UTC").tz_convert(self.zone)


def clock_of(indexes: list[pd.Index]) -> Clock:
    """One for all series, so that they line up."""
    zoned = [times for times in indexes if is_zoned(times)]
    if not zoned:
        return Clock()
    zones = {_zone(times[-1]) for times in zoned}
    # Local clocks repeat an hour each autumn, so only whole days keep them.
    return Clock(zones.pop() if len(zones) == 1 else "UTC", all(map(whole_days, zoned)))


def _zone(time: Any) -> str:
    """Its name if zoneinfo or pytz has one, or else its offset."""
    named = getattr(time.tz, "key", None) or getattr(time.tz, "zone", None)
    return named or str(datetime.timezone(time.utcoffset()))


def is_zoned(times: pd.Index) -> bool:
    return getattr(times, "tz", None) is not None


def on_the_wall(dates: Any) -> Any:
    """What local clocks show."""
    return dates.tz_localize(None)


def whole_days(dates: Any) -> bool:
    """Whether each time opens its day: at midnight or, where the clocks skip that, just after."""
    wall, before = on_the_wall(dates), on_the_wall(dates - pd.Timedelta(1, "us"))
    return bool(((wall == wall.normalize()) | (before < wall.normalize())).all())
