"""Forecasts from each of many origins, scored against what came (Bürkner, Gabry and Vehtari, 2020)."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from jax import Array
from scipy.special import logsumexp

from pgjax import trees
from pgjax._xla.cache import reusing
from pgjax._xla.compiler import compiled
from pgjax._xla.fingerprints import double_precision
from pgjax.analysis.ahead import Rows, predicted
from pgjax.analysis.filters import CELLS
from pgjax.analysis.fitted import Fitted
from pgjax.analysis.following import Following, log_mean, normalised, resampled, weights_before
from pgjax.checks import check_count, check_key, host_generator
from pgjax.data.datasets import data_groups, dataset, tree
from pgjax.data.reading import Observed
from pgjax.model.state_space import StateSpaceModel
from pgjax.model.target import ModelTarget
from pgjax.run.memory import check_memory
from pgjax.run.problem import Model, pose
from pgjax.run.progress import counting
from pgjax.run.sampling import sample
from pgjax.smc.feynman_kac import Theta

_DRAWS = 2000  # of each prediction
_DEGENERATE = 0.15  # the effective share of the draws of θ, below which it is fitted again
_FEWEST = 3.0  # effective draws in a log score
_MOST_ORIGINS = 128  # at once


class _Scored(NamedTuple):
    """Each field has a first axis of rows: those that are forecast one step ahead."""

    draws: np.ndarray  # then (draw, horizon, value)
    log_score: np.ndarray  # then (horizon,)
    ess: np.ndarray  # of θ


@reusing()
def backtest(
    key: Array,
    model: Model,
    y: Any,
    *,
    start: int,
    horizon: int = 1,
    inputs: Any = None,
    panel: bool = False,
    progress: bool = True,
) -> xr.DataTree:
    """Forecast from each origin, given only the rows before it, and score the forecasts.

    The posterior is carried from one origin to the next by reweighting. It is fitted again, at the
    defaults of `sample`, only when the weights degenerate.

    Args:
        y, inputs, panel: as for `sample`.
        start: the number of rows before the first origin; in a panel, the number of times.
        horizon: how many rows to forecast from each origin.

    Returns:
        The groups `predictions`, with draws of y, and `scores`, with the log predictive density
        `log_score` and `crps`. They are by `origin`, the time of the first row that is forecast,
        and by `horizon`, from 1. What lies in a gap or past the end has no score. `sample_stats`
        has the effective number of draws of θ, `ess`, and marks each origin with a `refit`.
    """
    check_key(key)
    check_count("start", start, 1)
    check_count("horizon", horizon, 1)
    observed, rng = pose(model, y, inputs, panel).observed, host_generator(key)
    times = _checked_times(observed, getattr(model, "lags", 0), start)
    fit, origin, made, refits, rows = None, int(start), [], [], None
    with counting("backtest", times.max() + 1 - start, progress) as bar:
        while origin <= times.max():
            fit_key, own_key = jax.random.split(jax.random.fold_in(key, origin))
            fit = sample(
                fit_key, model, _before(observed, times < origin), init=fit, progress=False
            )
            refits.append(origin)
            with double_precision():
                fitted = Fitted(model, fit, observed)
                rows = rows or _checked_rows(own_key, fitted, times < origin, int(horizon))
                own = times[rows.kept]
                following = Following(own_key, fitted, rows, own >= origin, "parents")
                for places, scored in _scored(
                    own_key, rng, fitted, following, rows, own, origin, int(horizon)
                ):
                    made.append((places, scored))
                    bar.update(own[places].max() + 1 - origin)
                    origin = own[places].max() + 1
    assert rows is not None
    order = np.argsort(places := np.concatenate([places for places, _ in made]))
    scored = jax.tree.map(lambda *each: np.concatenate(each)[order], *(own for _, own in made))
    return _labelled(
        scored, rows, places[order], np.isin(times[rows.kept][places[order]], refits), observed
    )


def _checked_times(observed: Observed, lags: int, start: int) -> np.ndarray:
    labels, times = observed.labels, observed.labels.time_places
    if start > times.max():
        raise ValueError(f"start is {start}, but y has only {times.max() + 1} times. Lower it.")
    counts = np.bincount(labels.unit[times < start], minlength=len(labels.times))
    if counts.min() <= lags:
        name = "y" if labels.units is None else f"Unit {labels.units[counts.argmin()]}"
        raise ValueError(
            f"{name} has {counts.min()} rows before the first origin, and needs {lags + 1}. Raise start."
        )
    return times


def _before(observed: Observed, kept: np.ndarray) -> Observed:
    labels = observed.labels
    counts = np.bincount(labels.unit[kept])
    times = [own[:count] for own, count in zip(labels.times, counts, strict=True)]
    return Observed(*trees.on_host(observed[:2], kept), replace(labels, times=times))


def _checked_rows(key: Array, fitted: Fitted, is_past: np.ndarray, horizon: int) -> Rows:
    """A NumPyro model is handed all of y, so it could let an early step see a late row."""
    theta, (problem, target) = trees.on_host(fitted.thetas(), 0), (fitted.problem, fitted.target)
    rows = Rows(problem, target, theta).checked()
    check_memory(
        16.0 * _DRAWS * horizon * rows.y[-np.sum(~is_past) :].size,
        "Raise start, or lower the horizon.",
    )
    if isinstance(fitted.model, StateSpaceModel):
        return rows
    observed, count = problem.observed, rows.count - np.sum(~is_past)
    short = pose(fitted.model, _before(observed, is_past)).build()
    early = np.asarray(_terms(short, theta)).reshape(-1, count).T
    is_blind = np.allclose(
        np.asarray(_terms(target, theta))[rows.steps[:count]], early, equal_nan=True
    )
    other = jax.tree.map(
        lambda a: np.concatenate([a[is_past], np.resize(a[is_past][::-1], a[~is_past].shape)]),
        observed.y,
    )
    ones = jax.tree.map(lambda s: np.ones((1, 1, 4, *s.shape), s.dtype), target.layout.carry)
    draws = [
        predicted(
            key,
            own,
            trees.on_host(fitted.thetas(), slice(1)),
            ones,
            rows.steps[count, :1],
            min(horizon, rows.count - count),
        )[0]
        for own in (target, pose(fitted.model, observed._replace(y=other)).build())
    ]
    if not (is_blind and np.allclose(*draws, equal_nan=True)):
        raise ValueError(
            "The model's forecasts read later rows of y, or its length, as a mean over time does, "
            "or a lag at a longer horizon. Write it as a StateSpaceModel, with `lags`."
        )
    return rows


@compiled()
def _terms(target: ModelTarget, theta: Theta) -> Array:
    return target.log_terms(
        theta, jax.tree.map(lambda a: ~a if a.dtype == bool else a + 1, target.blank_path())
    )


def _scored(
    key: Array,
    rng: np.random.Generator,
    fitted: Fitted,
    following: Following,
    rows: Rows,
    times: np.ndarray,
    origin: int,
    horizon: int,
) -> Any:
    """Windows of rows from `origin` on, each with its scores, until the weights degenerate."""
    each = (
        following.count
        * following.filters.draws
        * horizon
        * rows.y.shape[1]
        * len(rows.labels.times)
    )
    window = int(np.clip(4 * CELLS // each, 1, _MOST_ORIGINS))
    following.sized((times >= origin) & (times < origin + window))
    for first in range(origin, times.max() + 1, window):
        passed = (times >= origin) & (times < first + window)
        steps, restart = following.plan(passed)
        places = np.flatnonzero(passed & (times >= first))
        wanted = np.isin(steps, rows.steps[places])
        parts = [
            (b[:2], trees.on_host(b.kept, np.s_[:, wanted[k]]))
            for k, b in following.filters.blocks(key, steps, restart)
        ]
        (terms, ess), parents = jax.tree.map(lambda *a: np.concatenate(a, 1), *parts)
        own = np.searchsorted(steps, rows.steps[passed])
        terms, ess = terms[:, own].sum(-1), ess[:, own].min(-1)
        weights, terms, ess = (
            a[:, times[passed] >= first]
            for a in (weights_before(terms, times[passed])[0], terms, ess)
        )

        # Always as many rows, so that a later window compiles nothing.
        chosen = np.searchsorted(
            steps[wanted],
            np.resize(
                rows.steps[places], (window * len(rows.labels.times), rows.steps.shape[1])
            ).ravel(),
        )
        own_key, count = jax.random.fold_in(key, following.count + first), len(places)
        made = predicted(
            own_key,
            fitted.target,
            following.thetas,
            trees.on_host(parents, np.s_[:, chosen]),
            steps[wanted][chosen],
            horizon,
            following.is_exact,
        )
        values, logs = jax.tree.map(
            lambda a: a.reshape(len(a), -1, rows.steps.shape[1], *a.shape[2:])[:, :count], made
        )
        values = np.moveaxis(values, 2, -2).reshape(*values.shape[:2], *values.shape[3:5], -1)
        terms, ess = terms[..., None], ess[..., None]
        if horizon > 1:
            later = logs[..., 1:]  # with the axes (θ, row, unit of a plate, draw, horizon)
            terms = np.concatenate(
                [terms, (logsumexp(later, 3) - np.log(later.shape[3])).sum(2)], -1
            )  # pyright: ignore[reportOperatorIssue]
            ess = np.concatenate(
                [
                    ess,
                    np.nan_to_num(
                        1 / (normalised(np.moveaxis(later, 3, 0)) ** 2).sum(0), nan=1
                    ).min(2),
                ],
                -1,
            )
        scores, effective = log_mean(weights[..., None], terms, ess)
        lanes, draws = resampled(rng, weights, values.shape[2], _DRAWS)
        scored = _Scored(
            values[lanes, np.arange(count), draws].swapaxes(0, 1),
            np.where(effective >= _FEWEST, scores, np.nan),
            1 / (weights**2).sum(0),
        )
        lost = times[places][~(scored.ess >= _DEGENERATE * following.count)].min(
            initial=times.max() + 1
        )
        if (kept := times[places] < lost).any():
            yield places[kept], trees.on_host(scored, kept)
        if not kept.all():
            return


def _crps(draws: np.ndarray, y: np.ndarray) -> np.ndarray:
    """E|X - y| - E|X - X'| / 2, along the second axis."""
    count = draws.shape[1]
    shares = (2 * np.arange(count) + 1 - count) / count**2
    return np.abs(draws - y[:, None]).mean(1) - np.einsum(
        "j,ij...->i...", shares, np.sort(draws, 1)
    )


