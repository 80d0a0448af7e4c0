"""Filtered states and predictive likelihoods at one θ, from the forward pass of `cpf_step`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

from pgjax import trees
from pgjax._xla.fingerprints import double_precision
from pgjax.checks import check_choice, check_count, check_key
from pgjax.data.datasets import data_groups, dataset, tree
from pgjax.data.labels import STATE
from pgjax.model.diagnosis import SamplingError, check_probabilities, likely_cause
from pgjax.model.target import ModelTarget
from pgjax.run.problem import Model, pose
from pgjax.run.store import check_particles
from pgjax.smc.backward import parent_carries
from pgjax.smc.feynman_kac import Theta
from pgjax.smc.forward import free_filter
from pgjax.smc.resampling import SCHEMES
from pgjax.smc.state import PGState
from pgjax.trees import Tree


def particle_filter(
    key: Array,
    model: Model,
    y: Any,
    theta: Mapping[str, Any],
    *,
    inputs: Any = None,
    num_particles: int = 2000,
    resampling: str = "systematic",
    panel: bool = False,
) -> xr.DataTree:
    """Run a particle filter at `theta`, with the model's proposals or else its transition.

    Returns:
        The group `states`, whose draws at time t follow p(x[t] | y[0..t]) and are no paths; and
        `sample_stats`, with `log_likelihood`, the estimate of log p(y[t] | y[0..t-1]), and `ess`,
        the effective number of particles. The exponential of the sum of the first is unbiased.

    Raises:
        SamplingError: if no particle can explain some observation.
    """
    check_key(key)
    check_choice("resampling", resampling, SCHEMES)
    check_count("num_particles", num_particles, 2)
    with double_precision():
        problem = pose(model, y, inputs, panel)
        target = problem.build()
        check_particles(target, num_particles, 1)
        values = target.checked(dict(theta), None)[0]
        system, states, log_totals = _filter(key, target, values, int(num_particles), resampling)
        check_probabilities(target, system)
        for time in map(int, np.flatnonzero(~np.isfinite(log_totals))[:1]):
            raise SamplingError(
                f"The filter failed at {target.program.describe_time(time)}: "
                f"{likely_cause(target, system, time)}. Check theta, or raise num_particles."
            )
        stats = {
            "log_likelihood": np.asarray(log_totals) - np.log(num_particles),
            "ess": 1 / np.exp(2 * np.asarray(system.log_weights)).sum(1),
        }
    each = {"chain": np.arange(1), "draw": np.arange(num_particles)}
    draws = {n: np.asarray(a).swapaxes(0, 1)[None] for n, a in trees.named(states, STATE).items()}
    groups = {
        "states": dataset(draws, each, problem.labels),
        "sample_stats": dataset(stats, {}, problem.labels),
    }
    attrs = {"log_likelihood": stats["log_likelihood"].sum()}
    return tree(groups | data_groups(problem.observed), attrs)


@partial(jax.jit, static_argnums=(3, 4))
def _filter(
    key: Array, target: ModelTarget, theta: Theta, size: int, resampling: str
) -> tuple[PGState, Tree, Array]:
    filter_key, even_key = jax.random.split(key)
    steps = target.at(theta)
    system, log_totals = free_filter(filter_key, steps, theta, size, resampling)

    def evenly_weighted(now: Tree) -> Tree:
        row, parents, draws, log_weights, uniform = now
        totals = jnp.cumsum(jnp.exp(log_weights))
        chosen = jnp.searchsorted(totals, (jnp.arange(size) + uniform) / size * totals[-1])
        parents, draws = trees.take((parents, draws), jnp.minimum(chosen, size - 1))
        return jax.vmap(steps.report, (0, None, 0))(parents, row, draws)

    uniforms = jax.random.uniform(even_key, (target.length,))
    rows = steps.rows, parent_carries(steps, system), system.particles, system.log_weights, uniforms
    return system, target.program.states(jax.lax.map(evenly_weighted, rows)), log_totals
