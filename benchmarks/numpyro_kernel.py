"""The smallest ESS per second through NumPyro's `MCMC`, beside that through `sample`.

taskset -c 0 python -m benchmarks.numpyro_kernel [--data FOLDER]
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from numpyro.infer import MCMC

import pgjax
from benchmarks import problems
from benchmarks.mixing import Draws, summarise, through_sample
from benchmarks.timing import footer, timed
from pgjax.inference import numpyro_kernel


def compare(name: str, problem: problems.Problem, chain_method: str) -> None:
    options = {"num_chains": 4, "chain_method": chain_method, "progress_bar": False}
    mcmc = MCMC(
        pgjax.ParticleGibbs(problem.with_scan), num_warmup=1000, num_samples=1000, **options
    )

    def through_mcmc(seed: int) -> Draws:
        numpyro_kernel._pilot.cache_clear()  # so that the tuning is timed too
        mcmc.run(jax.random.key(seed), problem.y, problem.inputs)
        return {site: np.asarray(a) for site, a in mcmc.get_samples(True).items()}

    first, rates = timed(lambda: through_mcmc(0))[1], []
    for seed in range(3):
        through_sample(problem, seed)
        runs = (
            timed(lambda s=seed: through_sample(problem, s)),
            timed(lambda s=seed: through_mcmc(s)),
        )
        rates.append([summarise(draws).ess.min() / seconds for draws, seconds in runs])
    direct, kernel = np.median(rates, 0)
    print(
        f"| {name} | {direct:.0f} | {kernel:.0f} | {direct / kernel:.2f} | {first:.1f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with the published series")
    parser.add_argument("--chain-method", default="sequential")
    args = parser.parse_args()
    print("| series | `sample` | `MCMC` | ratio | first call, s |\n|---" + "|--:" * 4 + "|")
    for name, problem in problems.load(args.data).items():
        if name.startswith(("volatility", "polio", "counts")):
            compare(name, problem, args.chain_method)
    print(footer())


if __name__ == "__main__":
    main()
