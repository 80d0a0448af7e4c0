"""Hidden regimes, and Hamilton's (1989) Markov-switching autoregression."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from pgjax.checks import check_choice, check_count
from pgjax.data.arrays import as_arrays
from pgjax.model.state_space import StateSpaceModel
from pgjax.models._priors import centre_and_spread, replaced
from pgjax.smc.feynman_kac import Theta

State = dict[str, Array]


def hidden_markov(
    y: Any, regimes: int = 2, *, family: str = "normal", **prior: Any
) -> StateSpaceModel:
    """The regime x picks one of the increasing `means`; for "poisson" counts, they are log means.

    Row i of `matrix` is the law of the regime after regime i. Normal data have an `sd` for each.
    """
    check_choice("family", family, ("normal", "poisson"))
    is_count = family == "poisson"
    centre, spread = centre_and_spread(np.log(as_arrays(y, "y") + 0.5) if is_count else y)
    defaults = _regimes(regimes, centre, spread)
    defaults |= (
        {} if is_count else {"sd": dist.LogNormal(np.log(spread / 2), 0.7).expand((regimes,))}
    )

    def observation(p: Theta, x: Array, u: Any) -> dist.Distribution:
        return (
            dist.Poisson(jnp.exp(p["means"])[x])
            if is_count
            else dist.Normal(p["means"][x], p["sd"][x])
        )

    return StateSpaceModel(
        replaced(defaults, prior),
        initial=lambda p, u: _stationary(p["matrix"]),
        transition=lambda p, x, u: dist.CategoricalProbs(p["matrix"][x]),
        observation=observation,
    )


def markov_switching_ar(y: Any, order: int = 4, regimes: int = 2, **prior: Any) -> StateSpaceModel:
    """y less the mean of its `regime` is an AR(`order`) with coefficients `phi` and SD `sigma`.

    The `means` increase, so regime 0 is the lowest. Row i of `matrix` is the law of the regime
    after regime i. The state also holds the `earlier` regimes that the lags need. `y` only sets
    the scale of the default priors.
    """
    check_count("order", order, 1)
    centre, spread = centre_and_spread(y)
    defaults = _regimes(regimes, centre, spread) | {
        "phi": dist.Normal(0.0, 0.5).expand((order,)),
        "sigma": dist.HalfNormal(spread),
    }

    def initial(p: Theta, u: Any) -> State:
        chain = [numpyro.sample("oldest", _stationary(p["matrix"]))]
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


def _regimes(count: int, centre: float, spread: float) -> dict[str, Any]:
    check_count("regimes", count, 2)
    # The lowest mean, and then the logarithm of each gap.
    lowest_and_gaps = dist.Normal(
        jnp.array([centre - spread] + [np.log(2 * spread / count)] * (count - 1)),
        jnp.array([spread] + [0.5] * (count - 1)),
    )
    return {
        "means": dist.TransformedDistribution(lowest_and_gaps, dist.transforms.OrderedTransform()),
        "matrix": dist.Dirichlet(2 / (count - 1) * (1 - jnp.eye(count)) + 8 * jnp.eye(count)),
    }


def _stationary(matrix: Array) -> dist.Distribution:
    ones = jnp.ones(len(matrix))
    return dist.CategoricalProbs(jnp.linalg.solve(1 + jnp.diag(ones) - matrix.T, ones))
