"""Filtered states and predictive likelihoods, by the best filter that the model allows."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax import Array

from pgjax import trees
from pgjax._xla.cache import reusing
from pgjax._xla.compiler import compiled
from pgjax._xla.fingerprints import double_precision
from pgjax.analysis.filters import CELLS, Filtered, Filters, exact_filter
from pgjax.analysis.fitted import Fitted
from pgjax.analysis.timeline import continued
from pgjax.analysis.updating import Updating
from pgjax.checks import check_choice, check_count, check_key
from pgjax.data.datasets import data_groups, dataset, tree
from pgjax.data.labels import STATE, Labels
from pgjax.model.diagnosis import SamplingError, check_probabilities, likely_cause
from pgjax.model.target import ModelTarget
from pgjax.numerics.logs import finite
from pgjax.run.memory import check_memory
from pgjax.run.problem import Model, Problem, pose
from pgjax.run.progress import counting
from pgjax.run.store import check_particles
from pgjax.smc.backward import trace_step
from pgjax.smc.feynman_kac import Theta
from pgjax.smc.forward import free_filter
from pgjax.smc.resampling import SCHEMES
from pgjax.smc.state import PGState
from pgjax.twisting.anchor import located, still_anchor
from pgjax.twisting.bijectors import Bijectors
from pgjax.twisting.newton import ascend
from pgjax.twisting.twisted import Twisted

_FEWEST = 2.5  # effective particles, at any time
_DOUBTFUL, _COLLAPSED = 3.0, 15.0  # gaps between the log likelihoods of two runs
_NEWTON_STEPS = 25


@reusing()
@double_precision()
def particle_filter(
    key: Array,
    model: Model,
    y: Any,
    theta: Mapping[str, Any] | xr.DataTree,
    *,
    inputs: Any = None,
    num_particles: int = 2000,
    num_draws: int | None = None,
    resampling: str = "systematic",
    panel: bool = False,
    progress: bool = True,
) -> xr.DataTree:
    """Filter at `theta`: exactly if the model is linear and Gaussian, and else with particles.

    They come from the model's proposals or its transition or, if those collapse, from a guide.

    Args:
        y, inputs, panel: as for `sample`. With a fit: its own rows, those and new ones, or only
            the new ones.
        theta: values of all parameters, or a fit. Over new rows, its draws are reweighted, so that
            each state is given all data up to its time, with θ integrated out.
        num_draws: how many draws of each state to keep; by default, `num_particles`.
        progress: whether to show a progress bar if it takes long.

    Returns:
        The group `states`, whose draws at time t follow p(x[t] | y[0..t]) and are no paths; and
        `sample_stats`, with `log_likelihood`, the estimate of log p(y[t] | y[0..t-1]), and `ess`,
        the effective number of particles. At one θ, the exponential of the sum of the first is
        unbiased. An estimate that has collapsed is NaN, with a warning.

    Raises:
        SamplingError: if no particle can explain some observation.
    """
    check_key(key)
    check_choice("resampling", resampling, SCHEMES)
    check_count("num_particles", num_particles, 2)
    check_count("num_draws", count := num_particles if num_draws is None else num_draws, 1)
    if isinstance(theta, xr.DataTree):
        return _from_fit(key, model, theta, y, inputs, int(count), progress)
    problem = pose(model, y, inputs, panel)
    target = problem.build()
    check_particles(target, num_particles, 1, length=1)
    _check_room(target, count)
    values = jax.device_get(target.checked(dict(theta), None)[0])
    found = filtered_at(key, target, values, int(num_particles), int(count), resampling, progress)
    if np.isnan(found.terms).any():
        place = target.program.describe_time(int(np.isnan(found.terms).argmax()))
        lost = "the log likelihood" if np.isnan(found.total) else "its term, though not the sum,"
        warnings.warn(
            f"The filter collapsed at {place}, so {lost} is NaN and the states there are "
            "unreliable. Raise num_particles, give the model a proposal, or check theta.",
            stacklevel=4,
        )
    first = 0 if problem.steps is None else problem.steps[0]
    terms, ess = problem.by_row(found.terms, np.add), problem.by_row(found.ess, np.minimum)
    found = found._replace(
        reports=target.program.states(found.reports), terms=terms[first:], ess=ess[first:]
    )
    return _labelled(found, problem.labels.after(first), problem)


def _check_room(target: ModelTarget, count: int) -> None:
    width = sum(leaf.size for leaf in jax.tree.leaves(target.layout.carry))
    check_memory(16.0 * target.length * count * width, "Lower num_draws, or num_particles.")


def _labelled(found: Filtered, labels: Labels, problem: Problem) -> xr.DataTree:
    draws = {
        n: np.asarray(a).swapaxes(0, 1)[None] for n, a in trees.named(found.reports, STATE).items()
    }
    each = {"chain": np.arange(1), "draw": np.arange(next(iter(draws.values())).shape[1])}
    stats = dataset({"log_likelihood": found.terms, "ess": found.ess}, {}, labels)
    groups = {"states": dataset(draws, each, labels), "sample_stats": stats}
    return tree(groups | data_groups(problem.observed), {"log_likelihood": found.total})


def filtered_at(
    key: Array,
    target: ModelTarget,
    theta: Theta,
    size: int,
    draws: int = 1,
    resampling: str = "systematic",
    progress: bool = False,
) -> Filtered:
    """A state that barely moves can collapse with no sign in the weights, so it runs twice."""
    steps, fewest = np.arange(target.length), min(_FEWEST, 1 + size / 100)
    filters = Filters(
        None, trees.on_host(theta, np.newaxis), np.arange(1), size, draws, "reports", resampling
    )
    if kalman := exact_filter(target):  # where the data are impossible, particles can tell why
        terms, _, _, reports = trees.on_host(filters._replace(source=kalman).whole(key, steps), 0)
        if np.isfinite(terms).all():
            return Filtered(reports, terms, np.full(len(terms), float(size)), terms.sum())

    def run(source: Any) -> tuple[Filtered, np.ndarray, float]:
        own = filters._replace(source=source)
        with counting("filter", 2 * len(steps), progress) as bar:
            terms, ess, own_ess, reports = trees.on_host(
                own.whole(key, steps, report=bar.update), 0
            )
            again = own._replace(lanes=np.arange(1, 2), draws=1, wanted=None)
            other = again.whole(key, steps, report=bar.update).terms.sum()
        with np.errstate(invalid="ignore"):
            gap = np.nan_to_num(abs(terms.sum() - other), nan=np.inf)
        return Filtered(reports, terms, ess, terms.sum()), own_ess < fewest, gap

    def system() -> PGState:
        return _system(key, target, theta, int(np.clip(CELLS // target.length, 2, size)))

    found, collapsed, gap = run(target)
    if target.layout.has_probabilities:
        check_probabilities(target, system())
    if (collapsed.any() or gap > _DOUBTFUL) and target.layout.gaussian_size:
        guided = run(
            Twisted(target, still_anchor(_mode(key, target, theta, system()), np.zeros(0)))
        )
        if np.isfinite(guided[0].total) and (guided[1].sum(), guided[2]) < (collapsed.sum(), gap):
            found, collapsed, gap = guided
    if not np.isfinite(found.total):
        time = int(np.isfinite(found.terms).argmin())
        raise SamplingError(
            f"The filter failed at {target.program.describe_time(time)}: "
            f"{likely_cause(target, system(), time)}. Check theta, or raise num_particles."
        )
    doubted = found.ess < fewest
    doubted |= (
        collapsed | np.append(False, doubted[:-1]) | (gap > _COLLAPSED and not collapsed.any())
    )
    total = np.nan if collapsed.any() or gap > _COLLAPSED else float(found.total)
    return found._replace(terms=np.where(doubted, np.nan, found.terms), total=total)


@compiled("size")
def _system(key: Array, target: ModelTarget, theta: Theta, size: int) -> PGState:
    return free_filter(key, target.at(theta), theta, size, "systematic")[0]


@compiled()
def _mode(key: Array, model: ModelTarget, theta: Theta, system: PGState) -> Array:
    start = finite(located(model, theta, trace_step(key, system).path))
    return ascend(Bijectors(model.at(theta)), start, _NEWTON_STEPS, 0 * start, False).mode


def _from_fit(
    key: Array, model: Model, fit: xr.DataTree, y: Any, inputs: Any, count: int, progress: bool
) -> xr.DataTree:
    observed, old, shows_old = continued(fit, y, inputs)
    fitted = Fitted(model, fit, observed)
    _check_room(fitted.target, count)
    found, labels = Updating(key, fitted, old, count).filtered(shows_old, progress)
    if np.isnan(found.terms).any():
        warnings.warn(
            f"The weights collapsed at {labels.describe(np.isnan(found.terms).argmax())}, so the "
            "log likelihood is NaN and the states there are unreliable. Fit again, with init=fit.",
            stacklevel=5,
        )
    return _labelled(found, labels, fitted.problem)
