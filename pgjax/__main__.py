"""Fit a simulated stochastic volatility series, and print the estimates beside the truth."""

import argparse
import time

import jax
import numpy as np
import numpyro.distributions as dist

import pgjax

TRUTH = {"mu": -1.0, "phi": 0.95, "sigma": 0.25}

MODEL = pgjax.models.stochastic_volatility(phi=dist.Uniform(-1.0, 1.0))


def simulate(length: int) -> tuple[np.ndarray, np.ndarray]:
    """The log variances and the returns."""
    rng = np.random.default_rng(0)
    x = TRUTH["sigma"] * rng.standard_normal(length)
    x[0] /= np.sqrt(1 - TRUTH["phi"] ** 2)
    for t in range(1, length):
        x[t] += TRUTH["phi"] * x[t - 1]
    x += TRUTH["mu"]
    return x, np.exp(x / 2) * rng.standard_normal(length)


def main() -> None:
    argparse.ArgumentParser(prog="python -m pgjax", description=__doc__).parse_args()
    path, returns = simulate(1000)
    print("Compiling and sampling...", flush=True)
    began = time.perf_counter()
    fit = pgjax.sample(jax.random.key(0), MODEL, returns, progress=False)
    seconds = time.perf_counter() - began

    print(
        f"Stochastic volatility, {len(returns)} simulated returns: {seconds:.1f} s with compilation"
    )
    table = pgjax.summary(fit)
    table.insert(0, "truth", [TRUTH[name] for name in table.index])
    print(table.round(3).round({"ess": 0}))
    low, high = np.quantile(np.asarray(fit["states"]["x"]), [0.05, 0.95], axis=(0, 1))
    print(
        f"The 90% band holds the true path at {np.mean((low < path) & (path < high)):.0%} of times."
    )


if __name__ == "__main__":
    main()
