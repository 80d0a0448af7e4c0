"""A model of the field beside its best peer, which is NUTS or a random walk on a likelihood.

A peer that integrates the path out draws none, and is scored on the parameters alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from jax import Array, lax
from jax.flatten_util import ravel_pytree

import pgjax
from benchmarks.mixing import Draws, disagreement, print_row, summarise
from benchmarks.nuts import compiled_nuts
from benchmarks.problems import Problem
from benchmarks.timing import timed

Priors = dict[str, dist.Distribution]


class Case(NamedTuple):
    """With a `log_likelihood`, the peer is a random walk, which beats NUTS on it severalfold."""

    model: pgjax.StateSpaceModel
    y: np.ndarray
    inputs: Any = None
    log_likelihood: Callable[[Draws, Array], Array] | None = None  # of θ, and a key for a filter
    for_nuts: Callable[[], None] | None = None
    nuts_options: dict[str, Any] | None = None
    panel: bool = False
    walk_steps: float | None = None  # for each of pgjax's draws; by default, fewer for a wide state


def drawn(prior: Priors) -> Draws:
    return {name: numpyro.sample(name, law) for name, law in prior.items()}


def tuned_walk(case: Case, pilot: Draws, length: int) -> Callable[[int], Callable[[], Draws]]:
    """Metropolis, which is told the posterior's centre and covariance, and needs no warm-up."""
    prior: Any = {name: case.model.prior[name] for name in pilot}
    maps = {name: dist.biject_to(law.support) for name, law in prior.items()}
    free = {name: own.inv(np.concatenate(pilot[name])) for name, own in maps.items()}
    table = jax.vmap(lambda one: ravel_pytree(one)[0])(free)
    apart = ravel_pytree({name: draws[0] for name, draws in free.items()})[1]
    factor = np.linalg.cholesky(2.38**2 / table.shape[1] * np.cov(table.T))

    def theta(z: Array) -> Draws:
        return {name: maps[name](own) for name, own in apart(z).items()}

    def height(z: Array, key: Array) -> Array:
        p, own = theta(z), apart(z)
        terms = (prior[n].log_prob(p[n]) + maps[n].log_abs_det_jacobian(own[n], p[n]) for n in p)
        return case.log_likelihood(p, key) + sum(term.sum() for term in terms)

    def step(old: tuple[Array, Array], noise: tuple[Array, ...]) -> tuple[Any, Array]:
        new = (z := old[0] + noise[0]), height(z, noise[2])
        kept = jax.tree.map(lambda a, b: jnp.where(new[1] - old[1] > -noise[1], a, b), new, old)
        return kept, kept[0]

    def chain(key: Array) -> Draws:
        leaps, levels, filters = jax.random.split(key, 3)
        leaps = jax.random.normal(leaps, (length, len(factor))) @ factor.T
        noise = leaps, jax.random.exponential(levels, (length,)), jax.random.split(filters, length)
        return jax.vmap(theta)(lax.scan(step, (table.mean(0), -jnp.inf), noise)[1])

    compiled = jax.jit(chain).lower(jax.random.key(0)).compile()

    def ready(seed: int) -> Callable[[], Draws]:
        keys = jax.random.split(jax.random.key(seed), 4)
        return lambda: jax.tree.map(lambda *each: np.stack(each), *map(compiled, keys))

    return ready


def _evenly_spaced(states: xr.DataArray) -> np.ndarray:
    """Ten times, or ten rows of a panel. A count that hardly ever changes is left out."""
    rows = states.sizes["time"] * states.sizes.get("unit", 1)
    table = states.values.reshape(*states.shape[:2], rows, -1)
    table = table[:, :, np.linspace(0, rows - 1, 10).astype(int)].reshape(*states.shape[:2], -1)
    return table[..., (table != np.median(table, (0, 1))).mean((0, 1)) > 0.01]


def compare(name: str, case: Case, keys: int, warmup: int | None, draws: int) -> None:
    def ours(seed: int) -> xr.DataTree:
        options = {"inputs": case.inputs, "num_warmup": warmup, "num_samples": draws}
        key = jax.random.key(seed)
        return pgjax.sample(key, case.model, case.y, panel=case.panel, progress=False, **options)

    def parameters(fit: xr.DataTree) -> Draws:
        return {str(name): a.values for name, a in fit["posterior"].items()}

    pilot, first = timed(lambda: ours(0))
    if case.log_likelihood:
        width = sum(a[0, 0].size for a in pilot["states"].values()) // len(case.y)
        steps = case.walk_steps or max(12 / width, 1 / 4)
        peer = tuned_walk(case, parameters(pilot), max(round(draws * steps), 20))
    else:
        problem = Problem(*case[:3], case.for_nuts, case.nuts_options)
        peer = compiled_nuts(problem, warmup or 500, draws // 2)
    rows = []
    for seed in range(keys):
        if seed:  # another key may lead to another plan
            ours(seed)
        (fit, seconds), (theirs, peer_seconds) = timed(lambda s=seed: ours(s)), timed(peer(seed))
        own, theirs = parameters(fit), {n: theirs[n] for n in theirs if n in fit["posterior"]}
        whole = summarise(own | {f"state {n}": _evenly_spaced(a) for n, a in fit["states"].items()})
        own, theirs = summarise({n: own[n] for n in theirs}), summarise(theirs)
        rates = theirs.ess.min() / peer_seconds, whole.ess.min() / seconds
        rows.append((*rates, whole.r_hat, disagreement(own, theirs)))
    print_row(name, pilot["states"].sizes["time"], rows, first)
