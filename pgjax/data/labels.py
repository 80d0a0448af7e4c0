"""What the rows and columns of the data are called. A panel's rows are stacked unit by unit."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pgjax.data.calendar import show
from pgjax.data.clock import Clock

STATE, OBSERVATION = "x", "y"  # the names of a state and of a series that have no named parts
_SPARSEST = 4  # times the longest series: the most that a common time axis may have


@dataclass(frozen=True, eq=False)
class Labels:
    times: list[pd.Index]  # of each series
    units: pd.Index | None = None  # None unless the data are a panel
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)  # by variable, then by axis
    skipped: int = 0  # rows at the start of each series that are not among `times`
    clock: Clock = field(default_factory=Clock)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(times) for times in self.times])

    @cached_property
    def unit(self) -> np.ndarray:
        """The series that each row belongs to."""
        return np.repeat(np.arange(len(self.times)), self.lengths)

    @cached_property
    def position(self) -> np.ndarray:
        """The place of each row in its series."""
        return np.concatenate([np.arange(length) for length in self.lengths])

    def after(self, rows: int) -> "Labels":
        """Without the first `rows` of each series."""
        return replace(self, times=[t[rows:] for t in self.times], skipped=self.skipped + rows)

    def last(self, counts: Any) -> "Labels":
        """So many rows at the end of each series."""
        times = [own[len(own) - count :] for own, count in zip(self.times, counts, strict=True)]
        return replace(self, times=times, skipped=self.skipped + int((self.lengths - counts).min()))

    def describe(self, row: int | np.integer, noun: str = "time") -> str:
        number = self.position[row] + self.skipped
        label = show(self.times[self.unit[row]][self.position[row]])
        text = f"{noun} {number}" + ("" if label == str(number) else f" ({label})")
        return text if self.units is None else f"{text} of unit {self.units[self.unit[row]]}"

    def brief(self, row: int | np.integer) -> str:
        label = show(self.times[self.unit[row]][self.position[row]])
        return label if self.units is None else f"{label} in unit {self.units[self.unit[row]]}"

    @cached_property
    def _time_axis(self) -> tuple[pd.Index, np.ndarray]:
        """The result's times, and the place of each row among them."""
        if self.units is None:
            return self.times[0], self.position
        stacked = self.times[0].append(self.times[1:])
        if stacked.dtype.kind in "iufmM":
            union = stacked.unique().sort_values()
            if len(union) <= _SPARSEST * max(self.lengths.max(), 50):
                return union, union.get_indexer(stacked)
        return pd.RangeIndex(self.lengths.max()) + self.skipped, self.position

    @property
    def time_places(self) -> np.ndarray:
        """Of each row, among the times of all series."""
        return self._time_axis[1]

    @property
    def coords(self) -> dict[str, np.ndarray]:
        units = {} if self.units is None else {"unit": np.asarray(self.units)}
        return units | {"time": np.asarray(self._time_axis[0])}

    @property
    def cells(self) -> int:
        """How many rows the result has room for."""
        return len(self.times) * len(self._time_axis[0])

    def spread(self, array: Any, axis: int) -> np.ndarray:
        """Turn the rows along `axis` into the axes of `coords`, with NaN where a unit has none."""
        array = np.asarray(array)
        if self.units is None:
            return array
        shape = (*array.shape[:axis], len(self.times), len(self._time_axis[0]))
        shape += array.shape[axis + 1 :]
        if self.cells == len(self.unit):
            return array.reshape(shape)
        grid = np.full(shape, np.nan, array.dtype if array.dtype.kind == "f" else float)
        grid[(slice(None),) * axis + (self.unit, self._time_axis[1])] = array
        return grid
