"""A stationary autoregression's coefficients, from its partial autocorrelations (Jones, 1987)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints, transforms


def lower_orders(coefficients: Array) -> list[Array]:
    """The best predictors from 1, 2, … lags. Each one's last entry is a partial autocorrelation."""
    orders = [coefficients]
    while (own := orders[0]).shape[-1] > 1:
        last, rest = own[..., -1:], own[..., :-1]
        orders.insert(0, (rest + last * rest[..., ::-1]) / (1 - last**2))
    return orders


def _partials(coefficients: Array) -> Array:
    return jnp.stack([own[..., -1] for own in lower_orders(coefficients)], -1)


class _Stationary(constraints.Constraint):
    event_dim = 1  # pyright: ignore[reportAssignmentType]

    def __init__(self, sign: int) -> None:
        self.sign = sign

    def __call__(self, x: Any) -> Any:
        return (jnp.abs(_partials(self.sign * x)) < 1).all(-1)

    def feasible_like(self, prototype: Any) -> Any:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> Any:
        return (), ((), {"sign": self.sign})


class _FromPartials(transforms.Transform):
    """From their inverse hyperbolic tangents."""

    def __init__(self, orientation: int) -> None:
        self.orientation = orientation

    @property
    def domain(self) -> Any:
        return constraints.real_vector

    @property
    def codomain(self) -> Any:
        return _Stationary(self.orientation)

    def __call__(self, x: Any) -> Any:
        own = x[..., :0]
        for partial in jnp.unstack(jnp.tanh(x)[..., None], axis=-2):
            own = jnp.concatenate([own - partial * own[..., ::-1], partial], -1)
        return self.orientation * own

    def _inverse(self, y: Any) -> Any:
        return jnp.arctanh(_partials(self.orientation * y))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        lags, partials = np.arange(x.shape[-1]), jnp.tanh(x)
        below, above = jnp.log1p(-partials), jnp.log1p(partials)
        return ((1 + (lags + 1) // 2) * below + (1 + lags // 2) * above).sum(-1)

    def tree_flatten(self) -> Any:
        return (), ((), {"orientation": self.orientation})


transforms.biject_to.register(_Stationary, lambda constraint: _FromPartials(constraint.sign))


def stationary(order: int, sign: int = 1) -> dist.Distribution:
    """Nearly uniform in each partial autocorrelation. A `sign` of -1 gives an invertible MA."""
    return dist.TransformedDistribution(
        dist.Normal(0.0, 0.9).expand((order,)).to_event(1), _FromPartials(sign)
    )
