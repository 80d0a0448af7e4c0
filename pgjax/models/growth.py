"""Density-dependent population growth."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from pgjax.model.state_space import StateSpaceModel
from pgjax.models._priors import replaced
from pgjax.smc.feynman_kac import Theta


def theta_logistic(**prior: Any) -> StateSpaceModel:
    """A log abundance x that grows by tau[0] - tau[1]·exp(tau[2]·x), seen with Gaussian noise.

    The state's and the observation's noise have `state_precision` and `noise_precision`. The
    default priors suit the logarithm of an abundance near one, so count in thousands if need be.
    """
    defaults = {
        "tau": dist.TruncatedNormal(0.0, 1.0, low=0.0, high=3.0).expand((3,)),
        "state_precision": dist.Gamma(2.0, 1.0),
        "noise_precision": dist.Gamma(2.0, 1.0),
        "start_mean": 0.0,
        "start_sd": 1.0,
    }

    def transition(p: Theta, x: Array, u: Any) -> dist.Distribution:
        growth = p["tau"][0] - p["tau"][1] * jnp.exp(p["tau"][2] * x)
        return dist.Normal(x + growth, p["state_precision"] ** -0.5)

    return StateSpaceModel(
        replaced(defaults, prior),
        initial=lambda p, u: dist.Normal(p["start_mean"], p["start_sd"]),
        transition=transition,
        observation=lambda p, x, u: dist.Normal(x, p["noise_precision"] ** -0.5),
    )
