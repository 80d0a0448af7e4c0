"""`sample`: from a model and a series to joint draws of parameters and path."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array
from tqdm.auto import tqdm

from pgjax.engine.chunks import Batch, Draw, Run, advance
from pgjax.engine.diagnosis import SamplingError, explain
from pgjax.engine.planner import Options
from pgjax.engine.precision import warmed_up
from pgjax.engine.warmup import Warmup, chain_key
from pgjax.frontends import data
from pgjax.frontends.scan_model import scan_target
from pgjax.frontends.state_space import StateSpaceModel, conditioned, read_data
from pgjax.inference.health import warn_if_unmixed
from pgjax.inference.result import as_tree, choices
from pgjax.kernels.gibbs import Update
from pgjax.kernels.options import check_count
from pgjax.numerics import trees
from pgjax.numerics.trees import Tree
from pgjax.targets.model import ModelTarget

_DEFAULT_WARMUP = 1000


def sample(
    key: Array,
    model: StateSpaceModel | Callable[..., Any],
    y: Any,
    *,
    inputs: Any = None,
    num_chains: int = 4,
    num_warmup: int | None = None,
    num_samples: int = 1000,
    num_particles: int | None = None,
    method: str | None = None,
    resampling: str | None = None,
    guide: bool = True,
    update: Update | None = None,
    init: Any = None,
    thinning: int = 1,
    progress: bool = True,
) -> xr.DataTree:
    """Draw from the joint posterior of the parameters and the hidden path.

    Args:
        key: a JAX key. The same key gives the same draws.
        model: a `StateSpaceModel`, or a NumPyro model with a `scan`, which is called as `model(y)`
            or `model(y, inputs)`.
        y: the series, with time first and NaN for gaps; a dict or table if it has named parts.
        inputs: an array or pytree with one row for each time, which the model sees as `u`.
        num_chains: how many chains to run.
        num_warmup: iterations that find the posterior and tune the moves, and are not kept.
            By default 1,000, or as few as 150 if the draws are by then nearly independent.
        num_samples: iterations after warm-up; `num_samples // thinning` of them are kept.
        num_particles: at least 2. Here and in the next two, None lets pgjax choose.
        method: "backward", "ancestor" or "trace".
        resampling: "multinomial", "killing" or "systematic".
        guide: whether to derive a look-ahead proposal, and keep it if it helps.
        update: `update(key, theta, path, y)` returns exact draws of some parameters given the
            rest. pgjax moves the others.
        init: starting values for some or all parameters, on their own scale.
        thinning: keep one iteration in this many.
        progress: whether to show a progress bar.

    Returns:
        The groups `posterior`, `states`, `sample_stats` and `observed_data`. The attributes
        record the choices made.

    Raises:
        SamplingError: if no start is found, or a sweep is unavailable after warm-up.
    """
    options = Options(num_particles, method, resampling, guide, update).checked()
    length = _DEFAULT_WARMUP if num_warmup is None else num_warmup
    _check_call(key, model, num_chains, length, num_samples, thinning)
    build, observed, needs_double = _front_end(model, y, inputs)
    times = data.time_labels(y, trees.length(observed))
    describe = functools.partial(as_tree, y=observed, times=times)
    count = num_samples // thinning * thinning

    with tqdm(total=length, disable=not progress) as bar:

        def warm_up(target: ModelTarget) -> Run:
            bar.reset()
            bar.set_description("warm-up")
            given = target.layout.checked_parameters({} if init is None else init, "init")
            warmup = Warmup(key, target, options, length, may_end_early=num_warmup is None)
            return warmup.run(num_chains, given, bar.update)

        with warmed_up(build, warm_up, needs_double) as (target, run):
            bar.reset(total=count)
            bar.set_description("sampling")
            fit = _draw(chain_key(key), target, run, count, thinning, bar.update, describe)
    warn_if_unmixed(fit)
    return fit


def _check_call(
    key: Any, model: Any, chains: int, warmup: int, samples: int, thinning: int
) -> None:
    if not isinstance(key, jax.Array | np.ndarray) or jax.random.key_data(key).ndim != 1:
        raise TypeError(f"key must be one JAX key, such as jax.random.key(0), not {key!r}.")
    if not (isinstance(model, StateSpaceModel) or callable(model)):
        raise TypeError(f"model must be a StateSpaceModel or a NumPyro model, not {model!r}.")
    check_count("num_chains", chains, 1)
    check_count("num_warmup", warmup, 0)
    check_count("thinning", thinning, 1)
    check_count("num_samples", samples, thinning)


def _front_end(model: Any, y: Any, inputs: Any) -> tuple[Callable[[], ModelTarget], Tree, bool]:
    """A maker of the target in the current precision, the series, and if it needs 64 bits."""
    if isinstance(model, StateSpaceModel):
        arrays = read_data(model, y, inputs)
        build = functools.partial(conditioned, model, arrays, keep_point_masses=False)
    else:
        given = {"y": y} if inputs is None else {"y": y, "inputs": inputs}
        arrays = tuple(data.as_arrays(value, name) for name, value in given.items())

        def build() -> ModelTarget:
            return scan_target(model, jax.tree.map(jnp.asarray, arrays), {})

    return build, arrays[0], data.needs_double_precision(arrays)


def _draw(
    key: Array,
    target: ModelTarget,
    run: Run,
    count: int,
    thinning: int,
    report: Callable[[int], Any],
    describe: Callable[..., xr.DataTree],
) -> xr.DataTree:
    store: Draw | None = None
    done, changes = 0, 0
    for run, batch in advance(key, target, run, count, thinning=thinning, adapt=False):  # noqa: B020
        if store is None:
            shape = len(batch.done), count // thinning
            store = jax.tree.map(lambda a, s=shape: np.empty(s + a.shape[2:], a.dtype), batch.draws)
        made = int(batch.done.min())
        rows = slice(done // thinning, (done + made) // thinning)
        for kept, new in zip(jax.tree.leaves(store), jax.tree.leaves(batch.draws), strict=True):
            kept[:, rows] = new[:, : rows.stop - rows.start]
        done, changes = done + made, changes + batch.changes
        report(made)
        if batch.failures.any():
            so_far = jax.tree.map(lambda a, rows=rows: a[:, : rows.stop], store)
            rate = np.minimum(changes / max(done, 1), 1)
            draws = describe(so_far, rate, attrs=choices(run) | {"complete": 0})
            raise SamplingError(_failure(target, run, batch, done), draws)
    return describe(store, changes / done, attrs=choices(run) | {"complete": 1})


def _failure(target: ModelTarget, run: Run, batch: Batch, iteration: int) -> str:
    chain = int(batch.done.argmin())
    info, path = jax.tree.map(lambda a: a[chain], (batch.last, run.chains.path))
    cause = explain(target, info.attempted, path, int(info.failed_at))
    return f"Chain {chain} failed in iteration {iteration} after warm-up, {cause}."
