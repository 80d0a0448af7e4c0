"""The renewal equation with a drifting reproduction number (Fraser, 2007; Abbott et al., 2020)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from pgjax.model.state_space import StateSpaceModel
from pgjax.models._priors import replaced
from pgjax.smc.feynman_kac import Theta

State = dict[str, Any]


def renewal(
    generation: Any, delay: Any = (1,), *, weekdays: bool = False, **prior: Any
) -> StateSpaceModel:
    """Reports of `infections`, each day's being `R` times a weighted sum of the `earlier` ones.

    Args:
        generation: the weights of infections 1, 2, … days before.
        delay: the weights of a report 0, 1, … days after an infection. Both are scaled to sum to 1.
        weekdays: whether a week's reports fall on its days in unequal `shares`, from the first row.

    Before the first row there were `seeded` infections a day. `log_r` starts near log `first_r`,
    and is a random walk with steps of SD `sd`. R is its exponential, times that of the row of
    `inputs` if there are any, which can so stand for an intervention. Reports are negative
    binomial with this `dispersion`, or Poisson if that is None, and `rho` of the infections.
    """
    generation, delay = _weights("generation", generation), _weights("delay", delay)
    size = max(len(generation), len(delay))
    generation, delay = (np.pad(w, (0, size - len(w))) for w in (generation, delay))
    defaults = {
        "first_r": 1.0,
        "sd": dist.HalfNormal(0.1),
        "seeded": dist.LogNormal(3.0, 3.0),
        "dispersion": dist.LogNormal(2.5, 1.5),
        "rho": 1.0,
        **({"shares": dist.Dirichlet(jnp.full(7, 5.0))} if weekdays else {}),
    }
    chosen = {name: value for name, value in replaced(defaults, prior).items() if value is not None}

    def day(law: dist.Distribution, past: Array, u: Array, t: Array) -> State:
        if u is not t and jnp.size(u) != 1:  # without inputs, u is the time itself
            raise ValueError("inputs must be one column: what is added to log R on each day.")
        log_r = numpyro.sample("log_r", law)
        r = jnp.exp(log_r + (0.0 if u is t else jnp.reshape(u, ())))
        new = r * (generation * past).sum()
        return {"log_r": log_r, "R": r, "infections": new, "earlier": past[:-1]}

    def recent(x: State) -> Array:
        return jnp.append(x["infections"], x["earlier"])

    def observation(p: Theta, x: State, u: Array, *, t: Array) -> dist.Distribution:
        mean = p["rho"] * (delay * recent(x)).sum() * (7 * p["shares"][t % 7] if weekdays else 1)
        has_dispersion = "dispersion" in p
        return (
            dist.NegativeBinomial2(mean, p["dispersion"]) if has_dispersion else dist.Poisson(mean)
        )

    return StateSpaceModel(
        chosen,
        lambda p, u, *, t: day(
            dist.Normal(jnp.log(p["first_r"]), 0.5), jnp.full(size, p["seeded"], float), u, t
        ),
        lambda p, x, u, *, t: day(dist.Normal(x["log_r"], p["sd"]), recent(x), u, t),
        observation,
    )


def _weights(name: str, given: Any) -> np.ndarray:
    weights = np.asarray(given, float)
    if weights.ndim != 1 or not (
        np.isfinite(weights).all() and weights.min(initial=0) >= 0 and weights.any()
    ):
        raise ValueError(
            f"{name} must be a list of weights, one for each day: none negative, and not all zero."
        )
    return weights / weights.sum()
