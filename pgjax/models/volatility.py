"""Stochastic volatility (Taylor, 1982)."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from pgjax.model.state_space import StateSpaceModel
from pgjax.models._priors import replaced
from pgjax.smc.feynman_kac import Theta


def stochastic_volatility(
    *, t_errors: bool = False, leverage: bool = False, **prior: Any
) -> StateSpaceModel:
    """Returns of mean zero, whose log variance x is a stationary AR(1).

    Its parameters are the mean `mu`, the persistence `phi` and the shocks' SD `sigma`. With
    `t_errors`, returns are Student-t with `nu` degrees of freedom and scale exp(x / 2). With
    `leverage`, a return has correlation `rho` with the next shock to x, and the first has no state.
    """
    defaults = {
        "mu": dist.Normal(0.0, 10.0),
        "phi": dist.TransformedDistribution(
            dist.Beta(20.0, 1.5),
            dist.transforms.AffineTransform(-1.0, 2.0, dist.constraints.unit_interval),
        ),
        "sigma": dist.HalfNormal(1.0),
    }
    if t_errors:
        defaults["nu"] = dist.TransformedDistribution(
            dist.Exponential(0.1),
            dist.transforms.AffineTransform(2.0, 1.0, dist.constraints.positive),
        )
    if leverage:
        defaults["rho"] = dist.Uniform(-1.0, 1.0)

    def initial(p: Theta, u: Any) -> dist.Distribution:
        return dist.Normal(p["mu"], p["sigma"] / jnp.sqrt(1 - p["phi"] ** 2))

    def transition(p: Theta, x: Array, u: Any) -> dist.Distribution:
        return dist.Normal(p["mu"] + p["phi"] * (x - p["mu"]), p["sigma"])

    def with_leverage(p: Theta, x: Array, u: Any, *, past: Array) -> dist.Distribution:
        # A missing normal return integrates out, and leaves the shock as it is without leverage.
        last, rho = past[0], p["rho"]
        if not t_errors:
            last, rho = jnp.nan_to_num(last), jnp.where(jnp.isnan(last), 0.0, rho)
        shock = last * jnp.exp(-x / 2) * (jnp.sqrt(1 - 2 / p["nu"]) if t_errors else 1)
        mean = p["mu"] + p["phi"] * (x - p["mu"]) + p["sigma"] * rho * shock
        return dist.Normal(mean, p["sigma"] * jnp.sqrt(1 - rho**2))

    def observation(p: Theta, x: Array, u: Any) -> dist.Distribution:
        scale = jnp.exp(x / 2)
        return dist.StudentT(p["nu"], 0.0, scale) if t_errors else dist.Normal(0.0, scale)

    step = with_leverage if leverage else transition
    return StateSpaceModel(
        replaced(defaults, prior), initial, step, observation, lags=int(leverage)
    )
