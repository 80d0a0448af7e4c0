"""The smallest ESS per second of `MCMC(ParticleGibbs)`, beside `MCMC(NUTS)` and `sample`.

taskset -c 0 python -m benchmarks.numpyro_kernel [--data FOLDER]
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

import pgjax
from benchmarks import problems
from benchmarks.mixing import Draws, series_arguments, summarise, through_sample
from benchmarks.timing import footer, timed
from pgjax.run import numpyro_kernel


def compare(
    name: str, problem: problems.Problem, keys: int, warmup: int | None, draws: int
) -> None:
    def through_mcmc(kernel: Any, method: str, *arguments: Any) -> Callable[[int], Draws]:
        # Without its progress bar, `MCMC` compiles its loop again on every run.
        sizes = {"num_warmup": warmup or 1000, "num_samples": draws, "num_chains": 4}
        mcmc = MCMC(kernel, chain_method=method, **sizes)

        def run(seed: int) -> Draws:
            mcmc.run(jax.random.key(seed), *arguments)
            return {n: a for n, a in mcmc.get_samples(True).items() if n != "shocks"}

        return run

    def rate(run: Callable[[int], Draws], seed: int) -> float:
        if seed == 0:
            run(seed)
        numpyro_kernel._pilot.cache_clear()  # so that the tuning is timed too
        draws, seconds = timed(lambda: run(seed))
        return summarise(jax.tree.map(np.asarray, draws)).ess.min() / seconds

    kernel = pgjax.ParticleGibbs(problem.with_scan)
    runs = [
        partial(through_sample, problem, num_warmup=warmup, num_samples=draws),
        through_mcmc(kernel, "vectorized", problem.y, problem.inputs),
        *(
            through_mcmc(NUTS(problem.for_nuts, **problem.nuts_options), method)
            for method in ("sequential", "vectorized")
        ),
    ]
    direct, ours, *peers = (np.median([rate(run, seed) for seed in range(keys)]) for run in runs)
    cells = f"{max(peers):.0f} | {ours:.0f} | {ours / max(peers):.1f} | {direct:.0f}"
    print(f"| {name} | {cells} |", flush=True)


def main() -> None:
    args = series_arguments(__doc__)
    print("| series | `NUTS` | `ParticleGibbs` | ratio | `sample` |\n|---" + "|--:" * 4 + "|")
    for name, problem in problems.load(args.data).items():
        if name.startswith(tuple(args.only or ("volatility", "polio", "counts"))):
            compare(name, problem, args.keys, args.warmup, args.draws)
    print(footer())


if __name__ == "__main__":
    main()
