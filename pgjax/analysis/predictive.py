"""Prior and posterior predictive draws, and forecasts."""

import numbers
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import numpyro.distributions as dist
import xarray as xr
from jax import Array

from pgjax._xla.cache import reusing
from pgjax.analysis.numpyro_scenario import NumPyroScenario
from pgjax.analysis.scenario import Scenario
from pgjax.analysis.timeline import fitted_data, future_of
from pgjax.checks import check_count
from pgjax.data.datasets import data_groups, group_of, tree
from pgjax.data.reading import read
from pgjax.model.state_space import StateSpaceModel
from pgjax.run.memory import check_memory
from pgjax.run.problem import Model


@reusing()
def simulate(
    key: Array,
    model: Model,
    like: Any,
    *,
    inputs: Any = None,
    theta: Mapping[str, Any] | None = None,
    num_draws: int = 1000,
    panel: bool = False,
    redraw_path: bool = False,
    progress: bool = True,
) -> xr.DataTree:
    """Draw series from the prior predictive law or, given a fit, from the posterior one.

    Args:
        like: a number of times; or a series, which lends its times and its first `lags` rows; or
            a fit, each of whose joint draws of θ and the path then gets a new series.
        inputs: as for `sample`. A fit brings its own.
        theta: values for some or all parameters, in place of draws from the prior.
        num_draws: how many series to draw from the prior.
        panel: whether `like` and `inputs` hold many series.
        redraw_path: with a fit, whether each θ gets a new path too, so that a check of the series
            tests the dynamics. The paths are then the group `predictive_states`.
        progress: whether to show a progress bar if it takes long.

    Returns:
        The groups `prior`, `states` and `prior_predictive`; or the fit, with the new group
        `posterior_predictive`.
    """
    if isinstance(like, xr.DataTree):
        if theta is not None:
            raise ValueError("A fit brings its own parameters. Leave out theta, or the fit.")
        observed = fitted_data(like, inputs)
        made = _scenario(model, progress, observed).from_fit(
            key, like, "start" if redraw_path else "hold", {}
        )
        fit = like.copy()
        if redraw_path:
            fit["predictive_states"] = xr.DataTree(made["states"])
        fit["posterior_predictive"] = xr.DataTree(_warned(made)["y"])
        return fit
    check_count("num_draws", num_draws, 1)
    counted = isinstance(like, numbers.Integral)
    if counted:
        check_count("The number of times", like, 1)
        check_memory(32 * int(like) * int(num_draws), "Ask for fewer draws or times.")
        if getattr(model, "lags", 0) or panel:
            raise ValueError(
                "With lags or a panel, give series in place of a number of times. Only their "
                "times and first `lags` rows are used, so the rest may be NaN."
            )
    observed = read(np.zeros(int(like)) if counted else like, inputs, panel=panel)
    made = _warned(_scenario(model, progress, observed).from_prior(key, theta or {}, num_draws))
    groups = {"prior": made["theta"], "states": made["states"], "prior_predictive": made["y"]}
    return tree(groups if counted else groups | data_groups(observed), {})


@reusing()
def forecast(
    key: Array,
    model: Model,
    fit: xr.DataTree,
    horizon: Any = None,
    *,
    inputs: Any = None,
    theta: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> xr.DataTree:
    """Continue each joint draw of `fit` past the end of its series.

    Args:
        horizon: the number of steps, or the future times. By default, the rows of `inputs`.
        inputs: the future rows, in the form of those that `fit` was made with.
        theta: for a scenario, the values that some parameters take from now on: one for all draws,
            or an array by chain and draw. A fixed parameter takes one.
        progress: whether to show a progress bar if it takes long.

    Returns:
        The groups `states` and `predictions` over the future times, and the fit's data.
    """
    past = fitted_data(fit, None)
    if (inputs is None) != (past.inputs is None):
        raise ValueError(
            "The fit was made with inputs, so a forecast needs their future rows as `inputs`."
            if inputs is None
            else "The fit was made without inputs. Leave them out, and give a horizon."
        )
    sizes = group_of(fit, "states").sizes
    ahead, labels = future_of(past, horizon, inputs, sizes["chain"] * sizes["draw"])
    theta = dict(theta or {})
    if isinstance(model, StateSpaceModel) and isinstance(prior := model.prior, Mapping):
        fixed = [
            name
            for name in theta
            if name in prior and not isinstance(prior[name], dist.Distribution)
        ]
        model = replace(model, prior={**prior, **{name: theta.pop(name) for name in fixed}})
    elif theta and not isinstance(model, StateSpaceModel):
        raise ValueError(
            "A NumPyro model makes its past from the same parameters as its future, so a scenario "
            "would change both. Write it as a StateSpaceModel, or make the change an input."
        )
    made = _warned(
        _scenario(model, progress, past, ahead, labels).from_fit(key, fit, "continue", theta)
    )
    groups = {"states": made["states"], "predictions": made["y"]}
    return tree(groups | {"observed_data": group_of(fit, "observed_data")}, {})


def _scenario(model: Model, progress: bool, *given: Any) -> Scenario | NumPyroScenario:
    kind: Any = Scenario if isinstance(model, StateSpaceModel) else NumPyroScenario
    return kind(model, *given, progress=progress)


def _warned(made: dict[str, Any]) -> dict[str, Any]:
    if made["lost"]:
        warnings.warn(
            f"{made['lost']:.1%} of the series overflowed or gave a distribution invalid "
            "arguments, and are NaN from there on. Tighten the prior, or check the model.",
            stacklevel=4,
        )
    return made
