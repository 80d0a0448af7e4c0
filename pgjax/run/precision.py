"""Whether 32-bit floats are enough for a model and its data, and running in 64 when not."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pgjax import trees
from pgjax._xla.compiler import compiled
from pgjax._xla.fingerprints import double_precision
from pgjax.adaptation.policy import only_filters, unscored_part
from pgjax.model.diagnosis import SamplingError
from pgjax.model.target import ModelTarget
from pgjax.run.chunks import Run
from pgjax.run.devices import from_all_hosts
from pgjax.samplers.protocol import Chain
from pgjax.smc.feynman_kac import Theta
from pgjax.structure.linear import LinearPart
from pgjax.structure.linear_system import log_rest
from pgjax.trees import Tree

_TOLERANCE = 0.03  # in the log density of the whole path
_FILTER_TOLERANCE = 0.1
_LARGEST_COUNT = 4096  # in a state: the log factorial of more is wrong in the third decimal
_SMALLEST = 1e-12
_FEWEST_FLOATS = 200  # in the scale of a noise
_NUDGES = np.array([-3001, -701, -97, -11, 0, 29, 307, 1709])  # in gaps between floats


@contextlib.contextmanager
def warmed_up(
    build: Callable[[], ModelTarget],
    warm_up: Callable[[ModelTarget], Iterator[Run]],
    needs_double: bool,
) -> Iterator[tuple[ModelTarget, Run]]:
    """Warm up in 32 bits, which are faster, and again in 64 if those turn out not to be enough."""
    if not (needs_double or jax.config.read("jax_enable_x64")):
        model = build()
        if run := _in_single_precision(model, warm_up(model)):
            yield model, run
            return
    with double_precision():
        model = build()
        yield model, [*warm_up(model)][-1]


def _in_single_precision(model: ModelTarget, windows: Iterator[Run]) -> Run | None:
    run = None
    with contextlib.suppress(SamplingError):
        for run in windows:
            # Filters start at the posterior, and take too long to warm up twice. A resumed run
            # that has gone past its warm-up has passed this test before.
            due = run.iteration == run.warmed_up_at or (
                not run.iteration and only_filters(run.sampler)
            )
            # Hosts may round differently, so the first one's verdict holds for all.
            if due and not from_all_hosts(np.array([single_precision_suffices(model, run)]))[0]:
                return None
        return run
    return None


def single_precision_suffices(model: ModelTarget, run: Run) -> bool:
    """Whether the log density follows its own slope over the floats around a chain's state.

    It does not if large terms cancel, as in the probability of a count of a million. And that slope
    is steep if the posterior is about as narrow as the gap between floats.
    """
    if part := unscored_part(model, run.sampler):  # of that, only a scale that underflows is lost
        sizes = [np.abs(a[a != 0]) for a in jax.tree.leaves(run.extremes) if a.dtype.kind == "f"]
        if part.is_whole or not all((size > _SMALLEST).all() for size in sizes):
            return all((size > _SMALLEST).all() for size in sizes)
    rng, state = (
        np.random.default_rng(0),
        jax.tree.map(lambda a: np.asarray(a[0]), tuple(run.chains)),
    )
    # Filters alone never score a transition, and their estimates are far noisier than rounding.
    filters = only_filters(run.sampler)
    tolerance, largest = (_FILTER_TOLERANCE, 2**24) if filters else (_TOLERANCE, _LARGEST_COUNT)

    def is_count(a: np.ndarray) -> bool:
        return a.dtype.kind != "f" or bool((a == np.round(a)).all())

    def gap(a: np.ndarray) -> np.ndarray:
        size = 0 if is_count(a) else np.spacing(np.abs(a)) + _floor(a)
        return (size * rng.choice([-1, 1], a.shape)).astype(a.dtype)

    gaps = jax.tree.map(gap, state)
    terms, slopes = np.asarray(_terms(model, _line(state, gaps), gaps, filters, part), float)
    counts = [np.abs(a * 1.0).max(initial=0) for a in jax.tree.leaves(state) if is_count(a)]
    if max(counts, default=0) > largest or not np.isfinite(terms[_NUDGES == 0]).all():
        return False
    with np.errstate(invalid="ignore"):
        errors = np.diff(terms, axis=0) - np.diff(_NUDGES)[:, None] * (slopes[1:] + slopes[:-1]) / 2
    # What is not finite lies past the edge of a support.
    errors, slope = (np.where(np.isfinite(a), a, 0) for a in (errors, slopes[_NUDGES == 0]))
    if not np.sum((errors**2).mean(0) / 2 + slope**2) < tolerance**2:
        return False
    extremes = () if filters or not run.extremes else (0, 1)
    return all(
        _is_resolved(model, trees.on_host(run.extremes, k), state[1], part) for k in extremes
    )


def _is_resolved(model: ModelTarget, theta: Theta, path: Tree, part: LinearPart | None) -> bool:
    """Whether every noise at `theta` spans many floats, so that none was lost beyond it."""
    rng = np.random.default_rng(0)

    def gap(a: np.ndarray) -> np.ndarray:
        size = np.spacing(np.abs(a)) if a.dtype.kind == "f" else 0
        return (size * rng.choice([-1, 1], a.shape)).astype(a.dtype)

    gaps = jax.tree.map(np.zeros_like, theta), jax.tree.map(gap, path)
    slopes = np.asarray(_terms(model, _line((theta, path), gaps), gaps, False, part), float)[1]
    with np.errstate(invalid="ignore"):
        return not ((slopes[0] - slopes[-1]) / np.ptp(_NUDGES) > _FEWEST_FLOATS**-2).any()


def _line(state: Tree, gaps: Tree) -> Tree:
    return jax.tree.map(
        lambda a, g: (a + np.multiply.outer(_NUDGES, g)).astype(a.dtype), state, gaps
    )


def _floor(a: np.ndarray) -> np.ndarray:
    """A value near zero may be a logarithm, whose exponential has the gaps of floats near one."""
    return np.minimum(2.0**-24, 1e-4 * np.abs(a))


def log_terms_at(model: ModelTarget, chains: Chain) -> np.ndarray:
    """The terms of the log density at some of the chains, by the function compiled above."""
    lanes = np.arange(len(_NUDGES)) % trees.length(chains)
    states = trees.on_host(tuple(chains), lanes)
    still = jax.tree.map(lambda a: np.zeros(a.shape[1:], a.dtype), states)
    return np.asarray(_terms(model, states, still, False, None))[0, : lanes.max() + 1]


@compiled("filters", "part")
def _terms(
    model: ModelTarget,
    states: tuple[Theta, Tree],
    direction: tuple[Theta, Tree],
    filters: bool,
    part: LinearPart | None,
) -> Array:
    """The terms of the log density at each state, and their slopes in one `direction`."""

    def terms(state: tuple[Theta, Tree], distance: Array) -> Array:
        def moved(a: Array, step: Array) -> Array:
            return a + distance * step if jnp.issubdtype(a.dtype, jnp.floating) else a

        theta, path = jax.tree.map(moved, state, direction)
        steps = model.at(theta)
        parents = steps.history(path)
        if filters:
            own = jax.vmap(steps.log_potential)(parents, steps.rows, path)
        else:
            own = log_rest(steps, part, path) if part else steps.log_terms(path)
        return jnp.append(own, model.log_prior(theta))

    return jnp.stack(jax.vmap(lambda s: jax.jvp(partial(terms, s), (0.0,), (1.0,)))(states))
