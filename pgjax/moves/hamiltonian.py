"""A short Hamiltonian Monte Carlo move (Neal, 2011) for any smooth log density."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax.numerics.noise import Source
from pgjax.numerics.trees import AnyArray
from pgjax.targets.charts import finite

_PATH_LENGTH = 1.6  # a quarter turn of a standard normal, after which a draw is independent
_MOST_STEPS = 32
_TARGET_ACCEPTANCE = 0.85


class Metric(NamedTuple):
    scale: AnyArray  # (d,) standard deviations, or a (d, d) factor of the covariance
    log_step: AnyArray
    caution: AnyArray  # the share of moves that try a far smaller step, so that no chain sticks
    age: AnyArray  # the number of adaptations since `scale` changed


class Trajectory(NamedTuple):
    position: Array
    accepted: Array
    acceptance: Array  # its probability
    secant: tuple[Array, Array]  # the changes in position and gradient over the first step


def hamiltonian_move(
    key: Array, log_terms: Callable[[Array], Array], position: Array, metric: Metric
) -> Trajectory:
    """`log_terms` gives the terms of the log density, whose changes are summed more accurately."""
    source = Source(key)
    momentum, uniforms = source.normal(position.shape), source.uniform((3,))
    nominal = jnp.exp(metric.log_step)
    shrink = jnp.where(uniforms[0] < metric.caution, 1e-3 ** uniforms[1], 1 - 0.4 * uniforms[1])
    step = nominal * shrink
    count = jnp.clip(jnp.ceil(_PATH_LENGTH / nominal), 2, _MOST_STEPS).astype(int)

    def stretch(vector: Array, scale: Array) -> Array:
        return scale * vector if scale.ndim == 1 else (scale * vector).sum(-1)

    def total(z: Array) -> tuple[Array, Array]:
        terms = log_terms(z)
        return terms.sum(), terms

    # Pass 0 only measures the start, so that the gradient is compiled once.
    def leapfrog(i: Array, state: dict[str, Array]) -> dict[str, Array]:
        z = state["z"] + jnp.where(i == 0, 0, step * stretch(state["p"], metric.scale))
        gradient, terms = jax.grad(total, has_aux=True)(z)
        gradient = finite(gradient)
        kick = jnp.where((i == 0) | (i == count), step / 2, step)
        return {
            "z": z,
            "p": state["p"] + kick * stretch(gradient, metric.scale.T),
            "first_terms": jnp.where(i == 0, terms, state["first_terms"]),
            "gain": (terms - state["first_terms"]).sum(),
            "dz": jnp.where(i == 1, z - position, state["dz"]),
            "dg": jnp.where(i == 0, -gradient, state["dg"] + jnp.where(i == 1, gradient, 0)),
        }

    zeros = jnp.zeros_like(position)
    start = {"z": position, "p": momentum, "gain": jnp.zeros(()), "dz": zeros, "dg": zeros}
    start["first_terms"] = jnp.zeros(jax.eval_shape(log_terms, position).shape)
    end = lax.fori_loop(0, count + 1, leapfrog, start)
    log_ratio = end["gain"] - 0.5 * (end["p"] ** 2 - momentum**2).sum()
    acceptance = jnp.where(jnp.isfinite(log_ratio), jnp.exp(jnp.minimum(log_ratio, 0)), 0)
    # A cautious move says nothing about the nominal step.
    informative = (uniforms[0] >= metric.caution) | (acceptance < _TARGET_ACCEPTANCE)
    reported = jnp.where(informative, acceptance, jnp.nan)
    return Trajectory(end["z"], uniforms[2] < acceptance, reported, (end["dz"], end["dg"]))


def adapt_step(metric: Metric, acceptance: Array) -> Metric:
    """A Robbins-Monro step towards the target acceptance."""
    error = jnp.nan_to_num(acceptance - _TARGET_ACCEPTANCE)
    log_step = metric.log_step + 2 * error / (metric.age + 1) ** 0.6
    return metric._replace(log_step=jnp.minimum(log_step, 0.5), age=metric.age + 1)
