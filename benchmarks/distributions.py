"""Each fast path for a distribution against NumPyro's own code, in a bare particle filter."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from benchmarks.timing import first_and_best, footer
from pgjax._xla.loops import scan
from pgjax.distributions import density, draws
from pgjax.numerics.categorical import weights_from
from pgjax.numerics.noise import Source

Build = Callable[[Array], Any]  # a law, from a number between 0 and 1
LOWER = [[1.0, 0.0, 0.0], [0.5, 1.0, 0.0], [0.2, 0.3, 1.0]]
SPECIAL: dict[type, Build] = {
    dist.MultivariateNormal: lambda a: dist.MultivariateNormal(
        a * jnp.ones(3), scale_tril=jnp.array(LOWER)
    ),
    dist.CategoricalProbs: lambda a: dist.CategoricalProbs(jnp.stack([a / 2, a / 2, 1 - a])),
    dist.CategoricalLogits: lambda a: dist.CategoricalLogits(a * jnp.arange(3)),
    dist.BinomialProbs: lambda a: dist.BinomialProbs(a, 100),
    dist.BinomialLogits: lambda a: dist.BinomialLogits(a, 100),
}


def drawing(build: Build, parents: Array, source: Source) -> tuple[Array, Array]:
    measure = draws.Sampler()
    measure(build(parents[0]))
    noise = measure.demand.supply(source, parents.shape)
    values = jax.vmap(lambda a, own: draws.Sampler(own)(build(a)).sum())(parents, noise)
    states = 0.5 + 0.4 * values / (1 + jnp.abs(values))
    return states, -states


def scoring(build: Build, parents: Array, source: Source) -> tuple[Array, Array]:
    states = (parents + source.uniform(parents.shape)) / 2
    return states, jax.vmap(lambda a: density.log_density(build(a), 1.0).sum())(states)


def seconds(work: Any, build: Build, particles: int, times: int) -> tuple[float, float]:
    """Of the first call and of a later one."""

    @jax.jit
    def run(key: Array) -> Array:
        def step(parents: Array, time: Array) -> tuple[Array, Array]:
            source = Source(key, time)
            states, log_weights = work(build, parents, source)
            weights = weights_from(log_weights)
            return states[weights.draw(source.uniform((particles,)))], weights.log_total

        return scan(step, jnp.full(particles, 0.5), jnp.arange(times))[1]

    key = jax.random.key(0)
    with numpyro.validation_enabled(False):
        return first_and_best(lambda: run(key), repeats=5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=256)
    parser.add_argument("--times", type=int, default=3000)
    sizes = parser.parse_args()
    print("| path | own, ns a particle | NumPyro's | ratio | first call, s | NumPyro's |")
    print("|---|---|---|---|---|---|")
    for work, table in (drawing, draws.FAST), (scoring, density.FAST):
        for kind in list(table):
            found = []
            for without in contextlib.nullcontext(), mock.patch.dict(table, clear=True):
                with without:
                    found.append(
                        seconds(work, SPECIAL.get(kind, kind), sizes.particles, sizes.times)
                    )
            (first, own), (their_first, theirs) = found
            unit = 1e9 / (sizes.particles * sizes.times)
            print(
                f"| {work.__name__} {kind.__name__} | {own * unit:.1f} | {theirs * unit:.1f} "
                f"| {theirs / own:.2f} | {first:.1f} | {their_first:.1f} |",
                flush=True,
            )
    print(footer())


if __name__ == "__main__":
    main()
