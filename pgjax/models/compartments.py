"""Drawing the flows out of one compartment."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array


def euler_multinomial(people: Any, rates: Mapping[str, Any], dt: Any = 1.0) -> dict[str, Array]:
    """How many of `people` leave by each of several competing exits, within a time `dt`.

    Each stays with probability exp(-dt·Σ rates), and otherwise takes an exit in proportion to its
    rate (Bretó, He, Ionides and King, 2009). Call it in a step: each exit is a site that has the
    name of its rate. `people` and the rates may be arrays, such as one entry for each age group.
    """
    if not (isinstance(rates, Mapping) and rates):
        raise TypeError("rates must be a dict with a rate for each exit, such as {'deaths': 0.01}.")
    values = [jnp.asarray(rate, float) for rate in rates.values()]
    left, whole, exits = jnp.asarray(people), sum(values), {}
    stays, leaves = jnp.exp(-whole * dt), -jnp.expm1(-whole * dt)
    shares = [rate / jnp.where(whole == 0, 1, whole) for rate in values] if values[1:] else [1]
    for k, name in enumerate(rates):
        chance = leaves * shares[k]
        if k:  # among those who took no earlier exit
            rest = stays + leaves * sum(shares[k:])
            chance = jnp.minimum(chance / jnp.where(rest == 0, 1, rest), 1)
        exits[name] = jnp.asarray(numpyro.sample(name, dist.BinomialProbs(chance, left)))
        left = left - exits[name]
    return exits
