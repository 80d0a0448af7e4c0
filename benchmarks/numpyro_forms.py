"""`sample` on models as NumPyro users write them, beside the same ones written for pgjax.

taskset -c 0 python -m benchmarks.numpyro_forms
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.contrib.control_flow import scan

import pgjax
from benchmarks import problems
from benchmarks.mixing import Draws, lap, print_row, run_table
from benchmarks.timing import timed


class Twins(NamedTuple):
    """They share their parameters, by which they are scored."""

    form: Callable[[Array], None]
    y: np.ndarray
    model: pgjax.StateSpaceModel
    own_y: np.ndarray | None = None  # if the model takes another shape
    panel: bool = False


def _shocks(name: str, size: int) -> Any:
    return numpyro.sample(name, dist.Normal().expand([size]))


def random_walk(rng: np.random.Generator, length: int = 1000) -> Twins:
    prior = {"sigma": dist.Exponential(10.0), "nu": dist.Exponential(0.1)}

    def form(y: Array) -> None:
        p = problems.draw(prior)
        x = numpyro.sample("x", dist.GaussianRandomWalk(p["sigma"], len(y)))
        numpyro.sample("y", dist.StudentT(p["nu"], 0.0, jnp.exp(x)), obs=y)

    model = pgjax.StateSpaceModel(
        prior,
        lambda p, u: dist.Normal(0.0, p["sigma"]),
        lambda p, x, u: dist.Normal(x, p["sigma"]),
        lambda p, x, u: dist.StudentT(p["nu"], 0.0, jnp.exp(x)),
    )
    y = rng.standard_t(8, length) * np.exp(rng.normal(0, 0.06, length).cumsum())
    return Twins(form, y, model)


def innovations(rng: np.random.Generator, length: int = 1000) -> Twins:
    y = rng.normal(size=length) * np.exp(problems.simulated_ar1(rng, 0.95, 0.25, length) / 2)
    problem = problems.volatility(y)

    def form(y: Array) -> None:
        p = problems.draw(problem.model.prior)
        phi, shocks = 2 * p["p"] - 1, p["sigma"] * _shocks("shocks", len(y))
        shocks = shocks.at[0].multiply(lax.rsqrt(1 - phi**2))
        x = p["mu"] + lax.scan(lambda x, shock: (phi * x + shock,) * 2, 0.0, shocks)[1]
        numpyro.sample("y", dist.Normal(0, jnp.exp(x / 2)), obs=y)

    return Twins(form, problem.y, problem.model)


def level_and_slope(rng: np.random.Generator, length: int = 300) -> Twins:
    prior = {"sd": dist.HalfNormal(1).expand([2]), "noise": dist.HalfNormal(2)}

    def form(y: Array) -> None:
        p = problems.draw(prior)
        slope = jnp.cumsum(p["sd"][1] * _shocks("bends", len(y)))
        level = jnp.cumsum(jnp.append(0, slope[:-1]) + p["sd"][0] * _shocks("steps", len(y)))
        numpyro.sample("y", dist.Normal(level, p["noise"]), obs=y)

    model = pgjax.StateSpaceModel(
        prior,
        lambda p, u: dist.Normal(0.0, p["sd"]),
        lambda p, x, u: dist.Normal(jnp.stack([x.sum(), x[1]]), p["sd"]),
        lambda p, x, u: dist.Normal(x[0], p["noise"]),
    )
    level = rng.normal(rng.normal(0, 0.05, length).cumsum(), 0.5).cumsum()
    return Twins(form, rng.normal(level), model)


def plate(rng: np.random.Generator, length: int = 10, size: int = 300) -> Twins:
    prior = {"survival": dist.Uniform(0, 1), "capture": dist.Uniform(0, 1)}

    def form(y: Array) -> None:
        p = problems.draw(prior)

        def step(alive: Array, seen: Array) -> tuple[Any, None]:
            with numpyro.plate("animal", len(seen)):
                now = numpyro.sample("alive", dist.Bernoulli(p["survival"] * alive))
                numpyro.sample("y", dist.Bernoulli(p["capture"] * now), obs=seen)
            return now, None

        scan(step, jnp.ones(y.shape[1], int), y)

    model = pgjax.StateSpaceModel(
        prior,
        lambda p, u: dist.Bernoulli(p["survival"]),
        lambda p, x, u: dist.Bernoulli(p["survival"] * x),
        lambda p, x, u: dist.Bernoulli(p["capture"] * x),
    )
    alive = rng.binomial(1, 0.85, (length, size)).cumprod(0)
    y = rng.binomial(1, 0.5 * alive)
    return Twins(form, y, model, y.T, panel=True)


def convolution(rng: np.random.Generator, length: int = 100) -> Twins:
    generation, delay = np.array([1, 3, 4, 3, 2, 1, 1]) / 15, np.array([1, 2, 4, 2, 1]) / 10
    model = pgjax.models.renewal(generation, delay)
    prior = {name: model.prior[name] for name in ("sd", "seeded", "dispersion")}

    def form(y: Array) -> None:
        p = problems.draw(prior)
        log_r = jnp.cumsum(jnp.full(len(y), p["sd"]).at[0].set(0.5) * _shocks("shocks", len(y)))

        def day(recent: Array, r: Array) -> tuple[Array, Array]:
            new = r * (generation * recent).sum()
            return jnp.append(new, recent[:-1]), new

        seeds = jnp.full(len(generation), p["seeded"])
        infections = jnp.append(seeds[: len(delay) - 1], lax.scan(day, seeds, jnp.exp(log_r))[1])
        expected = jnp.convolve(infections, delay, "valid")
        numpyro.sample("y", dist.NegativeBinomial2(expected, p["dispersion"]), obs=y)

    infections = [30.0] * len(generation)
    for r in np.exp(0.3 * np.cos(np.arange(length) / 12)):
        infections.append(r * generation @ infections[: -len(generation) - 1 : -1])
    expected = np.convolve(infections, delay, "valid")[-length:]
    return Twins(form, rng.negative_binomial(20, 20 / (20 + expected)), model)


def index_array(rng: np.random.Generator, length: int = 300) -> Twins:
    prior = {"sigma": dist.HalfNormal(0.5), "mean": dist.Normal(0, 3)}
    times, slots = np.nonzero(rng.random((length, 3)) < 0.4)

    def form(y: Array) -> None:
        p = problems.draw(prior)
        x = numpyro.sample("x", dist.GaussianRandomWalk(p["sigma"], length))
        numpyro.sample("y", dist.Poisson(jnp.exp(p["mean"] + x[times])), obs=y)

    model = pgjax.StateSpaceModel(
        prior,
        lambda p, u: dist.Normal(0.0, p["sigma"]),
        lambda p, x, u: dist.Normal(x, p["sigma"]),
        lambda p, x, u: dist.Poisson(jnp.exp(p["mean"] + x)).expand([3]),
    )
    y = rng.poisson(np.exp(2 + rng.normal(0, 0.08, length).cumsum()[times]))
    table = np.full((length, 3), np.nan)
    table[times, slots] = y
    return Twins(form, y, model, table)


def load(_: Any) -> dict[str, Twins]:
    cases = random_walk, innovations, level_and_slope, plate, convolution, index_array
    return {case.__name__.replace("_", "-"): case(np.random.default_rng(0)) for case in cases}


def compare(name: str, twins: Twins, keys: int, warmup: int | None, draws: int) -> None:
    def run(model: Any, y: np.ndarray, panel: bool, seed: int) -> Draws:
        options = {"num_warmup": warmup, "num_samples": draws, "progress": False}
        fit = pgjax.sample(jax.random.key(seed), model, y, panel=panel, **options)
        return {str(name): array.values for name, array in fit.posterior.data_vars.items()}

    own_y = twins.y if twins.own_y is None else twins.own_y
    form, own = (
        partial(run, twins.form, twins.y, False),
        partial(run, twins.model, own_y, twins.panel),
    )
    first, laps = timed(lambda: form(0))[1], []
    for seed in range(keys):
        form(seed), own(seed)  # another key may lead to another plan
        laps.append(lap(partial(form, seed), partial(own, seed)))
    print_row(name, len(twins.y), laps, first)


if __name__ == "__main__":
    run_table(__doc__, "`StateSpaceModel`", load, compare)
