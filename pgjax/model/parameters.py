"""Continuous parameters as one unconstrained vector z."""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax import trees
from pgjax.distributions.coordinates import support_bijector
from pgjax.distributions.validity import Law
from pgjax.model.target import ModelTarget
from pgjax.numerics.logs import add_logs
from pgjax.smc.feynman_kac import Theta


def unconstrain(model: ModelTarget, theta: Theta, names: Collection[str]) -> Array:
    """The coordinates of the parameters in `names`, in the order that the prior draws them."""
    sites = model.head(lambda name, _: theta[name])[0].latent.values()
    return trees.join(
        [support_bijector(s.law).coordinates(s.value) for s in sites if s.name in names]
    )


def constrain(
    model: ModelTarget, theta: Theta, names: Collection[str], z: Array
) -> tuple[Theta, Array]:
    """`theta` with `names` set from `z`, and the log prior density of the result in z."""
    cursor, log_jacobians = trees.Cursor(z), []

    def choose(name: str, law: Law) -> Array:
        if name not in names:
            return theta[name]
        bijector = support_bijector(law)
        value, log_jacobian = bijector.value(cursor(bijector.shape(law)))
        log_jacobians.append(log_jacobian)
        return value

    sites = model.head(choose)[0]
    values = {name: site.value for name, site in sites.latent.items()}
    return values, add_logs(sum(log_jacobians, jnp.zeros(())), sites.log_density())


def dimension(model: ModelTarget, names: Collection[str]) -> int:
    return sum(model.layout.parameters[name].size for name in names)


def positions(model: ModelTarget, names: Collection[str]) -> np.ndarray:
    """For each coordinate of all continuous parameters, whether it belongs to one in `names`."""
    each = [(name in names, model.layout.parameters[name].size) for name in model.layout.continuous]
    return np.array([flag for flag, size in each for _ in range(size)], bool)
