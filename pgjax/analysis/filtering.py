"""Filtered states and predictive likelihoods at one θ, by the best filter that the model allows."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

from pgjax import trees
from pgjax._xla.cache import reusing
from pgjax._xla.fingerprints import double_precision
from pgjax.checks import check_choice, check_count, check_key
from pgjax.data.datasets import data_groups, dataset, tree
from pgjax.data.labels import STATE
from pgjax.likelihoods.kalman import Kalman
from pgjax.model.diagnosis import SamplingError, check_probabilities, likely_cause
from pgjax.model.target import ModelTarget
from pgjax.numerics.logs import finite
from pgjax.run.problem import Model, pose
from pgjax.run.store import check_particles
from pgjax.smc.backward import parent_carries, trace_step
from pgjax.smc.feynman_kac import FeynmanKac, Theta
from pgjax.smc.forward import free_filter
from pgjax.smc.resampling import SCHEMES
from pgjax.smc.state import PGState
from pgjax.structure.linear import linear_part
from pgjax.trees import AnyArray, Tree
from pgjax.twisting.anchor import located, still_anchor
from pgjax.twisting.bijectors import Bijectors
from pgjax.twisting.newton import ascend
from pgjax.twisting.twisted import Twisted, TwistedSteps, model_of

_FEWEST = 2.5  # effective particles, at any time
_DOUBTFUL, _COLLAPSED = 3.0, 15.0  # gaps between the log likelihoods of two runs
_NEWTON_STEPS = 25


class _Filtered(NamedTuple):
    states: Tree
    terms: AnyArray  # log p(y[t] | y[:t])
    ess: AnyArray
    total: float


@reusing()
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
    """Filter at `theta`: exactly if the model is linear and Gaussian, and else with particles.

    They come from the model's proposals or its transition or, if those collapse, from a guide.

    Returns:
        The group `states`, whose draws at time t follow p(x[t] | y[0..t]) and are no paths; and
        `sample_stats`, with `log_likelihood`, the estimate of log p(y[t] | y[0..t-1]), and `ess`,
        the effective number of particles. The exponential of the sum of the first is unbiased.
        An estimate that has collapsed is NaN, with a warning.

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
        options = key, target, values, int(num_particles)
        found = _exactly(*options) or _by_particles(*options, resampling)
    terms, ess = problem.by_row(found.terms, np.add), problem.by_row(found.ess, np.minimum)
    first = 0 if problem.steps is None else problem.steps[0]
    states, stats = found.states, {"log_likelihood": terms[first:], "ess": ess[first:]}
    labels = problem.labels.after(first)
    if np.isnan(found.terms).any():
        place = target.program.describe_time(int(np.isnan(found.terms).argmax()))
        lost = "the log likelihood" if np.isnan(found.total) else "its term, though not the sum,"
        warnings.warn(
            f"The filter collapsed at {place}, so {lost} is NaN and the states there are "
            "unreliable. Raise num_particles, give the model a proposal, or check theta.",
            stacklevel=2,
        )
    each = {"chain": np.arange(1), "draw": np.arange(num_particles)}
    draws = {n: np.asarray(a).swapaxes(0, 1)[None] for n, a in trees.named(states, STATE).items()}
    groups = {
        "states": dataset(draws, each, labels),
        "sample_stats": dataset(stats, {}, labels),
    }
    attrs = {"log_likelihood": found.total}
    return tree(groups | data_groups(problem.observed), attrs)


def _exactly(key: Array, target: ModelTarget, theta: Theta, size: int) -> _Filtered | None:
    """Where the data are impossible it is None too, as particles can tell why."""
    part = linear_part(target)
    if not (part and part.is_whole) or part.has_heavy_tails:
        return None
    states, terms = jax.device_get(_kalman(key, target, theta, size))
    ess = np.full(len(terms), float(size))
    return _Filtered(states, terms, ess, terms.sum()) if np.isfinite(terms).all() else None


@partial(jax.jit, static_argnums=3)
def _kalman(key: Array, target: ModelTarget, theta: Theta, size: int) -> tuple[Tree, Array]:
    steps, kalman = Kalman(target).at(theta, "wide", keeps_steps=True)
    terms, gains = kalman.filtered()
    reports = kalman.ensemble(key, gains, size, steps.rows, steps.report)
    return target.program.states(reports), jnp.where(
        target.log_prior(theta) > -jnp.inf, terms, jnp.nan
    )


