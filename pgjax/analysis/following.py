"""Carrying a posterior over new rows: a small filter for each draw, weighted by its likelihood.

This is SMC² (Chopin, Jacob and Papaspiliopoulos, 2013) between two moves of θ.
"""

import jax
import numpy as np
from jax import Array
from scipy.special import logsumexp

from pgjax import trees
from pgjax.analysis.ahead import Rows
from pgjax.analysis.filters import Filters, Restart, Wanted, exact_filter
from pgjax.analysis.fitted import Fitted
from pgjax.run.store import evenly

_THETAS, _DRAWS = 1000, 8  # the second from each filter, at each row
_SIZES, _FROM_THE_START = (64, 512), 4  # particles; and how many times more without a path
_THIN = 0.15  # the share of effective particles at a usual row, below which more are needed


class Following:
    """`fitted` has the target of all rows, and a fit of those that are not `is_new`."""

    def __init__(
        self, key: Array, fitted: Fitted, rows: Rows, is_new: np.ndarray, wanted: Wanted
    ) -> None:
        self._key, self._rows, self._is_new = key, rows, is_new
        target, kalman = fitted.target, exact_filter(fitted.target)
        carries = None if kalman else fitted.carries
        group = "posterior" if carries is None else "states"
        self.count = (
            min(fitted.count(group), _THETAS) if target.layout.parameters or not kalman else 1
        )
        chosen = evenly(fitted.count(group), self.count)
        self.thetas, self._ends = trees.on_host(fitted.thetas(group), chosen), None
        if carries is not None:
            lengths = np.bincount(rows.labels.unit[~is_new], minlength=len(rows.labels.times))
            self._ends = jax.tree.map(lambda a: a[:, lengths.cumsum() - 1][chosen], carries)
        self._passes_all = not kalman and carries is None
        draws = _DRAWS * (_THETAS // self.count)
        self.filters = Filters(
            kalman or target, self.thetas, np.arange(self.count), 0, draws, wanted
        )
        self.is_exact = bool(kalman)

    def plan(self, is_wanted: np.ndarray) -> tuple[np.ndarray, Restart | None]:
        """The steps to pass over in order to reach these rows, and where they begin anew."""
        rows, labels = self._rows, self._rows.labels
        steps = np.sort(rows.steps[is_wanted | (self._passes_all & ~self._is_new)].ravel())
        if self._ends is None:
            return steps, None
        begins = self._is_new & ~np.roll(self._is_new, 1) & (labels.position > 0)
        return steps, Restart(np.where(begins, labels.unit, -1)[steps], self._ends)

    def choose_size(self, is_wanted: np.ndarray) -> None:
        """Take as many particles as a few filters show these rows to need."""
        for size in () if self.is_exact else _SIZES:
            size *= _FROM_THE_START if self._passes_all else 1
            self.filters = self.filters._replace(size=size)
            steps, restart = self.plan(is_wanted)
            few = trees.on_host((self.thetas, self.filters.lanes, self._ends), slice(16))
            trial = self.filters._replace(thetas=few[0], lanes=few[1], draws=1, wanted=None)
            block = trial.whole(self._key, steps, restart and restart._replace(carries=few[2]))
            if np.mean(1 / np.where(np.isfinite(block.terms), block.ess, 1)) < 1 / (
                _THIN * _SIZES[0]
            ):
                break


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Along the first axis. Where none is positive, they are NaN."""
    log_weights = np.where(np.isnan(log_weights), -np.inf, log_weights)
    with np.errstate(invalid="ignore"):
        return np.exp(log_weights - logsumexp(log_weights, 0))


def weights_before(terms: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the `terms` of rows at these `times`, the weights of θ before and after each time."""
    distinct, place = np.unique(times, return_inverse=True)
    totals = np.zeros((len(distinct) + 1, len(terms)))
    np.add.at(totals, place + 1, terms.T)
    weights = normalised(totals.cumsum(0).T)
    return weights[:, place], weights[:, place + 1]


def log_mean(
    weights: np.ndarray, log_values: np.ndarray, ess: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Over the first axis; and how many draws count in it, if each value has this `ess`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.log(weights) + np.where(np.isnan(log_values), -np.inf, log_values)
        return logsumexp(logs, 0), 1 / (normalised(logs) ** 2 / ess).sum(0)  # pyright: ignore[reportReturnType]


def resampled(
    rng: np.random.Generator, weights: np.ndarray, draws: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """From `weights` by (θ, row): `count` pairs of a θ and one of its `draws`, in each row."""
    levels = rng.permutation(np.arange(count) + rng.random()) / count
    ends = np.nan_to_num(weights, nan=1 / len(weights)).cumsum(0)
    lanes = np.stack([np.searchsorted(own, levels * own[-1]) for own in ends.T], 1)
    return lanes, (np.floor(levels * count).astype(int) % draws)[:, None]