def _labelled(
    scored: _Scored, rows: Rows, places: np.ndarray, refits: np.ndarray, observed: Observed
) -> xr.DataTree:
    labels, horizon = rows.labels, scored.log_score.shape[1]
    ahead = places[:, None] + np.arange(horizon)
    is_inside = (
        labels.position[places][:, None] + np.arange(horizon)
        < labels.lengths[labels.unit[places]][:, None]
    )
    y = np.where(is_inside[..., None], rows.y[np.minimum(ahead, rows.count - 1)], np.nan)
    is_seen, draws = (
        ~np.isnan(y).all(-1),
        np.where(is_inside[:, None, :, None], scored.draws, np.nan),
    )
    if (doubted := is_seen & np.isnan(scored.log_score)).any():
        warnings.warn(
            f"From {labels.describe(places[doubted.any(1).argmax()])}, too few draws came near the "
            f"data to estimate their density, so {doubted.sum()} log scores are NaN. Compare by crps.",
            stacklevel=4,
        )
    origins = labels.last(np.bincount(labels.unit[places], minlength=len(labels.times)))
    steps = {"horizon": np.arange(1, horizon + 1)}
    each = {"chain": np.arange(1), "draw": np.arange(_DRAWS)} | steps
    scores = dataset({"log_score": np.where(is_seen, scored.log_score, np.nan).T}, steps, origins)
    groups = {
        "predictions": rows.by_part(draws.transpose(1, 2, 0, 3)[None], each, origins),
        "scores": scores.assign(crps=rows.variable(_crps(draws, y).swapaxes(0, 1), steps, origins)),
        "sample_stats": dataset({"ess": scored.ess, "refit": refits}, {}, origins),
    }
    order = "chain", "draw", "unit", "origin", "horizon", ...
    groups = {
        n: g.rename(time="origin").transpose(*order, missing_dims="ignore")
        for n, g in groups.items()
    }
    return tree(
        groups | data_groups(observed),
        {"num_fits": len(np.unique(labels.time_places[places[refits]]))},
    )
