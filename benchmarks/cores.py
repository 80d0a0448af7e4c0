"""The seconds of a long run on one core and on two. It needs Linux, and an idle machine.

python -m benchmarks.cores
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from benchmarks.timing import first_and_best, footer

_DRAWS = {"counts": 8000, "volatility-short": 12000, "volatility-long": 2000, "trend": 3000}


def seconds(cores: list[int], name: str) -> float:
    os.sched_setaffinity(0, cores)  # before JAX starts, and sizes its pool of threads
    from benchmarks.mixing import through_sample
    from benchmarks.problems import simulated

    problem = simulated()[name]
    return first_and_best(lambda: through_sample(problem, 0, num_samples=_DRAWS[name]), 1)[1]


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    print("| series | draws | one core | two | ratio |\n|---" + "|--:" * 4 + "|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name, draws in _DRAWS.items():
            one, two = (pool.submit(seconds, cores[:count], name).result() for count in (1, 2))
            print(f"| {name} | {draws:,} | {one:.1f} | {two:.1f} | {one / two:.2f} |", flush=True)
    print(footer())


if __name__ == "__main__":
    main()
