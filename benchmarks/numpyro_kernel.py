"""The smallest ESS per second through NumPyro's `MCMC`, beside that through `sample`.

taskset -c 0 python -m benchmarks.numpyro_kernel [--data FOLDER]
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from numpyro.infer import MCMC

import pgjax
from benchmarks import problems
from benchmarks.mixing import Draws, series_arguments, summarise, through_sample
from benchmarks.timing import footer, timed
from pgjax.run import numpyro_kernel


def compare(
    name: str, problem: problems.Problem, keys: int, warmup: int | None, draws: int
) -> None:
    length = warmup or 1000
    kernel, arguments = pgjax.ParticleGibbs(problem.with_scan), (problem.y, problem.inputs)
    # Without its progress bar, `MCMC` compiles its loop again on every run, whatever the kernel.
    mcmc = MCMC(
        kernel, num_warmup=length, num_samples=draws, num_chains=4, chain_method="vectorized"
    )

    def through_mcmc(seed: int) -> Draws:
        mcmc.run(jax.random.key(seed), *arguments)
        return mcmc.get_samples(group_by_chain=True)

    @jax.jit
    def loop(state: Any) -> Draws:
        def step(state: Any, _: None) -> tuple[Any, Draws]:
            state = kernel.sample(state, arguments, {})
            return state, state.z

        return {
            site: a[length:] for site, a in lax.scan(step, state, length=length + draws)[1].items()
        }

    def like_the_nuts_peer(seed: int) -> Draws:
        keys = jax.random.split(jax.random.key(seed), 4)
        chains = [loop(kernel.init(key, length, None, arguments, {})) for key in keys]
        return {site: np.stack([chain[site] for chain in chains]) for site in chains[0]}

    def rate(run: Callable[[int], Draws], seed: int) -> float:
        run(seed)
        numpyro_kernel._pilot.cache_clear()  # so that the tuning is timed too
        draws, seconds = timed(lambda: run(seed))
        return summarise(jax.tree.map(np.asarray, draws)).ess.min() / seconds

    direct = partial(through_sample, problem, num_warmup=warmup, num_samples=draws)
    runs = direct, like_the_nuts_peer, through_mcmc
    direct, *others = np.median([[rate(run, seed) for run in runs] for seed in range(keys)], 0)
    cells = (f"{other:.0f} | {direct / other:.2f} |" for other in others)
    print(f"| {name} | {direct:.0f} |", *cells, flush=True)


def main() -> None:
    args = series_arguments(__doc__)
    print("| series | `sample` | compiled loop | ratio | `MCMC` | ratio |\n|---" + "|--:" * 5 + "|")
    for name, problem in problems.load(args.data).items():
        if name.startswith(tuple(args.only or ("volatility", "polio", "counts"))):
            compare(name, problem, args.keys, args.warmup, args.draws)
    print(footer())


if __name__ == "__main__":
    main()
