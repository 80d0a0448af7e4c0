"""A level or a trend behind noise (Harvey, 1989). `y` only sets the scale of the default priors."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from pgjax.model.state_space import StateSpaceModel
from pgjax.models._priors import centre_and_spread, replaced, scale_of
from pgjax.smc.feynman_kac import Theta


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


def trend_volatility(y: Any, **prior: Any) -> StateSpaceModel:
    """A random walk `trend` behind noise, each with a changing variance (Stock and Watson, 2007).

    `log_variances` holds those of the trend's steps and of the noise. They are random walks with
    steps of SDs `sd`, from about `start_log_variance`.
    """
    centre, _, step, reach = scale_of(y)
    defaults = {
        "sd": dist.HalfNormal(0.3).expand((2,)),
        "start": centre,
        "start_sd": reach,
        "start_log_variance": 2 * float(np.log(step / 2)),
    }

    def initial(p: Theta, u: Any) -> dict[str, Any]:
        log_variances = dist.Normal(p["start_log_variance"] * jnp.ones(2), 1.5)
        return {"log_variances": log_variances, "trend": dist.Normal(p["start"], p["start_sd"])}

    def transition(p: Theta, x: dict[str, Any], u: Any) -> dict[str, Any]:
        new: Any = numpyro.sample("log_variances", dist.Normal(x["log_variances"], p["sd"]))
        return {"log_variances": new, "trend": dist.Normal(x["trend"], jnp.exp(new[0] / 2))}

    return StateSpaceModel(
        replaced(defaults, prior),
        initial,
        transition,
        observation=lambda p, x, u: dist.Normal(x["trend"], jnp.exp(x["log_variances"][1] / 2)),
    )
