"""Masked arrays, polars and flat or empty data give what a clean array gives, or an error."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pgjax
from pgjax.data.reading import like, read

CLEAN = np.array([[1, np.nan], [3, 4], [np.nan, np.nan]])
MASKED = np.ma.masked_equal([[1, -999], [3, 4], [-999, -999]], -999)
COLUMNS = {"heat": [0.5, None, 2.0], "day": [1, 2, None], "law": [True, False, None]}


@pytest.mark.parametrize("y", [MASKED, list(MASKED), [list(row) for row in MASKED]])
def test_masked_values_are_gaps_at_any_depth(y):
    np.testing.assert_array_equal(read(y, None, panel=False).y, CLEAN)
    np.testing.assert_array_equal(read({"a": (y, y)}, None, panel=False).y["a"][1], CLEAN)
    np.testing.assert_array_equal(read([y, y], None, panel=False).y[1], CLEAN)
    for panel in [y, y], {"a": y, "b": y}:
        np.testing.assert_array_equal(read(panel, None, panel=True).y[3:], CLEAN)


@pytest.mark.parametrize("panel", [False, True])
def test_a_table_without_columns_says_so(panel):
    table = pd.read_csv(io.StringIO("date;y\n2021-03-08;1\n2021-03-09;2"), index_col=0)
    with pytest.raises(ValueError, match=r"y is a table with no column.*sep=';'"):
        read(table, None, panel=panel)


def test_a_polars_table_is_read_as_one_of_pandas():
    table, expected = pl.DataFrame(COLUMNS), np.array(list(COLUMNS.values()), float).T
    y, inputs, labels = read(table["day"], table, panel=False)
    np.testing.assert_array_equal(y, expected[:, 1])
    np.testing.assert_array_equal(inputs, expected)
    assert list(labels.columns["inputs"]["inputs_dim_0"]) == list(COLUMNS)
    assert list(read(table, None, panel=True).labels.units) == list(COLUMNS)
    shuffled = table.select("law", "heat", "day")
    np.testing.assert_array_equal(read([table, shuffled], None, panel=True).y[3:], expected)
    assert list(like(shuffled, list(COLUMNS), "inputs").columns) == list(COLUMNS)


@pytest.mark.parametrize("library", [pd, pl])
def test_a_column_of_dates_is_never_taken_for_numbers(library):
    dates = pd.date_range("2021-03-08", periods=3)
    for column in list(dates.date), list(dates.to_pydatetime()):
        table = library.DataFrame({"y": [1.0, 2.0, 3.0], "date": column})
        with pytest.raises(TypeError, match="row 0 of column 'date'"):
            read(table, None, panel=False)
        indexed = pd.DataFrame(table.to_dict()).set_index("date")
        assert list(read(indexed, None, panel=False).labels.times[0]) == list(dates)


READY = [pgjax.models.local_level, pgjax.models.local_trend, pgjax.models.markov_switching_ar]


@given(st.sampled_from(READY), st.floats(1e-6, 1e9), st.sampled_from([np.float32, np.float64]))
def test_a_series_that_is_flat_up_to_rounding_is_refused(ready, value, dtype):
    flat = np.full(30, value, dtype)
    rounded = np.diff(value * np.arange(31))
    for y in flat, np.r_[flat, np.nextafter(flat, dtype(0))], rounded, -flat:
        with pytest.raises(ValueError, match="flat"):
            ready(y)


def test_small_changes_on_a_large_level_set_the_scale():
    model = pgjax.models.local_level(1e9 + np.array([-0.01, 0.01]))
    assert model.prior["noise_sd"].scale == pytest.approx(0.01, rel=1e-4)
