"""The times of a forecast, from the data that a fit holds."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from pgjax.analysis.timeline import fitted_data, future_of
from pgjax.data.datasets import data_groups, tree
from pgjax.data.reading import read


def fit_on(index, inputs=None):
    return tree(data_groups(read(pd.Series(1.0, index), inputs, panel=False)), {})


def ahead(fit, horizon=None, inputs=None):
    return list(future_of(fitted_data(fit, None), horizon, inputs)[1].times[0])


def reopened(fit, folder):
    fit.to_netcdf(folder / "fit.nc", engine="h5netcdf")
    with xr.open_datatree(folder / "fit.nc") as opened:
        return opened.load()


@pytest.mark.parametrize("zone", ["Europe/Madrid", "America/Denver", "America/Havana"])
def test_an_hourly_horizon_at_local_midnight(zone, tmp_path):
    hours = pd.date_range(end="2021-06-02", periods=30, freq="h", tz=zone)
    future, expected = hours[-1:], list(hours[-1:].tz_convert(None))
    fit = reopened(fit_on(hours[:-1], np.zeros(29)), tmp_path)
    polars = pl.Series(list(future.to_pydatetime()))
    for horizon in 1, future, future.astype(str), future.tz_convert("UTC"), polars, expected:
        assert ahead(fit, horizon, [1.0]) == expected
    assert ahead(fit, inputs=pd.Series(1.0, future)) == expected
    with pytest.raises(ValueError, match=f"without a time zone.*{zone}"):
        ahead(fit, ["2021-06-02 00:00"], [1.0])
    fit["observed_data"].attrs.clear()
    assert ahead(fit, future, [1.0]) == ahead(fit, 1, [1.0]) == expected


def test_days_keep_their_local_date_and_time(tmp_path):
    dates = pd.date_range("2021-03-20", periods=12)
    days = dates.tz_localize("Europe/Madrid")
    fit = reopened(fit_on(days[:6]), tmp_path)
    for horizon in 6, days[6:], days[6:].tz_convert("UTC"), dates[6:], days[6:].astype(str):
        assert ahead(fit, horizon) == list(dates[6:])
    mornings = (dates + pd.Timedelta("9h")).tz_localize("Europe/Madrid")
    for rows in 6, 10:
        assert ahead(fit_on(mornings[:rows]), 12 - rows) == list(mornings[rows:].tz_convert(None))


@given(st.integers(1, 31), st.integers(0, 60), st.integers(3, 14), st.sampled_from([1, 3, 12]))
def test_months_go_on_at_their_day(day, first, rows, step):
    months = pd.period_range("2019-01", periods=300, freq="M")[first::step][: rows + 4]
    dates = [pd.Timestamp(m.year, m.month, min(day, m.days_in_month)) for m in months]
    if all(date.is_month_end for date in dates[:rows]):
        dates = [date + pd.offsets.MonthEnd(0) for date in dates]
    assert ahead(fit_on(dates[:rows]), 4) == dates[rows:]


DAYS = pd.date_range("2021-03-08", periods=12)


def test_a_hole_among_the_fitted_rows_does_not_stop_a_forecast():
    fit = fit_on(DAYS[:9])
    fit["observed_data"] = xr.DataTree(fit["observed_data"].to_dataset().drop_isel(time=3))
    assert ahead(fit, DAYS[9:]) == list(DAYS[9:])


@pytest.mark.parametrize(
    ("horizon", "inputs", "message"),
    [
        (None, pd.Series(range(12), DAYS), "9 past rows.*only the future"),
        (3, pd.Series(range(12), DAYS), "9 past rows"),
        (None, pd.Series(range(4), DAYS[8:]), "1 past rows"),
        (None, np.arange(12), "begins with the past rows"),
        (3, np.arange(12), "none for the past"),
        (DAYS[10:], [0, 0], "hole before row 9"),
        (DAYS[9:][::-1], [0, 0, 0], "does not increase"),
        (["03/04/2021"], [0], "day or the month"),
        ("2021-03-17", [0], "single value"),
        ([9, 10], [0, 0], "numbers.*dates"),
        (DAYS[9:10] + pd.Timedelta("1h"), pd.Series(0, DAYS[9:10]), "row 0.*Align"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_future_that_does_not_follow_names_the_cause(horizon, inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ahead(fit_on(DAYS[:9], np.arange(9)), horizon, inputs)


def test_row_numbers_and_dates_on_one_side_only():
    assert ahead(fit_on(DAYS[:9], np.ones(9)), inputs=pd.Series(0, [9, 10, 11])) == list(DAYS[9:])
    fit, inputs = fit_on(range(9), np.arange(9)), pd.Series(range(12), DAYS)
    assert ahead(fit, inputs=inputs[9:]) == list(DAYS[9:])
    with pytest.raises(ValueError, match="begins with the past rows"):
        ahead(fit, inputs=inputs)


def test_inputs_that_repeat_are_future_if_the_horizon_says_so():
    assert ahead(fit_on(DAYS[:6], np.ones(6)), 6, np.ones(6)) == list(DAYS[6:])
