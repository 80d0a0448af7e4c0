"""Count regression with a latent autoregression (Zeger, 1988)."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from pgjax.checks import check_count
from pgjax.model.state_space import StateSpaceModel
from pgjax.models._priors import replaced
from pgjax.smc.feynman_kac import Theta


def count_regression(num_inputs: int = 0, **prior: Any) -> StateSpaceModel:
    """Poisson counts of log rate `intercept` + u·`b` + x, with u a row of `num_inputs` inputs.

    x is a stationary AR(1) with mean zero, persistence `phi` and shocks of SD `sigma`. If the
    inputs have a column of ones, pass `intercept=0`.
    """
    check_count("num_inputs", num_inputs, 0)
    defaults = {
        "intercept": dist.Normal(0.0, 10.0),
        **({"b": dist.Normal(0.0, 10.0).expand((num_inputs,))} if num_inputs else {}),
        "phi": dist.Uniform(-1.0, 1.0),
        "sigma": dist.HalfNormal(1.0),
    }

    def observation(p: Theta, x: Array, u: Array, *, t: Array) -> dist.Distribution:
        # Without inputs, u is the time itself.
        if (given := 0 if u is t else jnp.size(u)) != num_inputs:
            raise ValueError(f"inputs has {given} columns. Call count_regression({given}).")
        effect = jnp.ravel(u) @ p["b"] if num_inputs else 0.0
        return dist.Poisson(jnp.exp(p["intercept"] + effect + x))

    return StateSpaceModel(
        replaced(defaults, prior),
        initial=lambda p, u: dist.Normal(0.0, p["sigma"] / jnp.sqrt(1 - p["phi"] ** 2)),
        transition=lambda p, x, u: dist.Normal(p["phi"] * x, p["sigma"]),
        observation=observation,
    )
