"""Leave-future-out cross-validation (Bürkner, Gabry and Vehtari, 2020)."""

import warnings
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax import Array

from pgjax import trees
from pgjax._xla.cache import reusing
from pgjax._xla.compiler import compiled
from pgjax._xla.fingerprints import double_precision
from pgjax.analysis.ahead import Rows, predicted
from pgjax.analysis.fitted import Fitted
from pgjax.analysis.origins import DRAWS, Origins, Scored
from pgjax.checks import check_count, check_key
from pgjax.data.datasets import data_groups, dataset, tree
from pgjax.data.reading import Observed
from pgjax.model.state_space import StateSpaceModel
from pgjax.model.target import ModelTarget
from pgjax.run.memory import check_memory
from pgjax.run.problem import Model, pose
from pgjax.run.progress import counting
from pgjax.run.sampling import sample
from pgjax.smc.feynman_kac import Theta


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
    observed = pose(model, y, inputs, panel).observed
    times = _checked_times(observed, getattr(model, "lags", 0), start)
    fit, origin, made, refits, rows = None, int(start), [], [], None
    with counting("backtest", times.max() + 1 - start, progress) as bar:
        while origin <= times.max():
            fit_key, own_key = jax.random.split(jax.random.fold_in(key, origin))
            past = _before(observed, times < origin)
            fit = sample(fit_key, model, past, init=fit, progress=False)
            refits.append(origin)
            with double_precision():
                fitted = Fitted(model, fit, observed)
                rows = rows or _checked_rows(own_key, fitted, times < origin, int(horizon))
                for part in Origins(own_key, fitted, rows, times[rows.kept], origin, int(horizon)):
                    made.append(part)
                    bar.update((reached := times[rows.kept][part.places].max() + 1) - origin)
                    origin = reached
    assert rows is not None
    scored = jax.tree.map(lambda *each: np.concatenate(each), *made)
    scored = trees.on_host(scored, np.argsort(scored.places))
    groups = _labelled(scored, rows, np.isin(times[rows.kept][scored.places], refits))
    return tree(groups | data_groups(observed), {"num_fits": len(refits)})


def _checked_times(observed: Observed, lags: int, start: int) -> np.ndarray:
    labels, times = observed.labels, observed.labels.time_places
    if start > times.max():
        raise ValueError(f"start is {start}, but y has only {times.max() + 1} times. Lower it.")
    counts = np.bincount(labels.unit[times < start], minlength=len(labels.times))
    if counts.min() <= lags:
        name = "y" if labels.units is None else f"Unit {labels.units[counts.argmin()]}"
        raise ValueError(
            f"{name} has only {counts.min()} rows before the first origin. Raise start."
        )
    return times


def _before(observed: Observed, kept: np.ndarray) -> Observed:
    labels = observed.labels
    counts = np.bincount(labels.unit[kept])
    times = [own[:count] for own, count in zip(labels.times, counts, strict=True)]
    return Observed(
        trees.on_host(observed.y, kept),
        trees.on_host(observed.inputs, kept),
        replace(labels, times=times),
    )


def _checked_rows(key: Array, fitted: Fitted, is_past: np.ndarray, horizon: int) -> Rows:
    """A NumPyro model is handed all of y, so it could let an early step see a late row."""
    theta, (problem, target) = trees.on_host(fitted.thetas(), 0), (fitted.problem, fitted.target)
    rows = Rows(problem, target, theta).checked()
    check_memory(
        16.0 * DRAWS * horizon * rows.y[-np.sum(~is_past) :].size,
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
    given = (
        trees.on_host(theta, np.newaxis),
        ones,
        rows.steps[count, :1],
        min(horizon, rows.count - count),
    )
    changed = pose(fitted.model, observed._replace(y=other)).build()
    draws = [predicted(key, own, *given)[0] for own in (target, changed)]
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


def _crps(draws: np.ndarray, y: np.ndarray) -> np.ndarray:
    """E|X - y| - E|X - X'| / 2, along the second axis."""
    count = draws.shape[1]
    shares = (2 * np.arange(count) + 1 - count) / count**2
    return np.abs(draws - y[:, None]).mean(1) - np.einsum(
        "j,ij...->i...", shares, np.sort(draws, 1)
    )


def _labelled(scored: Scored, rows: Rows, refits: np.ndarray) -> dict[str, xr.Dataset]:
    labels, places, horizon = rows.labels, scored.places, scored.log_score.shape[1]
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
            f"data to estimate their density, so {doubted.sum()} log scores are NaN. Use crps.",
            stacklevel=4,
        )
    origins = labels.last(np.bincount(labels.unit[places], minlength=len(labels.times)))
    steps = {"horizon": np.arange(1, horizon + 1)}
    each = {"chain": np.arange(1), "draw": np.arange(DRAWS)} | steps
    scores = dataset({"log_score": np.where(is_seen, scored.log_score, np.nan).T}, steps, origins)
    groups = {
        "predictions": rows.by_part(draws.transpose(1, 2, 0, 3)[None], each, origins),
        "scores": scores.assign(crps=rows.variable(_crps(draws, y).swapaxes(0, 1), steps, origins)),
        "sample_stats": dataset({"ess": scored.ess, "refit": refits}, {}, origins),
    }
    order = "chain", "draw", "unit", "origin", "horizon", ...
    return {
        n: g.rename(time="origin").transpose(*order, missing_dims="ignore")
        for n, g in groups.items()
    }
