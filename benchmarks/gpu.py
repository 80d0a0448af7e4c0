"""Check pgjax against exact answers on the device that JAX uses, then time it there.

The exit status is 1 if a check fails or has no time to run, or if anything raises.
"""

import argparse
import os
import threading
import time
import traceback
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax

from benchmarks import gpu_checks as checks
from benchmarks import mixing, problems, sweeps
from benchmarks.nuts import vectorised_nuts
from benchmarks.timing import first_and_best, footer

_BYTES_A_STEP = 32  # an allowance for each particle's state, weight, ancestor and noise, and copies
_GRACE = 30  # seconds that the row in progress may run past the budget


class Row(NamedTuple):
    name: str
    run: Callable[[str], bool | None]  # prints the row of that name; False if it is wrong
    memory: int = 0  # the bytes that it needs on the device


class Table(NamedTuple):
    title: str
    heading: str
    rows: list[Row]


def _heading(*columns: str) -> str:
    return f"| {' | '.join(columns)} |\n|---" + "|--:" * (len(columns) - 1) + "|"


def exactness(tiny: bool) -> Table:
    def run(check: Callable[[], checks.Verdict], name: str) -> bool:
        verdict = check()
        result = "passed" if verdict.passed else f"FAILED {verdict.fault}"
        print(f"| {name} | {verdict.gap:.1f} | {verdict.error:.3f} | {result} |", flush=True)
        return verdict.passed

    schemes, methods = ("multinomial", "killing", "systematic"), ("backward", "ancestor", "trace")
    kernels = [(method, scheme, 4) for method, scheme in zip(methods, schemes, strict=True)]
    if not tiny:  # with many particles, sums and searches may take another route
        kernels = [*product(methods, schemes, [4]), *product(["backward"], schemes, [1024])]
    named = {
        f"`sweep`, {method}, {scheme}, N = {size}": partial(
            checks.kernel, method, scheme, size, 2**11 if tiny else min(2**16, 2**24 // size)
        )
        for method, scheme, size in kernels
    }
    models = checks.linear, checks.matrix_product, checks.hidden_markov, checks.simulator
    runs = [(checks.linear, 4, 1000), *product(models, [1024], [200])]
    for make, chains, draws in product(models, [4], [1000]) if tiny else runs:
        name = f"`sample`, {make.__name__.replace('_', ' ')}, {chains} chains"
        named[name] = partial(checks.posterior, make, chains, draws)
    title = (
        "Exactness\n\nKernels are held to the enumerated law of the path, and `sample` to exact "
        "means, variances and covariances with the parameter. A check passes if every gap is "
        f"within {checks.SIGMAS:g} standard errors, and every standard error within "
        f"{checks.LARGEST_ERROR:g} SD."
    )
    heading = _heading("check", "worst gap, SE", "largest SE, SD", "result")
    return Table(title, heading, [Row(name, partial(run, check)) for name, check in named.items()])


@cache
def _contenders(length: int, size: int) -> tuple:
    return sweeps.contenders(sweeps.volatility(()), length, size)


@cache
def _textbook(length: int, size: int, chains: int) -> float:
    return sweeps.vectorised(_contenders(length, size)[0], chains, 3 * chains)


def sweep_cost(tiny: bool, through_sample: bool = False) -> Table:
    length, draws = 10 if tiny else 1000, 32

    def run(size: int, chains: int, name: str) -> None:
        peer, (_, own_loop, sample) = _textbook(length, size, chains), _contenders(length, size)
        if through_sample:
            own = first_and_best(partial(sample, chains, draws), 1)[1] / (chains * draws)
        else:
            own = sweeps.vectorised(own_loop, chains, 3 * chains)
        costs = (f"{1e9 * seconds / (length * size):.4g} |" for seconds in (peer, own))
        print(f"| {name} |", *costs, f"{peer / own:.1f} |", flush=True)

    cells = [(8, 4)] if tiny else product((8, 64, 1024), (1, 64, 1024, 8192))
    rows = [
        Row(f"N = {n}, chains = {c}", partial(run, n, c), _BYTES_A_STEP * length * n * c)
        for n, c in cells
    ]
    ours = "`sample`" if through_sample else "jitted `sweep`"
    title = (
        f"Sweep cost: {ours}\n\nNanoseconds per particle and time step, on the volatility model "
        f"with T = {length} and all chains vectorised."
    )
    if through_sample:
        title += f" `sample` makes {draws} sweeps, and also starts its chains and builds a result."
    return Table(title, _heading("size", "textbook", ours, "ratio"), rows)


def volatility(length: int) -> problems.Problem:
    """With NUTS's path from an associative scan: a loop over time would starve a GPU."""
    rng = np.random.default_rng(1)
    path = problems.simulated_ar1(rng, 0.95, 0.25, length) - 1
    problem = problems.volatility(np.exp(path / 2) * rng.standard_normal(length))

    def compose(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return a[0] * b[0], b[0] * a[1] + b[1]

    def non_centred() -> None:
        p = {name: numpyro.sample(name, law) for name, law in problem.model.prior.items()}
        phi, noise = 2 * p["p"] - 1, numpyro.sample("shocks", dist.Normal(jnp.zeros(length)))
        shocks = (p["sigma"] * noise).at[0].multiply(lax.rsqrt(1 - phi**2))
        gaps = lax.associative_scan(compose, (jnp.full(length, phi), shocks))[1]
        x = numpyro.deterministic("x", p["mu"] + gaps)
        numpyro.sample("y", problem.model.observation(p, x, None), obs=problem.y)

    return problem._replace(for_nuts=non_centred)


def mixing_rates(tiny: bool) -> Table:
    problem, warmup = volatility(12 if tiny else 1000), 10 if tiny else 300

    def run(chains: int, draws: int, name: str) -> None:
        nuts = vectorised_nuts(problem, warmup, draws, chains)
        sizes = {"num_chains": chains, "num_samples": draws, "num_warmup": warmup if tiny else None}
        mixing.race(name, problem, nuts, 1, **sizes)

    rows = [
        Row(f"volatility, {chains} chains of {draws} draws", partial(run, chains, draws))
        for chains, draws in ([(4, 20)] if tiny else [(4, 1000), (1024, 200)])
    ]
    title = (
        "Mixing\n\nThe smallest bulk ESS per second of warm-up and sampling, for one key. NUTS is "
        f"vectorised, and has {warmup} warm-up iterations."
    )
    return Table(title, mixing.heading("NUTS"), rows)


PARTS = {
    "exactness": exactness,
    "sweeps": sweep_cost,
    "mixing": mixing_rates,
    "sample": partial(sweep_cost, through_sample=True),
}


def _outcome(row: Row, required: bool) -> tuple[bool, str]:
    """Run a row. Returns whether all is well, and why it printed nothing, if so."""
    room = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", np.inf)
    if row.memory > room:
        return not required, f"skipped: needs about {row.memory / 1e9:.0f} GB of {room / 1e9:.0f}"
    try:
        return row.run(row.name) is not False, ""
    except Exception as error:  # the other rows still have something to tell
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            return not required, "skipped: does not fit in memory"
        traceback.print_exc()
        return False, f"FAILED with {type(error).__name__}"


def run_tables(tables: dict[str, Table], budget: float) -> int:
    """Print the rows that there is time for, and name the rest. Returns the exit status."""
    began, device = time.monotonic(), jax.devices()[0].device_kind
    left = [(part, row) for part, table in tables.items() for row in table.rows]
    failed, current = [], None

    def finish() -> int:
        for title, rows in ("Skipped for lack of time", left), ("Failed", failed):
            if rows:
                print(f"\n{title}:\n", *(f"- {part}: {row.name}" for part, row in rows), sep="\n")
        print(f"{footer()}; {time.monotonic() - began:.0f} s", flush=True)
        return int(bool(failed) or any(part == "exactness" for part, _ in left))

    # Nothing can interrupt a compilation or a program on the device, short of ending the process.
    watchdog = threading.Timer(budget + _GRACE, lambda: os._exit(finish()))
    watchdog.daemon = True
    watchdog.start()
    print(f"# pgjax on {device}", flush=True)
    while left and time.monotonic() - began < budget:
        part, row = left[0]
        if part != current:
            current, table = part, tables[part]
            print(f"\n## {table.title} Device: {device}.\n\n{table.heading}", flush=True)
        well, note = _outcome(row, required=part == "exactness")
        if note:
            print(f"| {row.name} | {note} |", flush=True)
        if not well:
            failed.append((part, row))
        del left[0]
    watchdog.cancel()
    return finish()


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="in this order")
    parser.add_argument(
        "--budget", type=float, default=540, help=f"seconds; a row under way gets {_GRACE} more"
    )
    parser.add_argument("--tiny", action="store_true", help="small sizes, for a CPU")
    args = parser.parse_args(arguments)
    if jax.default_backend() == "cpu" and not args.tiny:
        parser.error("JAX sees no GPU. On a CPU, pass --tiny.")
    return run_tables({part: PARTS[part](args.tiny) for part in args.only}, args.budget)