def _by_particles(
    key: Array, model: ModelTarget, theta: Theta, size: int, resampling: str
) -> _Filtered:
    """A state that barely moves can collapse with no sign in the weights, so it runs twice."""
    fewest = min(_FEWEST, 1 + size / 100)

    def run(target: FeynmanKac) -> tuple[PGState, _Filtered, np.ndarray, float]:
        system, *found, own_ess = _filter(key, target, theta, size, resampling)
        found = _Filtered(*jax.device_get(found))
        gap = abs(found.total - float(_total(key, target, theta, size, resampling)))
        return system, found, np.asarray(own_ess) < fewest, np.nan_to_num(gap, nan=np.inf)

    system, found, collapsed, gap = run(model)
    check_probabilities(model, system)
    if (collapsed.any() or gap > _DOUBTFUL) and model.layout.gaussian_size:
        guided = run(Twisted(model, still_anchor(_mode(key, model, theta, system), np.zeros(0))))
        if np.isfinite(guided[1].total) and (guided[2].sum(), guided[3]) < (collapsed.sum(), gap):
            _, found, collapsed, gap = guided
    if not np.isfinite(found.total):
        time = int(np.isfinite(found.terms).argmin())
        raise SamplingError(
            f"The filter failed at {model.program.describe_time(time)}: "
            f"{likely_cause(model, system, time)}. Check theta, or raise num_particles."
        )
    doubted = found.ess < fewest
    doubted |= (
        collapsed | np.append(False, doubted[:-1]) | (gap > _COLLAPSED and not collapsed.any())
    )
    total = np.nan if collapsed.any() or gap > _COLLAPSED else float(found.total)
    return found._replace(terms=np.where(doubted, np.nan, found.terms), total=total)


@partial(jax.jit, static_argnums=(3, 4))
def _filter(
    key: Array, target: FeynmanKac, theta: Theta, size: int, resampling: str
) -> tuple[Any, ...]:
    """The system, the fields of `_Filtered`, and the ESS of the filter's own weights."""
    (filter_key, even_key), model = jax.random.split(key), model_of(target)
    steps, own = target.at(theta), model.at(theta)
    system, log_totals = free_filter(filter_key, steps, theta, size, resampling)

    def evenly_weighted(now: Tree) -> Tree:
        row, own_row, parents, draws, log_weights, uniform = now
        if isinstance(steps, TwistedSteps):  # the weights must not know of later data
            carries = jax.vmap(steps.advance, (0, None, 0))(parents, row, draws)
            log_weights -= jax.vmap(steps.log_lookahead, (None, 0))(row.next, carries)
        log_total = jax.nn.logsumexp(log_weights)
        totals = jnp.cumsum(weights := jnp.exp(log_weights - log_total))
        chosen = jnp.searchsorted(totals, (jnp.arange(size) + uniform) / size * totals[-1])
        parents, draws = trees.take((parents, draws), jnp.minimum(chosen, size - 1))
        reports = jax.vmap(own.report, (0, None, 0))(parents, own_row, draws)
        return reports, log_total, 1 / (weights**2).sum()

    particles = parent_carries(steps, system), system.particles, system.log_weights
    uniforms = jax.random.uniform(even_key, (model.length,))
    reports, unseen, ess = jax.lax.map(
        evenly_weighted, (steps.rows, own.rows, *particles, uniforms)
    )
    terms = log_totals - np.log(size) + jnp.diff(unseen, prepend=0.0)
    own_ess = 1 / jnp.exp(2 * system.log_weights).sum(1)
    return system, model.program.states(reports), terms, ess, system.log_normalizer, own_ess


@partial(jax.jit, static_argnums=(3, 4))
def _total(key: Array, target: FeynmanKac, theta: Theta, size: int, resampling: str) -> Array:
    key = jax.random.fold_in(key, 2)
    return free_filter(key, target.at(theta), theta, size, resampling)[0].log_normalizer


@jax.jit
def _mode(key: Array, model: ModelTarget, theta: Theta, system: PGState) -> Array:
    start = finite(located(model, theta, trace_step(key, system).path))
    return ascend(Bijectors(model.at(theta)), start, _NEWTON_STEPS, 0 * start, False).mode
