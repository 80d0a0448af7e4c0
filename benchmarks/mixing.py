"""Mixing: the smallest effective sample size per second, beside NUTS.

taskset -c 0 python -m benchmarks.mixing [--data FOLDER]
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy import special, stats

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


def _normal_scores(table: np.ndarray) -> np.ndarray:
    """Of the ranks over all chains and draws, as in Vehtari et al. (2021)."""
    ranks = stats.rankdata(table.reshape(-1, table.shape[2]), axis=0)
    return special.ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)).reshape(table.shape)


def summarise(draws: Draws) -> Summary:
    arrays = [draws[name] for name in sorted(draws) if name != "x"]
    if "x" in draws:
        arrays.append(draws["x"][:, :, np.linspace(0, draws["x"].shape[2] - 1, 10).astype(int)])
    table = np.concatenate([a.reshape(*a.shape[:2], -1) for a in arrays], axis=-1).astype(float)
    half = table.shape[1] // 2
    halves = np.concatenate([table[:, :half], table[:, -half:]])
    bulk, tails = map(_normal_scores, (halves, np.abs(halves - np.median(halves, (0, 1)))))
    count = len(halves) * half
    # Antithetic draws can give any ESS, even a negative one, so it has Stan's cap.
    ess = 1 / np.maximum(1 / effective_sample_size(bulk), 1 / (count * np.log10(count)))
    ess = np.where((np.ptp(table, axis=1) > 0).all(0), ess, 0)  # a chain that never moves
    r_hat = np.fmax(gelman_rubin(bulk), gelman_rubin(tails)).max()
    return Summary(ess, float(r_hat), table.mean((0, 1)), table.std((0, 1)))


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
    race(name, problem, compiled_nuts(problem, warmup or 1000, draws), keys, **options)


def race(
    name: str, problem: problems.Problem, nuts: Callable[[int], Any], keys: int, **options: Any
) -> None:
    """Print the row of `sample` with these options, beside a NUTS that is already compiled."""
    first = timed(lambda: through_sample(problem, 0, **options))[1]
    rows = []
    for seed in range(keys):
        if seed:  # another key may lead to another plan
            through_sample(problem, seed, **options)
        rows.append(lap(partial(through_sample, problem, seed, **options), nuts(seed)))
    print_row(name, len(problem.y), rows, first)


def lap(own: Callable[[], Draws], peer: Callable[[], Draws]) -> tuple[float, ...]:
    """The peer's rate, pgjax's, its R-hat and their disagreement."""
    (ours, seconds), (theirs, peer_seconds) = timed(own), timed(peer)
    ours, theirs = summarise({name: ours[name] for name in theirs}), summarise(theirs)
    rates = theirs.ess.min() / peer_seconds, ours.ess.min() / seconds
    return *rates, ours.r_hat, disagreement(ours, theirs)


def cells(length: int, laps: list[tuple[float, ...]], first: float) -> str:
    (peer, rate, _, _), (_, _, r_hat, gap) = np.median(laps, 0), np.max(laps, 0)
    rates = " | ".join(f"{value:.{0 if value >= 100 else 1}f}" for value in (peer, rate))
    return f"{length} | {rates} | {rate / peer:.1f} | {r_hat:.3f} | {gap:.1f} | {first:.1f}"


def print_row(name: str, length: int, laps: list[tuple[float, ...]], first: float) -> None:
    print(f"| {name} | {cells(length, laps, first)} |", flush=True)


def series_arguments(about: str | None) -> argparse.Namespace:
    parser = parser_with_sizes(about)
    parser.add_argument("--data", type=Path, help="a folder with the published series")
    parser.add_argument("--only", nargs="+", help="names of series")
    parser.add_argument("--keys", type=int, default=3)
    parser.set_defaults(draws=4000)
    return parser.parse_args()


def heading(peer: str) -> str:
    checks = "worst R-hat | gap in means, SE | first call, s"
    return f"| series | T | {peer} | pgjax | ratio | {checks} |\n|---" + "|--:" * 7 + "|"


def run_table(
    about: str | None,
    peer: str,
    load: Callable[[Path | None], dict[str, Any]],
    compare: Callable[..., None],
) -> None:
    args = series_arguments(about)
    print(heading(peer))
    for name, problem in load(args.data).items():
        if not args.only or name in args.only:
            compare(name, problem, args.keys, args.warmup, args.draws)
    print(footer())


if __name__ == "__main__":
    run_table(__doc__, "NUTS", problems.load, compare)
