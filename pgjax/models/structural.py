"""Structural time series (Harvey, 1989). `y` only sets the scale of the default priors."""

from typing import Any

import numpyro.distributions as dist

from pgjax.model.state_space import StateSpaceModel
from pgjax.models._priors import centre_and_spread, replaced


def local_level(y: Any, **prior: Any) -> StateSpaceModel:
    """A random walk x with steps of SD `level_sd`, seen through noise of SD `noise_sd`."""
    centre, spread = centre_and_spread(y)
    defaults = {"level_sd": dist.HalfNormal(spread), "noise_sd": dist.HalfNormal(spread)}
    return StateSpaceModel(
        replaced(defaults, prior),
        initial=lambda p, u: dist.Normal(centre, 10 * spread),
        transition=lambda p, x, u: dist.Normal(x, p["level_sd"]),
        observation=lambda p, x, u: dist.Normal(x, p["noise_sd"]),
    )


def local_trend(y: Any, **prior: Any) -> StateSpaceModel:
    """A local `level` that drifts by a `slope`, itself a random walk with SD `slope_sd`."""
    centre, spread = centre_and_spread(y)
    defaults = {
        "level_sd": dist.HalfNormal(spread),
        "slope_sd": dist.HalfNormal(0.1 * spread),
        "noise_sd": dist.HalfNormal(spread),
    }
    return StateSpaceModel(
        replaced(defaults, prior),
        initial=lambda p, u: {
            "level": dist.Normal(centre, 10 * spread),
            "slope": dist.Normal(0.0, spread),
        },
        transition=lambda p, x, u: {
            "level": dist.Normal(x["level"] + x["slope"], p["level_sd"]),
            "slope": dist.Normal(x["slope"], p["slope_sd"]),
        },
        observation=lambda p, x, u: dist.Normal(x["level"], p["noise_sd"]),
    )
