"""Hamilton's (1989) Markov-switching autoregression."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from pgjax.checks import check_count
from pgjax.model.state_space import StateSpaceModel
from pgjax.models._priors import centre_and_spread, replaced
from pgjax.smc.feynman_kac import Theta

State = dict[str, Array]


def markov_switching_ar(y: Any, order: int = 4, regimes: int = 2, **prior: Any) -> StateSpaceModel:
    """y less the mean of its `regime` is an AR(`order`) with coefficients `phi` and SD `sigma`.

    The `means` increase, so regime 0 is the lowest. Row i of `matrix` is the law of the regime
    after regime i. The state also holds the `earlier` regimes that the lags need. `y` only sets
    the scale of the default priors.
    """
    check_count("order", order, 1)
    check_count("regimes", regimes, 2)
    centre, spread = centre_and_spread(y)
    # The lowest mean, and then the logarithm of each gap.
    lowest_and_gaps = dist.Normal(
        jnp.array([centre - spread] + [np.log(2 * spread / regimes)] * (regimes - 1)),
        jnp.array([spread] + [0.5] * (regimes - 1)),
    )
    defaults = {
        "means": dist.TransformedDistribution(lowest_and_gaps, dist.transforms.OrderedTransform()),
        "matrix": dist.Dirichlet(2 / (regimes - 1) * (1 - jnp.eye(regimes)) + 8 * jnp.eye(regimes)),
        "phi": dist.Normal(0.0, 0.5).expand((order,)),
        "sigma": dist.HalfNormal(spread),
    }

    def initial(p: Theta, u: Any) -> State:
        stationary = jnp.linalg.solve(1 + jnp.eye(regimes) - p["matrix"].T, jnp.ones(regimes))
        chain = [numpyro.sample("oldest", dist.CategoricalProbs(stationary))]
        for name in [*(f"lag_{lag}" for lag in range(order - 1, 0, -1)), "regime"]:
            chain.append(numpyro.sample(name, dist.CategoricalProbs(p["matrix"][chain[-1]])))
        return {"regime": jnp.asarray(chain[-1]), "earlier": jnp.array(chain[-2::-1])}

    def transition(p: Theta, x: State, u: Any) -> State:
        regime = numpyro.sample("regime", dist.CategoricalProbs(p["matrix"][x["regime"]]))
        return {
            "regime": jnp.asarray(regime),
            "earlier": jnp.append(x["regime"], x["earlier"][:-1]),
        }

    def observation(p: Theta, x: State, u: Any, *, past: Array) -> dist.Distribution:
        gaps = past - p["means"][x["earlier"]]
        return dist.Normal(p["means"][x["regime"]] + gaps @ p["phi"], p["sigma"])

    return StateSpaceModel(replaced(defaults, prior), initial, transition, observation, lags=order)
