"""A first call, compilation included: `sample` beside NumPyro's `MCMC`, each in a new process.

taskset -c 0 python -m benchmarks.first_call [--data FOLDER]
"""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

from benchmarks import problems
from benchmarks.mixing import Draws, summarise, through_sample
from benchmarks.timing import footer, in_new_process, parser_with_sizes, timed


def through_numpyro(problem: problems.Problem, warmup: int, draws: int) -> Draws:
    kernel = NUTS(problem.for_nuts, **problem.nuts_options)
    options = {"num_chains": 4, "chain_method": "sequential"}
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False, **options)
    mcmc.run(jax.random.key(0))
    return {n: np.asarray(a) for n, a in mcmc.get_samples(True).items() if n != "shocks"}


def ours(problem: problems.Problem, warmup: int | None, draws: int) -> Draws:
    return through_sample(problem, 0, num_warmup=warmup, num_samples=draws)


def first_call(folder: Path | None, run: Callable[..., Draws], *sizes: int) -> tuple[float, float]:
    """The seconds and the smallest ESS."""
    problem = next(iter(problems.load(folder).values()))
    draws, seconds = timed(lambda: run(problem, *sizes))
    return seconds, summarise(draws).ess.min()


def main() -> None:
    parser = parser_with_sizes(__doc__)
    parser.add_argument("--data", type=Path, help="a folder with the published series")
    args = parser.parse_args()
    runs = {"`sample`": (ours, args.warmup, args.draws)}
    for warmup, draws in (
        [(args.warmup, args.draws)] if args.warmup else [(1000, args.draws), (400, 400)]
    ):
        runs[f"NUTS, {warmup:,} + {draws:,}"] = through_numpyro, warmup, draws
    print("| first call | seconds | smallest ESS |\n|---|--:|--:|")
    for name, run in runs.items():
        seconds, ess = in_new_process(first_call, args.data, *run)
        print(f"| {name} | {seconds:.1f} | {ess:.0f} |", flush=True)
    print(footer())


if __name__ == "__main__":
    main()
