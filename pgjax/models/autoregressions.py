"""ARIMA (Box and Jenkins, 1970), and common factors (Stock and Watson, 1989)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from pgjax.checks import check_count
from pgjax.components import State, arma
from pgjax.data.arrays import as_arrays
from pgjax.model.state_space import StateSpaceModel
from pgjax.models._priors import centre_and_spread, replaced, scale_of
from pgjax.models.sums import drawn
from pgjax.smc.feynman_kac import Theta


def arima(y: Any, p: int = 1, d: int = 0, q: int = 0, **prior: Any) -> StateSpaceModel:
    """The `d`-th difference of y, less its `mean`, is an ARMA with `ar`, `ma` and the SD `sd`.

    y is observed exactly, and may have gaps. The state's `sums` are y and its lower differences.
    """
    check_count("d", d, 0)
    part, scale = arma(p, q), scale_of(y)
    mean = (
        dist.Normal(scale.centre, scale.reach)
        if d == 0
        else dist.Normal(0.0, scale.spread)
        if d == 1
        else 0.0
    )
    start = {"start": scale.centre, "start_sd": scale.reach} if d else {}

    def initial(theta: Theta, u: Any) -> State:
        if not d:
            return drawn(part, theta, None, u)
        sums = dist.Normal(theta["start"] * np.eye(d)[0], theta["start_sd"])
        return drawn(part, theta, None, u) | {"sums": numpyro.sample("sums", sums)}

    def transition(theta: Theta, x: State, u: Any) -> State:
        new = drawn(part, theta, x, u)
        if d:
            new["sums"] = jnp.cumsum(x["sums"][::-1])[::-1] + theta["mean"] + new["arma"]
        return new

    return StateSpaceModel(
        replaced(part.prior(scale) | {"mean": mean} | start, prior),
        initial,
        transition,
        lambda theta, x, u: dist.Delta(x["sums"][0] if d else theta["mean"] + x["arma"]),
    )


def dynamic_factor(y: Any, factors: int = 1, **prior: Any) -> StateSpaceModel:
    """Each column of y is its `mean`, plus its loadings times the factors x, plus noise of SD `sd`.

    The factors are independent AR(1)s with persistence `phi` and shocks of SD 1. Column k has the
    positive loading `leading[k]` on factor k and none on later ones, so put first the columns that
    the factors should follow. `loadings` holds the rest, row by row.
    """
    check_count("factors", factors, 1)
    table = as_arrays(y, "y")
    if np.ndim(table) != 2 or table.shape[1] <= factors:
        raise ValueError(
            f"y must be a table with over {factors} columns. Give more, or fewer factors."
        )
    centres, spreads = jnp.array([centre_and_spread(column) for column in table.T]).T
    below = np.tril_indices(len(spreads), -1, factors)
    defaults = {
        "mean": dist.Normal(centres, spreads),
        "leading": dist.HalfNormal(spreads[:factors]),
        "loadings": dist.Normal(0.0, spreads[below[0]]),
        "sd": dist.LogNormal(jnp.log(spreads / 2), 0.7),
        "phi": dist.Uniform(-1.0, 1.0).expand((factors,)),
    }

    def observation(p: Theta, x: Array, u: Any) -> dist.Distribution:
        matrix = (jnp.eye(len(spreads), factors) * p["leading"]).at[below].set(p["loadings"])
        return dist.Normal(p["mean"] + matrix @ x, p["sd"])

    return StateSpaceModel(
        replaced(defaults, prior),
        initial=lambda p, u: dist.Normal(jnp.zeros(factors), 1 / jnp.sqrt(1 - p["phi"] ** 2)),
        transition=lambda p, x, u: dist.Normal(p["phi"] * x, 1.0),
        observation=observation,
    )
