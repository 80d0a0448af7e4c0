"""A first call, compilation included: `sample` beside NumPyro's `MCMC`, each in a new process.

taskset -c 0 python -m benchmarks.first_call [--data FOLDER]
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

from benchmarks import problems
from benchmarks.mixing import Draws, summarise, through_sample
from benchmarks.timing import footer, timed


def through_numpyro(problem: problems.Problem, length: int) -> Draws:
    kernel = NUTS(problem.for_nuts, **problem.nuts_options)
    options = {"num_chains": 4, "chain_method": "sequential", "progress_bar": False}
    mcmc = MCMC(kernel, num_warmup=length, num_samples=length, **options)
    mcmc.run(jax.random.key(0))
    return {n: np.asarray(a) for n, a in mcmc.get_samples(True).items() if n != "shocks"}


def first_call(folder: Path | None, length: int | None) -> tuple[float, float]:
    """Seconds and the smallest ESS; of NUTS with this `length`, or of `sample` if it is None."""
    problem = next(iter(problems.load(folder).values()))
    draws, seconds = timed(
        lambda: through_numpyro(problem, length) if length else through_sample(problem, 0)
    )
    return seconds, summarise(draws).ess.min()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with the published series")
    folder = parser.parse_args().data
    runs = {"`sample`, defaults": None, "NUTS, 1,000 + 1,000": 1000, "NUTS, 400 + 400": 400}
    print("| first call | seconds | smallest ESS |\n|---|--:|--:|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name, length in runs.items():
            seconds, ess = pool.submit(first_call, folder, length).result()
            print(f"| {name} | {seconds:.1f} | {ess:.0f} |", flush=True)
    print(footer())


if __name__ == "__main__":
    main()
