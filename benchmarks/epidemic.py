"""The smallest ESS per second on an SIR epidemic, beside a tuned particle marginal sampler.

taskset -c 0 python -m benchmarks.epidemic [--data FOLDER]
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import xarray as xr
from jax import Array, lax

import pgjax
from benchmarks.mixing import Draws, disagreement, print_row, run_table, summarise
from benchmarks.timing import timed


class Outbreak(NamedTuple):
    y: np.ndarray
    population: int
    infected: int
    beta: float  # the priors' medians
    gamma: float

    @property
    def priors(self) -> dict[str, dist.Distribution]:
        rates = {n: dist.LogNormal(np.log(getattr(self, n)), 0.5) for n in ("beta", "gamma")}
        return rates | {"rho": dist.Beta(8.0, 2.0)}


def simulated(population: int, infected: int, beta: float, gamma: float, days: int) -> Outbreak:
    rng, s, i, y = np.random.default_rng(0), population - infected, infected, []
    for _ in range(days):
        new = rng.binomial(s, -np.expm1(-beta * i / population))
        s, i = s - new, i + new - rng.binomial(i, -np.expm1(-gamma))
        y.append(rng.poisson(0.8 * i + 0.1))
    return Outbreak(np.array(y), population, infected, 1.1 * beta, 1.2 * gamma)


def tuned_pmmh(outbreak: Outbreak, pilot: Draws, size: int, count: int) -> Callable[[int], Draws]:
    """A random walk that is told the posterior's centre and covariance, for free."""
    y, population, infected, *_ = outbreak
    z = np.stack([np.log(pilot["beta"]), np.log(pilot["gamma"]), -np.log(1 / pilot["rho"] - 1)])
    centre, walk = z.mean((1, 2)), 1.3 * np.linalg.cholesky(np.cov(z.reshape(3, -1)))

    def values(z: Array) -> dict[str, Array]:
        return {"beta": jnp.exp(z[0]), "gamma": jnp.exp(z[1]), "rho": jax.nn.sigmoid(z[2])}

    def height(key: Array, z: Array) -> Array:
        p = values(z)

        def day(people: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            move_key, pick_key = jax.random.split(now[0])
            rates = jnp.stack([p["beta"] * people[1] / population, jnp.full(size, p["gamma"])])
            flows = jax.random.binomial(move_key, people, -jnp.expm1(-rates))
            people = people - flows + jnp.stack([0 * flows[0], flows[0]])
            # The Poisson log probability less its value at a mean of y, so that little cancels.
            mean = p["rho"] * people[1] + 0.1
            scores = now[1] * jnp.log(mean / jnp.maximum(now[1], 1)) - (mean - now[1])
            totals = jnp.exp(scores - scores.max()).cumsum()
            points = (jnp.arange(size) + jax.random.uniform(pick_key)) * totals[-1] / size
            return people[:, jnp.searchsorted(totals, points)], scores.max() + jnp.log(totals[-1])

        start = jnp.tile(jnp.array([[population - infected], [infected]], float), size)
        prior = sum(law.log_prob(p[name]) for name, law in outbreak.priors.items())
        jacobian = z[0] + z[1] + jnp.log(p["rho"] * (1 - p["rho"]))
        return prior + jacobian + lax.scan(day, start, (jax.random.split(key, len(y)), y))[1].sum()

    @jax.jit
    def chain(key: Array) -> dict[str, Array]:
        def step(old: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], Array]:
            walk_key, filter_key, accept_key = jax.random.split(key, 3)
            z = old[0] + walk @ jax.random.normal(walk_key, (3,))
            new = z, height(filter_key, z)
            state = lax.cond(
                new[1] - old[1] > -jax.random.exponential(accept_key), lambda: new, lambda: old
            )
            return state, state[0]

        start = jnp.asarray(centre, float), jnp.array(-jnp.inf, float)
        return values(
            lax.scan(step, start, jax.random.split(key, count + count // 6))[1][-count:].T
        )

    def run(seed: int) -> Draws:
        chains = [chain(key) for key in jax.random.split(jax.random.key(seed), 4)]
        return {name: np.stack([c[name] for c in chains]) for name in chains[0]}

    return run


def compare(name: str, outbreak: Outbreak, keys: int, warmup: int | None, draws: int) -> None:
    model = pgjax.models.sir(outbreak.population, outbreak.infected, **outbreak.priors)

    def ours(seed: int) -> xr.DataTree:
        return pgjax.sample(
            jax.random.key(seed),
            model,
            outbreak.y,
            num_warmup=warmup,
            num_samples=draws,
            progress=False,
        )

    def parameters(fit: xr.DataTree) -> Draws:
        return {name: fit["posterior"][name].values for name in outbreak.priors}

    pilot, first = timed(lambda: ours(0))
    size, rows = pilot.attrs["num_particles"], []
    peer = tuned_pmmh(outbreak, parameters(pilot), size, 3 * draws)
    # The peer needs 64 bits wherever pgjax does.
    in_its_precision = jax.enable_x64(pilot.attrs["precision"] == "float64")(peer)
    in_its_precision(0)
    for seed in range(keys):
        if seed:
            ours(seed)  # another key may lead to another plan
        fit, seconds = timed(lambda seed=seed: ours(seed))
        theirs, peer_seconds = timed(lambda seed=seed: in_its_precision(seed))
        own, theirs = summarise(parameters(fit)), summarise(theirs)
        whole = summarise(parameters(fit) | {"x": fit["states"]["I"].values})
        rates = theirs.ess.min() / peer_seconds, whole.ess.min() / seconds
        rows.append((*rates, whole.r_hat, disagreement(own, theirs)))
    print_row(name, len(outbreak.y), rows, first)


def load(folder: Path | None) -> dict[str, Outbreak]:
    if folder:
        in_bed = pd.read_csv(folder / "boarding_school_flu.csv")["in_bed"].to_numpy()
        return {"influenza": Outbreak(in_bed, 763, 3, 2.0, 0.5)}
    return {
        "town": simulated(5000, 5, 0.9, 0.35, 30),
        "million": simulated(10**6, 20, 0.45, 0.2, 90),
    }


if __name__ == "__main__":
    run_table(__doc__, "PMMH", load, compare)
