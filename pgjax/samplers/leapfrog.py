"""A short Hamiltonian Monte Carlo move (Neal, 2011) for any smooth log density."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pgjax import trees
from pgjax._xla.fusion import stored, with_fused_loops
from pgjax.model.parameters import Poolings, constrain, unconstrain
from pgjax.model.target import ModelTarget
from pgjax.numerics.logs import finite
from pgjax.numerics.noise import Source
from pgjax.samplers.protocol import ByChain, Info
from pgjax.smc.feynman_kac import Theta
from pgjax.trees import AnyArray, Tree

# After a quarter turn, 1.6, a draw from a standard normal is independent. Steps shrink by a fifth.
_MEAN_PATH, _PATH_WITH_NOISE = 2.3, 2.5
_MOST_STEPS, _MOST_REACHING_STEPS = 32, 320
_TARGET_ACCEPTANCE = 0.85


class Metric(NamedTuple):
    scale: AnyArray  # (d,) standard deviations, or a (d, d) factor of the covariance
    log_step: AnyArray
    caution: AnyArray  # the share of moves that try a far smaller step, so that no chain sticks
    age: AnyArray  # the number of adaptations since `scale` changed
    pooling: Poolings = None  # of the coordinates that all these refer to
    reach: AnyArray = None  # the factor by which trajectories are longer, where that can help


def hamiltonian_move(
    key: Array,
    evaluate: Callable[[Array, Array], tuple[Array, Tree]],
    position: Array,
    tuning: ByChain,
    noise: Array | None = None,
) -> tuple[Tree, Info]:
    """Move `position` and `noise` under a standard normal for the noise, times another density.

    `evaluate` gives the terms of that one's logarithm, whose changes are summed more accurately,
    and anything else that is to be returned of the end point. The statistics are the changes in
    position and gradient over the first step, and the log of the step size.
    """
    metric = tuning.value
    source, noise = Source(key), jnp.zeros(0) if noise is None else noise
    momentum, uniforms = source.normal(position.shape), source.uniform((4,))
    velocity = source.normal(noise.shape)
    nominal = jnp.exp(metric.log_step)
    shrink = jnp.where(uniforms[0] < metric.caution, 1e-3 ** uniforms[1], 1 - 0.4 * uniforms[1])
    step = nominal * shrink
    # A length that varies reaches the tails, and cannot resonate with any one coordinate.
    length = _MEAN_PATH * (0.5 + uniforms[3])
    length = _PATH_WITH_NOISE if noise.size and metric.reach is None else length
    count = jnp.minimum(length / nominal, _MOST_STEPS) * (
        1 if metric.reach is None else metric.reach
    )
    count = jnp.clip(jnp.ceil(count), 2, _MOST_REACHING_STEPS).astype(int)

    def stretch(vector: Array, scale: Array) -> Array:
        return scale * vector if scale.ndim == 1 else (scale * vector).sum(-1)

    def total(z: Array, noise: Array) -> tuple[Array, Tree]:
        terms, found = evaluate(z, noise)
        return terms.sum(), (terms, found)

    gradient_at = jax.grad(total, (0, 1), has_aux=True)

    # Pass 0 only measures the start, so that the gradient is compiled once.
    def leapfrog(i: Array, state: dict[str, Tree]) -> dict[str, Tree]:
        time = jnp.where(i == 0, 0, step)
        z = state["z"] + time * stretch(state["p"], metric.scale)
        cosine, sine = stored((jnp.cos(time), jnp.sin(time)))
        noise = stored(cosine * state["noise"] + sine * state["velocity"])
        velocity = cosine * state["velocity"] - sine * state["noise"]
        gradients, (terms, found) = with_fused_loops(gradient_at, z, noise)
        gradient, force = map(finite, gradients)
        kick = jnp.where((i == 0) | (i == count), step / 2, step)
        # The turn keeps the energy of the noise, so only the kicks change it.
        work = (kick * force * (velocity + kick / 2 * force)).sum()
        return {
            "z": z,
            "p": state["p"] + kick * stretch(gradient, metric.scale.T),
            "noise": noise,
            "velocity": velocity + kick * force,
            "work": state["work"] + work,
            "found": found,
            "first_terms": jnp.where(i == 0, terms, state["first_terms"]),
            "gain": (terms - state["first_terms"]).sum(),
            "dz": jnp.where(i == 1, z - position, state["dz"]),
            "dg": jnp.where(i == 0, -gradient, state["dg"] + jnp.where(i == 1, gradient, 0)),
        }

    zeros, zero = jnp.zeros_like(position), jnp.zeros(())
    start: dict[str, Tree] = {"z": position, "p": momentum, "noise": noise, "velocity": velocity}
    start |= {"gain": zero, "work": zero, "dz": zeros, "dg": zeros}
    start["first_terms"], start["found"] = trees.zeros(jax.eval_shape(evaluate, position, noise))
    end = lax.fori_loop(0, count + 1, leapfrog, start)
    log_ratio = end["gain"] - end["work"] - 0.5 * (end["p"] ** 2 - momentum**2).sum()
    acceptance = jnp.where(jnp.isfinite(log_ratio), jnp.exp(jnp.minimum(log_ratio, 0)), 0)
    # A Robbins-Monro step. A cautious move says nothing about the nominal step, unless it fails.
    error = acceptance - _TARGET_ACCEPTANCE
    error = jnp.where((uniforms[0] >= metric.caution) | (error < 0), error, 0)
    log_step = jnp.minimum(metric.log_step + 2 * error / (metric.age + 1) ** 0.6, 0.5)
    return end["found"], Info(
        accepted=uniforms[2] < acceptance,
        statistics=(*trees.select(acceptance < 0.05, (0.0, 0.0), (end["dz"], end["dg"])), log_step),
        adapted=(ByChain(metric._replace(log_step=log_step, age=metric.age + 1)),),
    )


def parameter_move(
    key: Array,
    model: ModelTarget,
    theta: Theta,
    names: Collection[str],
    log_terms: Callable[[Theta], Array],
    metric: ByChain,
) -> tuple[Theta, Info]:
    """Move the parameters in `names` under their prior and the terms of a log likelihood."""

    def evaluate(z: Array, _: Array) -> tuple[Array, Theta]:
        moved, log_prior = constrain(model, theta, names, z, metric.value.pooling)
        return jnp.append(log_terms(moved), log_prior), moved

    z = unconstrain(model, theta, names, metric.value.pooling)
    moved, info = hamiltonian_move(key, evaluate, z, metric)
    return trees.select(info.accepted, moved, theta), info
