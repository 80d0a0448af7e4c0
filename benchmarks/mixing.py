"""Mixing: the smallest effective sample size per second, beside NUTS.

taskset -c 0 python -m benchmarks.mixing [--data FOLDER]
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import arviz as az
import jax
import numpy as np
import xarray as xr

import pgjax
from benchmarks import problems
from benchmarks.nuts import compiled_nuts
from benchmarks.timing import footer, parser_with_sizes, timed

Draws = dict[str, np.ndarray]


class Summary(NamedTuple):
    """Over all parameters and ten evenly spaced states."""

    ess: np.ndarray
    r_hat: float
    mean: np.ndarray
    sd: np.ndarray


def summarise(draws: Draws) -> Summary:
    arrays = [draws[name] for name in sorted(draws) if name != "x"]
    if "x" in draws:
        arrays.append(draws["x"][:, :, np.linspace(0, draws["x"].shape[2] - 1, 10).astype(int)])
    table = np.concatenate([a.reshape(*a.shape[:2], -1) for a in arrays], axis=-1).astype(float)
    data = xr.Dataset({"all": (("chain", "draw", "quantity"), table)})
    # ArviZ calls a chain that never moves perfect.
    ess = np.where((np.ptp(table, axis=1) > 0).all(0), az.ess(data)["all"], 0)
    return Summary(ess, float(az.rhat(data)["all"].max()), table.mean((0, 1)), table.std((0, 1)))


def through_sample(problem: problems.Problem, seed: int, **options: int | None) -> Draws:
    key = jax.random.key(seed)
    fit = pgjax.sample(
        key, problem.model, problem.y, inputs=problem.inputs, progress=False, **options
    )
    return {str(n): v.values for g in ("posterior", "states") for n, v in fit[g].data_vars.items()}


def disagreement(a: Summary, b: Summary) -> float:
    """The largest gap between posterior means, in Monte Carlo standard errors."""
    return float(np.max(np.abs(a.mean - b.mean) / np.sqrt(a.sd**2 / a.ess + b.sd**2 / b.ess)))


def compare(
    name: str, problem: problems.Problem, keys: int, warmup: int | None, draws: int
) -> None:
    options = {"num_warmup": warmup, "num_samples": draws}
    nuts = compiled_nuts(problem, warmup or 1000, 4 * draws)
    first = timed(lambda: through_sample(problem, 0, **options))[1]
    nuts(0)()
    rows = []
    for seed in range(keys):
        through_sample(problem, seed, **options)  # another key may lead to another plan
        ours, seconds = timed(lambda seed=seed: through_sample(problem, seed, **options))
        theirs, peer_seconds = timed(nuts(seed))
        ours, theirs = summarise({name: ours[name] for name in theirs}), summarise(theirs)
        rates = theirs.ess.min() / peer_seconds, ours.ess.min() / seconds
        rows.append((*rates, ours.r_hat, disagreement(ours, theirs)))
    print_row(name, len(problem.y), rows, first)


def print_row(name: str, length: int, rows: list[tuple[float, ...]], first: float) -> None:
    """`rows` has, for each key, the peer's rate, pgjax's, its R-hat and their disagreement."""
    (peer, rate, _, _), (_, _, r_hat, gap) = np.median(rows, 0), np.max(rows, 0)
    rates = " | ".join(f"{value:.{0 if value >= 100 else 1}f}" for value in (peer, rate))
    checks = f"{r_hat:.3f} | {gap:.1f} | {first:.1f}"
    print(f"| {name} | {length} | {rates} | {rate / peer:.1f} | {checks} |", flush=True)


def series_arguments(about: str | None) -> argparse.Namespace:
    parser = parser_with_sizes(about)
    parser.add_argument("--data", type=Path, help="a folder with the published series")
    parser.add_argument("--only", nargs="+", help="names of series")
    parser.add_argument("--keys", type=int, default=3)
    return parser.parse_args()


def run_table(
    about: str | None,
    peer: str,
    load: Callable[[Path | None], dict[str, Any]],
    compare: Callable[..., None],
) -> None:
    args = series_arguments(about)
    checks = "worst R-hat | gap in means, SE | first call, s"
    print(f"| series | T | {peer} | pgjax | ratio | {checks} |")
    print("|---" + "|--:" * 7 + "|")
    for name, problem in load(args.data).items():
        if not args.only or name in args.only:
            compare(name, problem, args.keys, args.warmup, args.draws)
    print(footer())


if __name__ == "__main__":
    run_table(__doc__, "NUTS", problems.load, compare)
