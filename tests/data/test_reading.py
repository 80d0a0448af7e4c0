"""Data as people hold them give clean arrays and labels, or an error that names the row."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import pgjax
from pgjax.analysis.timeline import future_of
from pgjax.data import calendar
from pgjax.data.reading import read
from pgjax.run.problem import pose
from tests import models

VALUES = [3.0, 1.0, np.nan, 4.0, 2.0, 5.0]
MONTHS = pd.date_range("2001-01-01", periods=6, freq="MS")
Y = pd.Series(VALUES, MONTHS)


@pytest.mark.parametrize(
    "y",
    [
        Y.astype("Int64"),
        Y.astype("Float32"),
        Y.astype(object).where(Y.notna(), None),
        Y.to_frame("price"),
        Y.to_period(),
        Y.tz_localize("Asia/Tokyo"),
        Y.set_axis(MONTHS.strftime("%Y-%m-%d")),
        Y.set_axis(MONTHS.date),
        xr.DataArray(Y),
    ],
    ids="nullable float32 objects table periods zone text dates xarray".split(),
)
def test_every_form_gives_the_same_values_and_dates(y):
    observed = pose(models.DRIFT, y).observed
    np.testing.assert_array_equal(observed.y, VALUES)
    assert list(observed.labels.times[0]) == list(MONTHS)


def test_time_need_not_be_the_first_dimension_of_an_xarray():
    y = xr.DataArray(np.eye(2, 6), {"sensor": ["near", "far"], "time": MONTHS})
    observed = read(y, None, panel=False)
    np.testing.assert_array_equal(observed.y, np.eye(6, 2))
    assert list(observed.labels.columns["y"]["sensor"]) == ["near", "far"]


def observing(mean, **changes):
    return dataclasses.replace(
        models.DRIFT, observation=lambda p, x, u: dist.Normal(x + mean(u)), **changes
    )


TABLE = pd.DataFrame({"heat": np.arange(6) / 2, "day": [0, 1] * 3}, MONTHS)


@pytest.mark.parametrize(
    ("mean", "table"),
    [
        (lambda u: u @ jnp.ones(2), TABLE),
        (lambda u: u["heat"] + jnp.arange(2.0)[u["day"]], TABLE),
        (lambda u: u, TABLE.sum(axis=1).to_frame()),
    ],
    ids=["rows", "named columns", "one column"],
)
def test_a_table_of_inputs_takes_the_form_that_the_model_reads(mean, table):
    plain = observing(lambda u: u).condition(VALUES, TABLE.to_numpy().sum(1))
    point = {"drift": 0.3}, np.ones(6)
    found = observing(mean).condition(Y, table).log_density(*point)
    np.testing.assert_allclose(found, plain.log_density(*point), rtol=1e-6)


@pytest.mark.parametrize(
    ("y", "inputs", "message"),
    [
        (Y.astype(str).replace("4.0", "n/a"), None, "'n/a'.* row 3"),
        (Y.replace(4.0, np.inf), None, "infinite in row 3"),
        (Y.iloc[[0, 1, 3, 2, 4, 5]], None, "row 3.*2001-03-01.*sort_index"),
        (Y.iloc[[0, 1, 1, 2]], None, "row 2.*repeated"),
        (Y.set_axis([*MONTHS[:5], pd.NaT]), None, "missing in row 5"),
        (Y.dropna(), None, "hole before row 2.*2001-04-01.*reindex"),
        (Y.set_axis([1990, 1991, 1992, 1994, 1995, 1996]), None, "hole before row 3"),
        (Y, TABLE[:5], "inputs lacks row 5"),
        (Y, TABLE.shift(1, freq="MS"), "differ in row 0.*2001-02-01.*reindex"),
        (Y.reset_index(), None, "row 0.*dates in the index"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_are_refused_by_row(y, inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pose(models.DRIFT, y, inputs)


REGULAR = st.sampled_from(["YS", "YE", "QS", "QE", "MS", "ME", "BME", "BMS", "W", "W-WED", "2W"])


@given(REGULAR, st.dates(pd.Timestamp("1900").date(), pd.Timestamp("2100").date()), st.data())
def test_a_regular_calendar_goes_on_and_any_hole_in_it_is_found(frequency, start, data):
    dates = pd.date_range(start, periods=24, freq=frequency)
    calendar.check_times(dates, "y")
    assert list(calendar.following(dates[:20], 4)) == list(dates[20:])
    hole = data.draw(st.integers(1, 22))
    with pytest.raises(ValueError, match=f"hole before row {hole}:"):
        calendar.check_times(dates.delete(hole), "y")


def test_trading_days_and_irregular_times_are_ordinary():
    trading = pd.bdate_range("2020-01-01", periods=60).delete([12, 33])
    gaps = np.random.default_rng(0).integers(1, 60, 30).cumsum()
    for times in trading, pd.Index(gaps), pd.Index(gaps / 7), pd.to_datetime(gaps, unit="D"):
        assert read(pd.Series(1.0, times), None, panel=False).labels.times[0].equals(times)
    assert calendar.following(trading, 4)[-1] == pd.Timestamp("2020-03-30")
    with pytest.raises(ValueError, match="future times"):
        future_of(read(pd.Series(1.0, gaps), None, panel=False), 2, None)


def with_gap(row, column=0):
    inputs = np.ones((6, 2))
    inputs[row, column] = np.nan
    return inputs


def test_a_nan_input_is_an_error_only_where_the_model_reads_it():
    seen = observing(lambda u: jnp.where(u[0] > 0, 1.0, 0.0))  # which would swallow a NaN
    moved = dataclasses.replace(models.DRIFT, transition=lambda p, x, u: dist.Normal(x + u[0]))
    simulated = dataclasses.replace(
        moved, transition=lambda p, x, u: x + (u[0] > jax.random.normal(numpyro.prng_key()))
    )
    own_way = observing(lambda u: jnp.nan_to_num(u[0]))
    for model, row in (seen, 3), (moved, 2), (simulated, 2):
        with pytest.raises(ValueError, match=rf"row {row} \(2001-0{row + 1}-01\).*Fill"):
            pose(model, Y, with_gap(row))
    for model, inputs in (
        (seen, with_gap(3, column=1)),
        (seen, with_gap(2)),  # where y is missing too
        (moved, with_gap(0)),
        (own_way, with_gap(3)),
    ):
        assert np.isfinite(pose(model, Y, inputs).build().log_density({"drift": 0.0}, np.ones(6)))


def test_a_gap_that_the_model_reads_through_past_is_an_error():
    model = dataclasses.replace(
        models.DRIFT, observation=lambda p, x, u, *, past: dist.Normal(x + past[1]), lags=2
    )
    with pytest.raises(ValueError, match=r"missing in row 2 \(2001-03-01\).*`past`"):
        pose(model, Y)
    assert pose(model, [1.0, 2.0, 3.0, np.nan, 4.0, np.nan]).build().length == 4


LONG = pd.Series(
    [1.0, 2.0, 3.0, 4.0, 5.0],
    pd.MultiIndex.from_arrays([[*"aabbb"], MONTHS[[1, 2, 0, 1, 2]]], names=["site", "date"]),
)


@pytest.mark.parametrize(
    "y",
    [
        [[1, 2], [3, 4, 5]],
        {"a": LONG["a"], "b": LONG["b"]},
        LONG,
        LONG.swaplevel(),
        LONG.to_frame(),
    ],
    ids=["lists", "dict", "long", "time first", "table"],
)
def test_every_form_of_a_panel_gives_the_same_rows(y):
    observed = pose(models.DRIFT, y, panel=True).observed
    np.testing.assert_array_equal(observed.y, LONG)
    assert list(observed.labels.lengths) == [2, 3]


def test_a_panels_inputs_are_matched_by_unit():
    inputs = {"b": [30, 40, 50], "a": [10, 20]}
    np.testing.assert_array_equal(read(LONG, inputs, panel=True).inputs, 10 * LONG)
    named = [{"heat": inputs[unit]} for unit in "ab"]
    np.testing.assert_array_equal(read(LONG, named, panel=True).inputs["heat"], 10 * LONG)
    for wrong, message in (
        ({"a": [10, 20], "c": [1]}, "Unit 'b' is in only one"),
        ({"a": [10, 20], "b": [1, 2]}, "of unit b differ"),
    ):
        with pytest.raises(ValueError, match=message):
            read(LONG, wrong, panel=True)
    with pytest.raises(ValueError, match="panel=True"):
        pose(models.DRIFT, LONG)
    with pytest.raises(ValueError, match="several series"):
        pose(models.DRIFT, VALUES, panel=True)


@given(
    st.lists(st.integers(2, 4), min_size=3, max_size=3).map(sorted).filter(lambda n: sum(n) == 9)
)
def test_a_panels_log_density_is_the_sum_over_its_series(lengths):
    def model(shift):
        return pgjax.StateSpaceModel(
            {},
            lambda p, u, *, unit: dist.Normal(unit + shift),
            lambda p, x, u, *, t: dist.Normal(x + u + t),
            lambda p, x, u, *, past: dist.Normal(x + past[0]),
            lags=1,
        )

    rng = np.random.default_rng(lengths)
    y, inputs = ([rng.normal(size=n) for n in lengths] for _ in range(2))
    paths = [rng.normal(size=n - 1) for n in lengths]
    whole = model(0).condition(y, inputs, panel=True).log_density({}, np.concatenate(paths))
    each = [model(i).condition(y[i], inputs[i]).log_density({}, paths[i]) for i in range(3)]
    np.testing.assert_allclose(whole, sum(each), rtol=1e-5)
