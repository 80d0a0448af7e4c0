"""pgjax beside `particles` and R's `stochvol` on the volatility model, where they are installed.

taskset -c 0 python -m benchmarks.peers
"""

import argparse
import importlib.util
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np

import pgjax
from benchmarks import problems
from benchmarks.mixing import summarise, through_sample
from benchmarks.timing import first_and_best, footer, timed

_STOCHVOL = """
files <- commandArgs(TRUE)
y <- scan(files[1], quiet = TRUE)
began <- Sys.time()
fit <- stochvol::svsample(y, {draws}, 1000, priormu = c(0, 10), priorphi = c(20, 1.5),
                          priorsigma = 1, keeptime = "last", quiet = TRUE)
cat(difftime(Sys.time(), began, units = "secs"))
write(t(as.matrix(fit$para[[1]])[, c("mu", "phi", "sigma")]), files[2], 3)
"""
_SIZE = 128


def stochvol_rate(y: np.ndarray, draws: int) -> float | None:
    """The smallest ESS per second of its parameters, from one long chain."""
    check = ["Rscript", "-e", "library(stochvol)"]
    if not shutil.which("Rscript") or subprocess.run(check, capture_output=True).returncode:
        return None
    with tempfile.TemporaryDirectory() as folder:
        script, series, result = (Path(folder, name) for name in ("run.R", "y.txt", "draws.txt"))
        script.write_text(_STOCHVOL.format(draws=draws))
        np.savetxt(series, y)
        seconds = float(subprocess.check_output(["Rscript", script, series, result]))
        return summarise({"all": np.loadtxt(result).reshape(4, -1, 3)}).ess.min() / seconds


def particles_seconds(y: np.ndarray) -> float | None:
    """Of a conditional filter and one backward path."""
    if importlib.util.find_spec("particles") is None:
        return None
    import particles
    from particles import mcmc, state_space_models

    model = state_space_models.StochVol(mu=-1.0, rho=0.95, sigma=0.25)
    target = state_space_models.Bootstrap(model, y)
    (start := particles.SMC(fk=target, N=_SIZE, store_history=True)).run()
    path = start.hist.extract_one_trajectory()

    def sweep() -> object:
        (system := mcmc.CSMC(fk=target, N=_SIZE, xstar=path)).run()
        return system.hist.backward_sampling_ON2(1)

    return first_and_best(sweep)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=1000, help="stochvol gets 20 times as many")
    args, rng = parser.parse_args(), np.random.default_rng(3)
    x = problems.simulated_ar1(rng, 0.95, 0.25, args.length) - 1
    problem = problems.volatility(rng.normal(0, np.exp(x / 2)))
    print("| peer | measure | peer | pgjax | ratio |\n|---|---|--:|--:|--:|")
    if (theirs := stochvol_rate(problem.y, 20 * args.draws)) is None:
        print("| `stochvol` | not installed | | | |")
    else:
        through_sample(problem, 0, num_samples=args.draws)
        draws, seconds = timed(lambda: through_sample(problem, 0, num_samples=args.draws))
        ours = summarise(draws).ess.min() / seconds
        cells = f"{theirs:.0f} | {ours:.0f} | {ours / theirs:.0f}"
        print(f"| `stochvol` | smallest ESS per second | {cells} |")
    if (theirs := particles_seconds(problem.y)) is None:
        print("| `particles` | not installed | | | |")
    else:
        key, target = jax.random.key(0), problem.model.condition(problem.y)
        state = pgjax.init(key, target, {"mu": -1, "p": 0.975, "sigma": 0.25}, num_particles=_SIZE)
        ours = first_and_best(lambda: pgjax.sweep(key, target, state), 5)[1]
        cells = f"{1e3 * theirs:.1f} | {1e3 * ours:.1f} | {theirs / ours:.0f}"
        print(f"| `particles` | ms for a sweep of {_SIZE} particles | {cells} |")
    print(footer())


if __name__ == "__main__":
    main()
