"""Forecasts from the origins after a fit, for as long as its reweighted draws serve."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from pgjax import trees
from pgjax.analysis.ahead import Rows, predicted
from pgjax.analysis.filters import CELLS
from pgjax.analysis.fitted import Fitted
from pgjax.analysis.following import Following, log_mean, resampled, weights_before
from pgjax.checks import host_generator
from pgjax.trees import Tree

DRAWS = 2000  # of each prediction
_DEGENERATE = 0.15  # the effective share of the draws of θ, below which it is fitted again
_FEWEST = 3.0  # effective draws in a log score
_MOST_AT_ONCE = 128


class Scored(NamedTuple):
    """Each field has a first axis of rows: those that are forecast one step ahead."""

    places: np.ndarray  # among all rows
    draws: np.ndarray  # then (draw, horizon, value)
    log_score: np.ndarray  # then (horizon,)
    ess: np.ndarray  # of θ


class Origins:
    """The rows lie at these `times`, and the fit is of those before `first`."""

    def __init__(
        self, key: Array, fitted: Fitted, rows: Rows, times: np.ndarray, first: int, horizon: int
    ) -> None:
        self._key, self._target, self._rows = key, fitted.target, rows
        self._times, self._first, self._horizon = times, first, horizon
        self._following = own = Following(key, fitted, rows, times >= first, "parents")
        each = own.count * own.filters.draws * horizon * rows.y.shape[1] * len(rows.labels.times)
        self._window = int(np.clip(4 * CELLS // each, 1, _MOST_AT_ONCE))
        own.choose_size((times >= first) & (times < first + self._window))

    def __iter__(self) -> Iterator[Scored]:
        rng, end = host_generator(self._key), self._times.max() + 1
        for start in range(self._first, end, self._window):
            scored = self._scored(rng, start)
            times = self._times[scored.places]
            lost = times[~(scored.ess >= _DEGENERATE * self._following.count)].min(initial=end)
            if (times < lost).any():
                yield trees.on_host(scored, times < lost)
            if lost < end:
                return

    def _scored(self, rng: np.random.Generator, start: int) -> Scored:
        """A window of origins. The filters pass over all new rows up to its end."""
        following, times, by_row = self._following, self._times, self._rows.steps
        passed = (times >= self._first) & (times < start + self._window)
        places = np.flatnonzero(passed & (times >= start))
        steps, restart = following.plan(passed)
        is_kept = np.isin(steps, by_row[places])
        parts = [
            (block.terms, block.ess, trees.on_host(block.kept, np.s_[:, is_kept[own]]))
            for own, block in following.filters.blocks(self._key, steps, restart)
        ]
        terms, ess, parents = jax.tree.map(lambda *each: np.concatenate(each, 1), *parts)
        own = np.searchsorted(steps, by_row[passed])
        terms, ess = terms[:, own].sum(-1), ess[:, own].min(-1)
        weights = weights_before(terms, times[passed])[0]
        weights, terms, ess = trees.on_host(
            (weights, terms, ess), np.s_[:, times[passed] >= start, None]
        )

        values, logs = self._ahead(start, places, parents, steps[is_kept])
        if logs is not None:  # the filter's own term is the better estimate one step ahead
            later, sizes = log_mean(np.array(1 / len(logs)), logs[..., 1:], np.array(1.0))
            terms = np.concatenate([terms, later.sum(2)], -1)
            ess = np.concatenate([ess, np.nan_to_num(sizes, nan=1).min(2)], -1)
        scores, effective = log_mean(weights, terms, ess)
        lanes, draws = resampled(rng, weights[..., 0], values.shape[2], DRAWS)
        return Scored(
            places,
            values[lanes, np.arange(len(places)), draws].swapaxes(0, 1),
            np.where(effective >= _FEWEST, scores, np.nan),
            1 / (weights[..., 0] ** 2).sum(0),
        )

    def _ahead(
        self, start: int, places: np.ndarray, parents: Tree, steps: np.ndarray
    ) -> tuple[np.ndarray, Any]:
        """Draws of y by (θ, row, draw, horizon, value), and the log density of the data given each,
        by (draw, θ, row, unit of a plate, horizon). The `parents` are those of the `steps`."""
        following, rows = self._following, self._rows
        # Always as many, so that a later window compiles nothing.
        room, units = self._window * len(rows.labels.times), rows.steps.shape[1]
        chosen = np.searchsorted(steps, np.resize(rows.steps[places], room * units))
        key = jax.random.fold_in(self._key, following.count + start)
        given = following.thetas, trees.on_host(parents, np.s_[:, chosen]), steps[chosen]
        values, logs = jax.tree.map(
            lambda a: a.reshape(len(a), room, units, *a.shape[2:])[:, : len(places)],
            predicted(key, self._target, *given, self._horizon, following.is_exact),
        )
        values = np.moveaxis(values, 2, -2)
        return values.reshape(*values.shape[:4], -1), None if logs is None else np.moveaxis(
            logs, 3, 0
        )
