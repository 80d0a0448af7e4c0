"""Continuous parameters as one unconstrained vector z."""

from collections.abc import Collection

import jax.numpy as jnp
from jax import Array

from pgjax.laws.coordinates import support_chart
from pgjax.laws.validity import Law
from pgjax.numerics import trees
from pgjax.targets.feynman_kac import Theta
from pgjax.targets.model import ModelTarget, add_logs


def unconstrain(model: ModelTarget, theta: Theta, names: Collection[str]) -> Array:
    """The coordinates of the parameters in `names`, in the order that the prior draws them."""
    sites = model.head(lambda name, _: theta[name])[0].latent.values()
    return trees.join([support_chart(s.law).coordinates(s.value) for s in sites if s.name in names])


def constrain(
    model: ModelTarget, theta: Theta, names: Collection[str], z: Array
) -> tuple[Theta, Array]:
    """`theta` with `names` set from `z`, and the log prior density of the result in z."""
    cursor, log_jacobians = trees.Cursor(z), []

    def choose(name: str, law: Law) -> Array:
        if name not in names:
            return theta[name]
        chart = support_chart(law)
        value, log_jacobian = chart.value(cursor(chart.shape(law)))
        log_jacobians.append(log_jacobian)
        return value

    sites = model.head(choose)[0]
    values = {name: site.value for name, site in sites.latent.items()}
    return values, add_logs(sum(log_jacobians, jnp.zeros(())), sites.log_density())


def dimension(model: ModelTarget, names: Collection[str]) -> int:
    return sum(model.layout.parameters[name].size for name in names)
