"""An index in any spelling or zone gives the right times, or an error that names the label."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from pgjax.data.reading import read

DAYS = pd.date_range("2021-03-08", periods=30)


def times_of(index):
    return read(pd.Series(1.0, index), None, panel=False).labels.times[0]


SPELLINGS = st.sampled_from(
    "%Y-%m-%d|%Y%m%d|%Y/%m/%d|%d %b %Y|%d.%m.%Y|%m/%d/%Y|%d/%m/%Y|%d-%m-%Y %H:%M|%B %d, %Y|"
    "%a %d.%m.%Y|%m/%d/%Y %I:%M %p|%d%b%Y| %Y-%m-%d ".split("|")
)


@given(SPELLINGS, st.dates(pd.Timestamp("1900").date(), pd.Timestamp("2090").date()))
def test_dates_in_text_are_read_and_checked(spelling, start):
    dates = pd.date_range(start, periods=20)
    text = dates.strftime(spelling)
    assert list(times_of(text)) == list(dates)
    with pytest.raises(ValueError, match="does not increase at row 1"):
        times_of(text[::-1])
    with pytest.raises(ValueError, match="hole before row 1"):
        times_of(text.delete(1))
    with pytest.raises(ValueError, match=r"'Total' in row 20.*Drop"):
        times_of([*text, "Total"])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["8", "9", "10"], [8, 9, 10]),
        (["-0.5", "1e-1", "2.25"], [-0.5, 0.1, 2.25]),
        (["2020Q4", "2021Q1"], pd.to_datetime(["2020-10-01", "2021-01-01"])),
        (["Dec 2020", "Jan 2021"], pd.to_datetime(["2020-12-01", "2021-01-01"])),
        (["1659-01-01", "1659-02-01"], [pd.Timestamp(1659, 1, 1), pd.Timestamp(1659, 2, 1)]),
        (["9:30:00", "10:00:00"], pd.to_timedelta([570, 600], "min")),
        (["9 days", "10 days"], pd.to_timedelta([9, 10], "D")),
        (pd.CategoricalIndex(DAYS.strftime("%d %b %Y")), DAYS),
        (DAYS.tz_localize("Europe/Madrid").astype(str), DAYS),
        (
            ["2021-10-31T02:30+02:00", "2021-10-31T02:30+01:00"],
            pd.to_datetime(["2021-10-31 00:30", "2021-10-31 01:30"]),
        ),
    ],
)
def test_other_spellings_are_read_and_refused_newest_first(labels, expected):
    assert list(times_of(labels)) == list(expected)
    with pytest.raises(ValueError, match="does not increase at row 1"):
        times_of(labels[::-1])


@pytest.mark.parametrize(
    "labels", [[*"cba"], ["t3", "t2", "t1"], ["t2001", "t2002"], ["market 2", "market 1"]]
)
def test_plain_labels_stay(labels):
    assert list(times_of(labels)) == labels


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["03/08/2021", "03/07/2021"], "'03/08/2021' in row 0.*day or the month"),
        (["03/14/2021", "15/03/2021"], "'15/03/2021' in row 1.*'03/14/2021'"),
        (["3/14/21", "3/13/21"], "'3/14/21' in row 0.*year in full"),
        (["Mar-21", "Feb-21"], "'Mar-21' in row 0"),
        (["Q2 2021", "Q1 2021"], "'Q2 2021' in row 0"),
        (["2021-W06", "2021-W05"], "'2021-W06' in row 0"),
        (["9 März 2021", "8 März 2021"], "'9 März 2021' in row 0"),
        (["2,5", "1,5"], "'2,5' in row 0"),
        (["10:30", "10:00"], "'10:30' in row 0"),
        (["2021-02-28", "2021-02-30"], "'2021-02-30' in row 1"),
        (["2021-03-08 10:00", "2021-03-08 11:00Z"], "row 1.*UTC offset"),
        (["2021-03-08", "2021-03-09", None], "missing in row 2"),
        ([*DAYS, "Total"], "'Total' in row 30"),
        ([1990, 1991, "mean"], "'mean' in row 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_names_its_label(labels, message):
    with pytest.raises(ValueError, match=message):
        times_of(labels)


def test_newest_first_is_refused_in_every_container():
    y = pd.Series(1.0, DAYS[::-1])
    dated = xr.DataArray(y.to_numpy(), {"date": ("row", y.index)}, "row")
    for form in (y, y), {"a": y}, dated, y.to_period("D"):
        with pytest.raises(ValueError, match="does not increase"):
            read(form, None, panel=False)


def test_a_panel_finds_the_level_whose_text_is_dates():
    index = pd.MultiIndex.from_product([DAYS.strftime("%d %b %Y"), ["a", "b"]])
    labels = read(pd.Series(1.0, index), None, panel=True).labels
    assert list(labels.units) == ["a", "b"]
    assert list(labels.times[1]) == list(DAYS)
    seasons = pd.MultiIndex.from_product([["2019/20", "2020/21"], [1, 2, 3]])
    assert list(read(pd.Series(1.0, seasons), None, panel=True).labels.lengths) == [3, 3]


@given(
    st.sampled_from(["D", "2D", "12h", "h", "15min", "s", "100ms"]),
    st.sampled_from([None, "Europe/Madrid"]),
    st.integers(0, 30),
    st.integers(1, 60),
    st.sampled_from([1, 3, 30]),
)
def test_a_hole_is_found_at_any_frequency(frequency, zone, day, row, absent):
    start = DAYS[0] + pd.Timedelta(day, "D")
    whole = pd.date_range(start, periods=100, freq=frequency, tz=zone)
    assert len(times_of(whole)) == 100
    for index in whole, whole - whole[0]:
        with pytest.raises(ValueError, match=f"hole before row {row}:"):
            times_of(index.delete(range(row, row + absent)))


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([1, 2, 3, 5, 6], name="day"),
        pd.Index([2001, 2001.25, 2001.5, 2002, 2002.25]),
        DAYS[:7].delete(3),
        pd.bdate_range("2021", periods=90).delete(range(3, 33)),
    ],
)
def test_other_holes(index):
    with pytest.raises(ValueError, match="hole before row 3"):
        times_of(index)


@given(st.integers(0, 400), st.integers(2, 40), st.sampled_from(["30min", "h"]))
def test_opening_days_and_hours_are_ordinary(offset, count, frequency):
    start = DAYS[0] + pd.Timedelta(offset, "D")
    days = pd.bdate_range(start, periods=count + 1).delete(count // 2)
    hours = pd.timedelta_range("9h", "16h", freq=frequency)
    hours = hours[hours != pd.Timedelta("12h")]
    trading = pd.DatetimeIndex(np.add.outer(days.to_numpy(), hours.to_numpy()).ravel())
    new_york = trading.tz_localize("America/New_York")
    gulf = pd.bdate_range(start, periods=count, freq="C", weekmask="Sun Mon Tue Wed Thu")
    always = pd.date_range(start, periods=24 * (count + 1), freq="h")
    for index in days, gulf, trading, new_york, new_york.tz_convert("UTC"):
        assert len(times_of(index)) == len(index)
    assert len(times_of(weekdays := always[always.day_of_week < 5])) == len(weekdays)


@given(st.integers(0, 1000), st.sampled_from(["s", "h"]))
def test_irregular_times_are_ordinary_however_long_a_pause(seed, unit):
    steps = np.ceil(np.random.default_rng(seed).lognormal(3, 2, 40))
    times = DAYS[0] + pd.to_timedelta(steps.cumsum(), unit)
    assert list(times_of(times)) == list(times)


@pytest.mark.parametrize("start", ["2021-03-12", "2021-11-05"])
def test_clocks_that_change_at_midnight(start):
    utc = pd.date_range(start, periods=96, freq="h")
    hours = utc.tz_localize("UTC").tz_convert("America/Havana")
    assert list(times_of(hours)) == list(utc)
    dates = hours.tz_localize(None).normalize()
    assert list(times_of(hours[~dates.duplicated()][1:])) == list(dates.unique()[1:])


def test_all_series_lose_their_zone_in_one_way():
    hours = pd.Series(1.0, pd.date_range("2021-06-01", periods=5, freq="h", tz="Europe/Madrid"))
    long, short = read([hours, hours[:1]], None, panel=True).labels.times
    assert long[0] == short[0] == pd.Timestamp("2021-05-31 22:00")
    days = pd.Series(1.0, DAYS.tz_localize("Europe/Madrid"))
    for inputs in days.tz_convert("UTC"), days.tz_localize(None), days.rename(str):
        assert list(read(days, inputs, panel=False).labels.times[0]) == list(DAYS)
